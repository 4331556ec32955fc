"""Launches the steps that have prompt tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor

from vllm_mpk.engines.vllm.messages import WorkerStats
from vllm_mpk.engines.vllm.worker.outputs import PendingOutput
from vllm_mpk.engines.vllm.worker.runner import MpkModelRunner
from vllm_mpk.engines.vllm.worker.speculation import padded_states
from vllm_mpk.runtime.decoder import Decoder


class PrefillLauncher:
    """Stands in for the runner's CUDA graph manager, as `Launcher` does for a decode step.

    The kernel ends at the hidden states. vLLM runs the head on each request's last row, samples
    unless the prompt is unfinished, and runs any drafter.
    """

    def __init__(self, runner: MpkModelRunner, decoder: Decoder) -> None:
        """The decoder must be bound to the runner's memory."""
        self._runner, self.decoder = runner, decoder
        self._graphs = runner.cudagraph_manager
        self._longest = self.launches = 0

    @contextmanager
    def step(self, longest: int) -> Iterator[None]:
        self._longest = longest
        with self._runner.launching(self):
            yield

    def wrap_output(self, output: Any, stats: WorkerStats | None) -> PendingOutput:
        return PendingOutput(output, [self.decoder], stats)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._graphs, name)

    def dispatch(self, num_reqs: int, num_tokens: int, *args: Any, **kwargs: Any) -> Any:
        if not self._runner.speculator:
            return BatchExecutionDescriptor(CUDAGraphMode.FULL, num_tokens, num_reqs)
        # The drafter reads the target's attention metadata, in stock's padded shape.
        stock = self._graphs.dispatch(num_reqs, num_tokens, *args, **kwargs)
        self._runner.model_state.metadata_mode = stock.cg_mode
        return replace(stock, cg_mode=CUDAGraphMode.FULL)

    def run_fullgraph(self, descriptor: Any) -> Any:
        batch = self._runner.model_state.input_batch
        self.launches += 1
        outputs = self.decoder.step(batch.num_tokens, self._longest, batch.num_reqs)
        hidden, *aux = padded_states(outputs, batch.num_tokens_after_padding)
        return (hidden, aux) if self._runner.use_aux_hidden_state_outputs else hidden
