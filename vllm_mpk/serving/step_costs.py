"""Predicts how long a step with prompt tokens takes, for a latency target."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from vllm_mpk.serving.prefill_routing import PrefillRouting

MIN_CHUNK = 16  # A prompt advances by at least so many tokens, whatever the target.
SIZES = (MIN_CHUNK, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096, 8192)
CONTEXT_CHUNK = 256  # The cost of a prompt's context is timed with a chunk of at most this size.


class Load(NamedTuple):
    """The work in a step."""

    tokens: int = 0
    positions: int = 0  # This is the total context of the decoding requests.
    pairs: int = 0  # Each prompt token makes a pair with each position before its chunk.
    prompt_tokens: int = 0

    def with_chunk(self, start: int, tokens: int) -> "Load":
        pairs = self.pairs + tokens * start
        return Load(self.tokens + tokens, self.positions, pairs, self.prompt_tokens + tokens)


@dataclass(frozen=True)
class StepCosts:
    """Stock's times, as they were measured at start-up."""

    sizes: tuple[int, ...]
    times_ms: tuple[float, ...]  # A step of each size takes so long without context.
    position_ms: float = 0.0
    pair_ms: float = 0.0
    host_ms: float = 0.0  # The host takes so long to launch a step.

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
    # The host's noise only adds to a time, and no step is slower than a larger one.
    least = tuple(accumulate(reversed(times), min))[::-1]
    return StepCosts(tuple(sizes), least, max(0.0, position_ms), max(0.0, pair_ms))


def kernel_ms(routing: PrefillRouting | None, load: Load) -> float:
    if not routing:
        return math.inf
    context = load.prompt_tokens + load.pairs / max(1, load.prompt_tokens)
    return routing.kernel_ms(load.tokens, load.prompt_tokens, context, load.positions)
