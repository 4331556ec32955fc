"""Prices a step with prompt tokens on both paths, from times that were measured at start-up."""

import math
import statistics
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from vllm_mpk.serving.path_choice import Batch
from vllm_mpk.serving.path_timing import Timing

CONTEXTS = (256, 1024, 4096, 32768)  # Up to the second, wide attention is not split.
BUDGET_SECONDS = 5  # Each of the two kinds of step is timed for at most this long.
FEWEST_TOKENS = 2
SIZES = (FEWEST_TOKENS, 17, 32, 64, 65)  # Our time jumps at 17 rows, and in wide steps at 65.


class _Table:
    """One path's times, by tokens and context."""

    def __init__(self, times: Mapping[tuple[int, int], float]) -> None:
        self._sizes = sorted({tokens for tokens, _ in times})
        self._lines = [
            np.array(sorted((x, ms) for (tokens, x), ms in times.items() if tokens == size)).T
            for size in self._sizes
        ]

    def beside(self, tokens: int, context: float, past: float | None) -> tuple[float, float, float]:
        """Returns the times at the timed sizes on both sides, and the share of the way between.

        A longer context than was timed takes `past`, or else as long as the longest.
        """
        low = max(0, bisect_right(self._sizes, tokens) - 1)
        high = min(bisect_left(self._sizes, tokens), len(self._sizes) - 1)
        lines = self._lines[low], self._lines[high]
        below, above = (float(np.interp(context, x, ms, right=past)) for x, ms in lines)
        span = self._sizes[high] - self._sizes[low]
        return below, above, (tokens - self._sizes[low]) / span if span else 0.0

    def at(self, tokens: int, context: float, past: float | None = None) -> float:
        below, above, share = self.beside(tokens, context, past)
        return math.inf if math.inf in (below, above) else below + share * (above - below)


@dataclass(frozen=True)
class PrefillRouting:
    """A timing's `rows` counts tokens. Without timings, every step that fits is the megakernel's.

    The timed steps are the two extremes of attention's work. In a lone one, all tokens are one
    prompt's. In a crowded one, decoding requests have as many of them as they can.
    """

    max_tokens: int
    lone: Sequence[Timing] | None = None
    crowded: Sequence[Timing] = ()
    decoding: Mapping[int, int] = field(default_factory=dict)  # A crowded size has so many.
    is_forced: bool = False

    def stock_reason(self, batch: Batch, is_wanted: bool = False) -> str | None:
        """Returns why a step with prompt tokens runs on stock, or None if the kernel takes it.

        A step that the pacer sized for the kernel `is_wanted` there, even if stock is often faster.
        """
        usual = "mixed" if batch.decoding else "prefill"
        if batch.tokens > self.max_tokens or batch.has_lora:
            return usual
        is_ours = is_wanted or self.is_forced or not self._stock_wins(batch)
        return batch.unfit_prompt or (None if is_ours else usual)

    def kernel_ms(self, tokens: int, prompt_tokens: int, context: float, positions: float) -> float:
        """The parts of our step add up. It is infinite if the timings do not reach the step.

        A prompt token sees `context` positions on average, and the other requests hold `positions`.
        """
        if not self.lone or tokens > self._most_timed:
            return math.inf
        weights_ms = max(self._ours.beside(tokens, 0, None)[:2])
        prompt_ms = self._ours.at(prompt_tokens, context, math.inf) - self._ours.at(
            prompt_tokens, 0
        )
        return weights_ms + max(0, prompt_ms) + (positions and positions * self._position_ms)

    def _stock_ms(self, tokens: int, prompt_tokens: int, context: float, positions: float) -> float:
        """Stock's parts hide behind its host's work, so only the slowest one is sure to count."""
        lone, crowded = self._stocks
        parts = [lone.at(tokens, 0), lone.at(prompt_tokens, context)]
        return max(*parts, crowded.at(tokens, positions) if positions and self.crowded else 0)

    def _stock_wins(self, batch: Batch) -> bool:
        if self.lone is None:
            return False
        if batch.tokens == batch.requests + batch.drafts:  # Stock takes it for a decode step.
            return True
        prompt_tokens = batch.tokens - batch.decoding - batch.drafts
        context = batch.pairs / prompt_tokens
        shape = batch.tokens, prompt_tokens, context, max(0, batch.total_length - context)
        return (ours := self.kernel_ms(*shape)) == math.inf or ours > self._stock_ms(*shape)

    @cached_property
    def _most_timed(self) -> int:
        return max(x.rows for x in self.lone or ())

    @cached_property
    def _ours(self) -> _Table:
        return _Table({x[:2]: x.megakernel_ms for x in self.lone or ()})

    @cached_property
    def _stocks(self) -> tuple[_Table, _Table]:
        """The crowded steps go by their decoding requests' positions."""
        crowded = [x._replace(context=self._positions(x)) for x in self.crowded]
        return _Table(_least_times(self.lone or ())), _Table(_least_times(crowded))

    @cached_property
    def _position_ms(self) -> float:
        """The steps with the most positions show it best."""
        if not (most := max(map(self._positions, self.crowded), default=0)):
            return math.inf
        telling = (x for x in self.crowded if 2 * self._positions(x) >= most)
        added = ((x.megakernel_ms - self._ours.at(x.rows, 0)) / self._positions(x) for x in telling)
        return max(0, statistics.median(added))

    def _positions(self, crowded: Timing) -> int:
        return self.decoding[crowded.rows] * crowded.context


def _least_times(timings: Sequence[Timing]) -> dict[tuple[int, int], float]:
    """The host's noise only adds to stock's times, and no step is slower than a larger one."""
    return {
        x[:2]: min(y.stock_ms for y in timings if y.rows >= x.rows and y.context >= x.context)
        for x in timings
    }


def prefill_shapes(max_tokens: int, max_context: int) -> list[tuple[int, int]]:
    """Lists numbers of tokens with contexts, the shortest contexts first."""
    sizes = sorted({min(size, max_tokens, max_context) for size in (*SIZES, max_tokens)})
    contexts = sorted({min(context, max_context) for context in CONTEXTS})
    return [(size, context) for context in contexts for size in sizes if size >= FEWEST_TOKENS]
