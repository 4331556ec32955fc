"""Predicts how long a step with prompt tokens takes, and sizes chunks for a latency target."""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

MIN_CHUNK = 16  # A prompt advances by at least so many tokens, whatever the target.
# Small steps cost about the same, since they all read the weights. So if the smallest chunk misses
# the target anyway, a step may take this many times as long as with that chunk.
OVERRUN = 1.1
SIZES = (MIN_CHUNK, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096, 8192)
CONTEXT_CHUNK = 256  # The cost of a prompt's context is timed with a chunk of at most this size.
WINDOW, OUTLIERS = 32, 3  # The correction covers all of the latest steps but the slowest few.


class Load(NamedTuple):
    """The work in a step."""

    tokens: int = 0
    positions: int = 0  # This is the total context of the decoding requests.
    pairs: int = 0  # Each prompt token makes a pair with each position before its chunk.

    def with_chunk(self, start: int, tokens: int) -> "Load":
        return Load(self.tokens + tokens, self.positions, self.pairs + tokens * start)


@dataclass(frozen=True)
class StepCosts:
    """The times that were measured at start-up."""

    sizes: tuple[int, ...]
    times_ms: tuple[float, ...]  # A step of each size takes so long without context.
    position_ms: float = 0.0
    pair_ms: float = 0.0

    def ms(self, load: Load) -> float:
        """It never falls as the load grows."""
        context = load.positions * self.position_ms + load.pairs * self.pair_ms
        return self._tokens_ms(load.tokens) + context

    def _tokens_ms(self, tokens: int) -> float:
        index = bisect_left(self.sizes, tokens)
        if not index:
            return self.times_ms[0]
        if index == len(self.sizes):  # A larger step takes at most as long for each token.
            return self.times_ms[-1] * tokens / self.sizes[-1]
        below, above = self.sizes[index - 1 : index + 1]
        faster, slower = self.times_ms[index - 1 : index + 1]
        return faster + (slower - faster) * (tokens - below) / (above - below)


def measure_costs(
    target_ms: float,
    max_tokens: int,
    context: int,
    chunk_ms: Callable[[int, int], float],
    position_ms: float,
    further_sizes: tuple[int, ...] = (),
) -> StepCosts:
    """`chunk_ms(start, tokens)` times a chunk, which ends within `context` positions."""
    sizes, times = [], []
    for size in sorted({min(size, max_tokens, context) for size in (*SIZES, *further_sizes)}):
        sizes.append(size)
        times.append(chunk_ms(0, size))
        if times[-1] > 2 * max(target_ms, times[0]):  # No larger chunk would be chosen.
            break
    index = max(0, bisect_right(sizes, min(CONTEXT_CHUNK, context // 2)) - 1)
    size, start = sizes[index], context - sizes[index]
    pair_ms = (chunk_ms(start, size) - times[index]) / (start * size) if start else 0.0
    return StepCosts(
        tuple(sizes), tuple(accumulate(times, max)), max(0.0, position_ms), max(0.0, pair_ms)
    )


class ChunkSizer:
    """Corrects the start-up's times by those of real steps, which also have the host's part."""

    def __init__(self, target_ms: float, costs: StepCosts) -> None:
        self._target_ms, self._costs = target_ms, costs
        self._ratios = deque([1.0] * WINDOW, maxlen=WINDOW)
        self.correction = 1.0

    def observe(self, load: Load, ms: float, held_back: bool = True) -> None:
        """A small step may be bound by the host, or run on another path than the one timed.

        If it met the target, its ratio must not shrink the chunks, or all steps would become small.
        """
        predicted, allowed = self._costs.ms(load), self._target_ms / self.correction
        ratio = ms / predicted
        if predicted < ms <= self._target_ms and OVERRUN * predicted < allowed:
            ratio = max(1, ms / allowed) if held_back else min(ratio, self.correction)
        self._ratios.append(ratio)
        self.correction = sorted(self._ratios)[-1 - OUTLIERS]

    def fitting(self, load: Load, start: int, wanted: int, least: int) -> int:
        """Returns how many of a prompt's `wanted` tokens the step takes, and at least `least`."""

        def ms(tokens: int) -> float:
            return self.correction * self._costs.ms(load.with_chunk(start, tokens))

        limit = self._target_ms
        if least and ms(least) > limit:
            limit = OVERRUN * ms(least)
        return least + bisect_right(range(least + 1, wanted + 1), limit, key=ms)
