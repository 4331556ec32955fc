"""Stands in for the model runner's forward pass, and in a burst for its sampler too."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.model_executor.model_runner import ModelRunnerOutput

from vllm_mpk.frontend.trace_patches import TracePatches
from vllm_mpk.ops.sampling import Sampling
from vllm_mpk.runtime.decoder import Decoder, LayerCache
from vllm_mpk.runtime.executor import StepInputs


@dataclass
class Launch:
    """One step on the megakernel. With `samplings` it is a burst, whose rows all run to its end."""

    longest: int  # No request is longer in the first iteration.
    columns: int  # No request has more slots, with those of later iterations.
    samplings: Sequence[Sampling] = ()
    tokens: torch.Tensor | None = None  # They reach the host, as [rows, iterations], with the step.


class Launcher:
    """SGLang still prepares each batch, and its CUDA graphs stay captured for other steps."""

    def __init__(self, runner: Any, decoder: Decoder) -> None:
        self.decoder, self._runner, graph = decoder, runner, decoder.graph
        self.queries = graph.max_queries
        self._request_slots = runner.req_to_token_pool.req_to_token
        self.inputs = StepInputs.empty(self._request_slots.shape[1], graph.device, self.max_rows)
        if self.queries > 1:
            starts = self.queries * torch.arange(len(self.inputs.lengths) + 1)
            self.inputs = self.inputs._replace(query_starts=starts.to(self.inputs.lengths))
        # SGLang lists a slot for each position, whatever its page size. So a slot is a block.
        buffers_of = runner.token_to_kv_pool.get_kv_buffer
        self.caches = {
            node.layer: LayerCache(*(x[:, :, None] for x in buffers_of(int(node.layer))))
            for node in graph.attentions
        }
        # SGLang captures graphs that accept drafts, and does so again for each address of logits.
        shape = self.max_rows, graph.logits.size
        self._logits = torch.empty(shape, dtype=torch.float32, device=graph.device)
        decoder.bind(self.caches, self.inputs)

    @property
    def max_rows(self) -> int:
        return self.decoder.max_rows

    @contextmanager
    def in_place_of_stock(self, launch: Launch) -> Iterator[None]:
        """The runner's step inside this block is the launch."""
        forward = self._burst if launch.samplings else self._step
        with TracePatches() as patches:
            patches.replace_attribute(self._runner, "_forward_raw", partial(forward, launch))
            if launch.samplings:
                patches.replace_attribute(self._runner, "sample", _already_sampled)
            yield

    def stage(self, batch: Any, columns: int) -> None:
        """Copies a batch to where the kernel reads it."""
        inputs, requests = self.inputs, batch.batch_size
        rows = requests * self.queries
        inputs.token_ids[:rows] = batch.input_ids
        inputs.positions[:rows] = batch.positions
        inputs.slots[:rows] = batch.out_cache_loc
        inputs.lengths[:requests] = batch.seq_lens
        if self.queries > 1:  # A step that verifies does not count its own tokens.
            inputs.lengths[:requests] += self.queries
        slots = self._request_slots[batch.req_pool_indices, :columns]
        inputs.block_table[:requests, :columns] = slots
        # From here on the scheduler may overwrite the batch, and so overlap with the kernel.
        self._runner.shared_read_done_event = torch.get_device_module(slots.device).Event()
        self._runner.shared_read_done_event.record()

    def _step(self, launch: Launch, batch: Any, received: None) -> Any:
        self.stage(batch, launch.columns)
        rows = batch.batch_size * self.queries
        outputs = self.decoder.step(rows, launch.longest, batch.batch_size)
        output = LogitsProcessorOutput(next_token_logits=self._logits[:rows].copy_(outputs.logits))
        if batch.capture_hidden_mode.need_capture():  # An EAGLE-3 drafter gets the auxiliary ones.
            output.hidden_states = torch.cat([*outputs.named.values()] or [outputs.hidden], dim=1)
        return ModelRunnerOutput(logits_output=output, can_run_graph=False)

    def _burst(self, launch: Launch, batch: Any, received: None) -> Any:
        self.stage(batch, launch.columns)
        tokens = self.decoder.burst(launch.samplings, launch.longest).tokens
        launch.tokens = tokens.to("cpu", non_blocking=True)
        output = LogitsProcessorOutput(next_token_logits=None)
        output.mpk_last_tokens = tokens[:, -1].contiguous()
        return ModelRunnerOutput(logits_output=output, can_run_graph=False)


def _already_sampled(output: Any, batch: Any, **options: Any) -> torch.Tensor:
    """SGLang relays these tokens to the next step."""
    return output.mpk_last_tokens
