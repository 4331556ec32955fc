"""Launches the steps of a server that has a drafter."""

from dataclasses import replace
from typing import Any

import torch
from vllm.config import CUDAGraphMode

from vllm_mpk.engines.vllm.worker.runner import Launcher, MpkModelRunner
from vllm_mpk.runtime.decoder import Decoder


class SpeculativeLauncher(Launcher):
    """The megakernel gives the logits of all drafts. vLLM accepts them, and drafts again."""

    def __init__(self, runner: MpkModelRunner, decoder: Decoder) -> None:
        super().__init__(runner, decoder)
        self.can_sample = False  # A burst would leave holes in the drafter's KV.

    def dispatch(self, num_reqs: int, *args: Any, **kwargs: Any) -> Any:
        """The drafter's graphs read the target's attention metadata, in stock's padded shape."""
        stock = self._graphs.dispatch(num_reqs, *args, **kwargs)
        self._runner.model_state.metadata_mode = stock.cg_mode
        return replace(stock, cg_mode=CUDAGraphMode.FULL)

    def run_fullgraph(self, descriptor: Any) -> Any:
        """Only the device knows each request's rows, since vLLM may trim the drafts there."""
        state = self._runner.model_state
        batch = state.input_batch
        outputs = self._decoder.step(batch.num_tokens, self._longest, batch.num_reqs)
        self.launches += 1
        self._forward_tokens += batch.num_reqs  # Accepted drafts are counted from the output.
        if self.has_head:
            state.kernel_logits = outputs.logits
        names = (f"aux_{index}" for index in range(len(outputs.named)))
        states = (outputs.hidden, *(outputs.named[name] for name in names))
        hidden, *aux = (_padded(x, batch.num_tokens_after_padding) for x in states)
        return (hidden, aux) if self._runner.use_aux_hidden_state_outputs else hidden


def _padded(x: torch.Tensor, rows: int) -> torch.Tensor:
    """A drafter may rely on dense rows, and may take a scale for FP8 over the padding too."""
    if rows == len(x):
        return x.contiguous()
    return torch.nn.functional.pad(x, (0, 0, 0, rows - len(x)))
