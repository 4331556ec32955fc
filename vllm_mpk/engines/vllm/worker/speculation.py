"""Launches the steps of a server that has a drafter."""

import time
from dataclasses import replace
from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor

from vllm_mpk.engines.vllm import patches
from vllm_mpk.engines.vllm.messages import WorkerStats
from vllm_mpk.engines.vllm.worker.outputs import PendingOutput
from vllm_mpk.engines.vllm.worker.runner import Launcher, MpkModelRunner
from vllm_mpk.runtime.decoder import Decoder
from vllm_mpk.runtime.executor import Outputs


class SpeculativeLauncher(Launcher):
    """With budgets, the megakernel runs whole rounds: it verifies, accepts and drafts.

    Without them it only gives the drafts' logits, and vLLM accepts and drafts.
    """

    def __init__(self, runner: MpkModelRunner, decoder: Decoder, rounds: Decoder | None) -> None:
        super().__init__(runner, decoder)
        self.max_queries = runner.decode_query_len  # It is 1 on a server that only prefills.
        self.can_sample = rounds is not None
        self._accepted: torch.Tensor | None = None
        rates = runner.rejection_sampler.synthetic_conditional_rates
        self._synthetic_rates = () if rates is None else tuple(rates.tolist())
        if rounds:
            self.decoders.append(rounds)
            patches.draft_in_the_kernel(runner)

    def wrap_output(self, output: Any, stats: WorkerStats | None) -> PendingOutput:
        accepted, self._accepted = self._accepted, None
        return PendingOutput(output, self.decoders, stats, accepted)

    def dispatch(self, num_reqs: int, *args: Any, **kwargs: Any) -> Any:
        full, queries = CUDAGraphMode.FULL, self.max_queries
        if self._budgets:
            return BatchExecutionDescriptor(full, num_reqs * queries, num_reqs, queries)
        # The drafter's graphs read the target's attention metadata, in stock's padded shape.
        stock = self._graphs.dispatch(num_reqs, *args, **kwargs)
        self._runner.model_state.metadata_mode = stock.cg_mode
        return replace(stock, cg_mode=full)

    def run_fullgraph(self, descriptor: Any) -> Any:
        batch = self._runner.model_state.input_batch
        self.launches += 1
        self._forward_tokens += batch.num_reqs  # Further tokens are counted from the output.
        hidden, *aux = self._speculate(batch) if self._budgets else self._verify(batch)
        return (hidden, aux) if self._runner.use_aux_hidden_state_outputs else hidden

    def _verify(self, batch: Any) -> list[torch.Tensor]:
        """Only the device knows each request's rows, since vLLM may trim the drafts there."""
        outputs = self._decoder.step(batch.num_tokens, self._longest, batch.num_reqs)
        if self.has_head:
            self._runner.model_state.kernel_logits = outputs.logits
        return padded_states(outputs, batch.num_tokens_after_padding)

    def _speculate(self, batch: Any) -> list[torch.Tensor]:
        samplings, started = self._samplings(), time.perf_counter()
        result = self.decoders[-1].speculate(
            samplings,
            self._rounds,
            self._longest,
            acceptance=self._synthetic_rates,
            history_rows=batch.idx_mapping_np.tolist(),
        )
        self.launch_seconds = time.perf_counter() - started
        self._runner.pending_burst, self._runner.pending_drafts = result, result.drafts
        if self._rounds > 1:
            self._accepted = result.accepted.to("cpu", non_blocking=True)
        self.bursts[self._rounds] += 1
        return [result.last.hidden]


def padded_states(outputs: Outputs, rows: int) -> list[torch.Tensor]:
    """Returns the hidden states, and then any auxiliary ones."""
    aux = (outputs.named[f"aux_{index}"] for index in range(len(outputs.named)))
    return [_padded(x, rows) for x in (outputs.hidden, *aux)]


def _padded(x: torch.Tensor, rows: int) -> torch.Tensor:
    """A drafter may rely on dense rows, and may take a scale for FP8 over the padding too."""
    if rows == len(x):
        return x.contiguous()
    return torch.nn.functional.pad(x, (0, 0, 0, rows - len(x)))
