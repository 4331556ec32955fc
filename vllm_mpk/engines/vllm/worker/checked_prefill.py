"""The start-up check's step with prompt tokens, on stock and through the runner's hooks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from vllm_mpk.engines.vllm.worker.checked_steps import CheckedSteps
from vllm_mpk.engines.vllm.worker.prefill import PrefillLauncher
from vllm_mpk.engines.vllm.worker.runner import Launcher
from vllm_mpk.engines.vllm.worker.synthetic_steps import prompt_step
from vllm_mpk.frontend.trace_patches import TracePatches
from vllm_mpk.runtime.decoder import Decoder
from vllm_mpk.runtime.startup_check import Results

SHORT_CHUNKS = (1, 3)  # The first is a decoding request's, as far as the kernel can tell.


class CheckedPrefill(CheckedSteps):
    def __init__(self, worker: Any, launcher: Launcher, prefill: PrefillLauncher) -> None:
        super().__init__(worker, launcher)
        self._prefill = prefill

    def decode_on_stock(self, decoder: Decoder) -> Results:
        chunks = self._chunks(decoder)
        requests = self._prefilled(decoder, len(chunks), max(chunks))
        for request, tokens in zip(requests, chunks, strict=False):
            request.prompt_token_ids.extend(self._tokens(tokens - 1))
        self._step = prompt_step(requests)
        return self.repeat_on_stock()

    def decode_on_megakernel(self) -> Results | None:
        longest = max(len(request.prompt_token_ids) for request in self._step.scheduled_new_reqs)
        with self._recording() as recorded:
            self._run_checked(self._step, lambda: self._prefill.step(longest))
        return recorded if self._prefill.launches and recorded else None

    def _chunks(self, decoder: Decoder) -> list[int]:
        """Returns each request's tokens, in vLLM's order. The last one fills the kernel."""
        runner, short = self._runner, SHORT_CHUNKS[: self._max_requests - 1]
        most = min(decoder.max_rows, runner.max_num_tokens - (len(short) + 1) * self._draft_slots)
        # A chunk leaves half of the context and of the pool to the pasts and to a drafter.
        room = min(runner.max_model_len, self._blocks * self._block_size) // 2 - self._queries
        if (longest := min(most - sum(short), room)) < max(SHORT_CHUNKS):
            return [max(1, min(most, room))]
        return [*short, longest]

    @contextmanager
    def _recording(self) -> Iterator[dict[str, torch.Tensor]]:
        """Records the hidden states of all rows, where the head sees only each request's last."""

        def record(sample: Callable[..., Any], hidden: torch.Tensor, *args: Any) -> Any:
            recorded["hidden"] = hidden.clone()
            return sample(hidden, *args)

        with super()._recording() as recorded, TracePatches() as patches:
            patches.replace_attribute(self._runner.model_state, "observer", None)
            patches.wrap(self._runner, "sample", record)
            yield recorded
