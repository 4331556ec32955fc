"""Times made-up steps with prompt tokens on both paths, for routing."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from vllm_mpk.engines.vllm.worker.prefill import PrefillLauncher
from vllm_mpk.engines.vllm.worker.runner import Launcher
from vllm_mpk.engines.vllm.worker.synthetic_steps import Path
from vllm_mpk.engines.vllm.worker.timed_steps import STEPS, STEPS_A_PATH, TimedSteps
from vllm_mpk.ops.body import ceil_div
from vllm_mpk.serving.path_timing import Timing
from vllm_mpk.serving.prefill_routing import FEWEST_TOKENS, prefill_shapes


class TimedPrefill(TimedSteps):
    def __init__(self, worker: Any, launcher: Launcher, prefill: PrefillLauncher | None) -> None:
        super().__init__(worker, launcher)
        self._prefill = prefill

    def lone_shapes(self, max_tokens: int) -> list[tuple[int, int]]:
        positions = min(self._runner.max_model_len, self._blocks * self._block_size)
        # A draft model adds a token to each request.
        max_tokens = min(max_tokens, self._runner.max_num_tokens - self._draft_slots)
        return prefill_shapes(max_tokens, positions - STEPS * self._queries)

    def crowded_shapes(self, max_tokens: int) -> list[tuple[int, int]]:
        """The requests' contexts must fit the KV cache together."""
        capacity = self._blocks * self._block_size
        shapes = (
            (tokens, min(context, capacity // (1 + self.most_decoding(tokens))))
            for tokens, context in self.lone_shapes(max_tokens)
        )
        return [(tokens, context) for tokens, context in dict.fromkeys(shapes) if context >= tokens]

    def time_lone(self, tokens: int, context: int) -> Timing:
        return self._time(tokens, context, [])

    def time_crowded(self, tokens: int, context: int) -> Timing:
        if not (count := self.most_decoding(tokens)):
            return self.time_lone(tokens, context)
        with self._decoding(count, context) as names:
            return self._time(tokens, context, names)

    def most_decoding(self, tokens: int) -> int:
        count = min(self._max_requests - 1, (tokens - FEWEST_TOKENS) // self._queries)
        spare = self._runner.max_num_tokens - tokens
        return min(count, spare - 1) if self._draft_slots else count

    def _time(self, tokens: int, context: int, names: Sequence[str]) -> Timing:
        assert self._prefill is not None
        chunk = tokens - len(names) * self._queries
        chunk_ms = partial(self._chunk_ms, context - chunk, chunk)
        stock = chunk_ms(nullcontext, names, context)
        later = context + STEPS_A_PATH * self._queries
        ours = chunk_ms(partial(self._prefill.step, context), names, later)
        return Timing(tokens, context, round(ours, 4), round(stock, 4))

    def _chunk_ms(
        self, start: int, tokens: int, path: Path, decoding: Sequence[str] = (), computed: int = 0
    ) -> float:
        """Each step has a new request, which takes the place and the blocks of the last one.

        The `decoding` requests run beside it, from so many `computed` tokens on.
        """
        prompt = self._tokens(start + tokens)
        blocks = list(range(min(self._blocks, ceil_div(len(prompt), self._block_size) + 1)))
        live: list[Any] = []

        def steps() -> Iterator[Any]:
            for index in range(STEPS_A_PATH):
                request = self._request(len(decoding), prompt, start, blocks)
                request.req_id += f"_{index}"
                step = self._decode_step([*decoding], computed + index * self._queries)
                step.scheduled_new_reqs = [request]
                step.num_scheduled_tokens[request.req_id] = tokens
                step.finished_req_ids = {x.req_id for x in live}
                live[:] = [request]
                yield step

        with self._holding(live):
            return self._median_ms(steps(), path)
