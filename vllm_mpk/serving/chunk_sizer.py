"""Sizes the chunks of prompts for a latency target, and chooses their path."""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from itertools import count

from vllm_mpk.serving.prefill_routing import PrefillRouting
from vllm_mpk.serving.step_costs import Load, StepCosts, kernel_ms

WINDOW, OUTLIERS = 32, 3  # A correction covers all of the latest steps but the slowest few.
# Small steps cost about the same, since they all read the weights. So if the smallest chunk misses
# the target anyway, a step may take this many times as long as with that chunk.
OVERRUN = 1.1
# Stock launches such a step layer by layer, and the slowest launches take this many times the
# usual. The kernel's one launch hides behind the step before it.
HOST_JITTER = 2.0
FORGETTING = 16  # So many steps on the kernel stand for one on stock that went as timed.


class Correction:
    """Real steps take `factor` times as long as start-up's, which had no scheduler."""

    def __init__(self) -> None:
        self._ratios = deque([1.0] * WINDOW, maxlen=WINDOW)
        self.factor = 1.0

    def add(self, ratio: float) -> None:
        self._ratios.append(ratio)
        self.factor = sorted(self._ratios)[-1 - OUTLIERS]


class ChunkSizer:
    """A method's `kernel` prices the megakernel's steps. It is None if the step cannot be ours."""

    def __init__(self, target_ms: float, costs: StepCosts) -> None:
        self._target_ms, self._costs = target_ms, costs
        self.on_stock, self.on_kernel = Correction(), Correction()
        self._kernel_steps = count(1)

    def observe(self, load: Load, ms: float, kernel: PrefillRouting | None = None) -> None:
        """`kernel` is given if the step ran there."""
        if not (kernel and kernel.lone):
            return self.on_stock.add(ms / self._costs.ms(load))
        if (timed_ms := kernel_ms(kernel, load)) < math.inf:
            self.on_kernel.add(ms / timed_ms)
        if not next(self._kernel_steps) % FORGETTING:  # Or a few stalls would bar stock for good.
            self.on_stock.add(1.0)

    def prefers_kernel(self, load: Load, kernel: PrefillRouting | None) -> bool:
        return self._kernel_ms(load, kernel) <= self._unlucky_stock_ms(load)

    def fitting(
        self, load: Load, start: int, wanted: int, least: int, kernel: PrefillRouting | None = None
    ) -> int:
        """Returns how many of a prompt's `wanted` tokens the step takes, and at least `least`."""

        def longest(ms: Callable[[Load], float], limit: float) -> int:
            sizes = range(least + 1, wanted + 1)
            return least + bisect_right(sizes, limit, key=lambda x: ms(load.with_chunk(start, x)))

        smallest = load.with_chunk(start, least)
        paths: list[Callable[[Load], float]] = [self._stock_ms]
        if self._kernel_ms(smallest, kernel) < math.inf:  # Stock's jitter can be avoided.
            paths = [lambda x: self._kernel_ms(x, kernel), self._unlucky_stock_ms]
        limit = self._target_ms
        if least and (least_ms := min(ms(smallest) for ms in paths)) > limit:
            limit = OVERRUN * least_ms
        return max(longest(ms, limit) for ms in paths)

    def _stock_ms(self, load: Load) -> float:
        return self.on_stock.factor * self._costs.ms(load)

    def _unlucky_stock_ms(self, load: Load) -> float:
        return max(self._stock_ms(load), HOST_JITTER * self._costs.host_ms)

    def _kernel_ms(self, load: Load, kernel: PrefillRouting | None) -> float:
        return self.on_kernel.factor * kernel_ms(kernel, load)
