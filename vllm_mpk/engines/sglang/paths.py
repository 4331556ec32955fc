"""Puts the megakernel in the place of the model runner's forward pass, for decode steps."""

from functools import partial
from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.model_executor.model_runner import ModelRunnerOutput

from vllm_mpk.engines.sglang import support
from vllm_mpk.engines.sglang.memory import layer_caches, stage
from vllm_mpk.engines.sglang.synthetic_steps import decode_on_stock
from vllm_mpk.engines.sglang.trace import trace_model
from vllm_mpk.runtime.executor import StepInputs
from vllm_mpk.serving.path_choice import Batch, stock_reason
from vllm_mpk.serving.supervisor import Supervisor


class PathSelector:
    """SGLang still prepares the batch, and samples. Its graphs stay captured for other steps."""

    def __init__(self, runner: Any, supervisor: Supervisor) -> None:
        """The runner has loaded its model, and has yet to size its KV pool."""
        self._runner, self.supervisor = runner, supervisor
        self._device = torch.device(runner.device, runner.gpu_id)
        self._stock_forward = runner._forward_raw
        self._tokens = self._launches = 0
        supervisor.compile(partial(trace_model, runner))

    def begin(self) -> None:
        """Call this once the KV pool has its final size. Steps are counted even if it declines."""
        runner, supervisor = self._runner, self.supervisor
        if decoder := supervisor.decoder:
            self._request_slots = runner.req_to_token_pool.req_to_token
            self._inputs = StepInputs.empty(self._request_slots.shape[1], decoder.graph.device)
            with supervisor.declining():
                support.require_plain_pool(runner)
                caches = layer_caches(runner, decoder.graph)
                decoder.bind(caches, self._inputs)
        if supervisor.decoder:
            supervisor.check(caches, self._inputs, partial(decode_on_stock, runner, self._inputs))
        torch.get_device_module(self._device).synchronize()  # Steps will use another stream.
        runner._forward_raw = self._forward

    def status(self) -> dict[str, Any]:
        return self.supervisor.status(self._device, tokens=self._tokens, launches=self._launches)

    def _forward(self, batch: Any, received: Any) -> Any:
        decoder, decode_rows = self.supervisor.decoder, _decode_rows(batch)
        shape = Batch(batch.batch_size, decode_rows, tokens=len(batch.input_ids))
        reason = stock_reason(shape, self.supervisor.timings) or _other_fallback(batch)
        if reason or not (decoder and self.supervisor.enabled):
            self.supervisor.count_stock_step(reason, decode_rows)
            return self._stock_forward(batch, received)
        longest = stage(self._inputs, batch, self._request_slots)
        # From here on the scheduler may overwrite the batch, and so overlap with the kernel.
        self._runner.shared_read_done_event = torch.get_device_module(self._device).Event()
        self._runner.shared_read_done_event.record()
        logits, hidden, *_ = decoder.step(decode_rows, longest)
        self._tokens += decode_rows
        self._launches += 1
        self.supervisor.count_engine_sampled("server", decode_rows)
        output = LogitsProcessorOutput(  # These copies outlive the next step.
            next_token_logits=logits.to(torch.float32, copy=True),
            hidden_states=hidden.clone() if batch.capture_hidden_mode.need_capture() else None,
        )
        return ModelRunnerOutput(logits_output=output, can_run_graph=False)


def _decode_rows(batch: Any) -> int:
    if batch.forward_mode.is_mixed():
        return batch.extend_seq_lens_cpu.count(1)
    return batch.batch_size if batch.forward_mode.is_decode() else 0


def _other_fallback(batch: Any) -> str | None:
    if not batch.forward_mode.is_decode():
        return "mixed"  # It has a prompt with one token left.
    return None if batch.beam is None else "beam_search"
