"""The start-up check's step, on stock SGLang and through the launcher."""

from typing import Any

import torch

from vllm_mpk.engines.sglang.launcher import Launch
from vllm_mpk.engines.sglang.synthetic_steps import SyntheticSteps, step_batch
from vllm_mpk.frontend.trace_patches import TracePatches
from vllm_mpk.ops.body import ceil_div
from vllm_mpk.runtime.decoder import Decoder
from vllm_mpk.runtime.startup_check import CheckBatch, Results


class CheckedSteps(SyntheticSteps):
    """The requests share one prompt in scattered pages, each up to pages of its own."""

    def decode_on_stock(self, decoder: Decoder) -> Results:
        """The step is left in the launcher's inputs, and its KV in the pool."""
        size, queries = self._page_size, self._queries
        own = ceil_div(queries, size)
        plan = CheckBatch.plan(decoder, self._max_requests, self._max_past, size, self._pages, own)
        count, shared = plan
        pages = 1 + torch.randperm(shared + count * own, generator=self._random)
        requests = 1 + torch.arange(count)
        self._prefill(self._slots_of(pages[:shared]), requests)
        pasts = torch.tensor(plan.past_blocks) * size
        slots = self._slots_of(pages[shared:].view(count, own))[:, :queries]
        self._table[requests[:, None], pasts[:, None] + torch.arange(queries)] = slots.to(
            self._table
        )
        self._rows = self._tokens(count, queries), pasts, requests, slots
        self._longest = shared * size + queries
        self._launcher.stage(step_batch(self._runner, *self._rows), self._longest)
        return self.repeat_on_stock()

    def repeat_on_stock(self) -> Results:
        return self._results(self._forward_eagerly(*self._rows))

    def decode_on_megakernel(self) -> Results:
        with self._launcher.in_place_of_stock(Launch(self._longest, self._longest)):
            return self._results(self._forward(*self._rows))

    def _prefill(self, slots: torch.Tensor, requests: torch.Tensor) -> None:
        """A layer stores every row's KV before any row attends, so one step takes a run of it."""
        self._table[requests, : len(slots)] = slots.to(self._table)
        queries, tokens = self._queries, self._tokens(len(slots))
        # The last rows may repeat earlier ones, which store the same KV again.
        pasts = torch.arange(0, len(slots), queries).clamp(max=len(slots) - queries)
        for run in pasts[pasts >= 0].split(len(requests)):
            positions = run[:, None] + torch.arange(queries)
            self._forward_eagerly(tokens[positions], run, requests[: len(run)], slots[positions])

    def _forward_eagerly(self, *rows: torch.Tensor) -> Any:
        with TracePatches() as patches:
            patches.replace_attribute(self._runner, "decode_cuda_graph_runner", None)
            return self._forward(*rows)

    def _results(self, output: Any) -> Results:
        results = {"logits": output.next_token_logits.to(self._runner.dtype, copy=True)}
        if output.hidden_states is not None:
            names = [*self._launcher.decoder.graph.named] or ["hidden"]
            results.update(zip(names, output.hidden_states.chunk(len(names), 1), strict=True))
        return results
