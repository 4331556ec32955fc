"""Times the megakernel against stock, on the steps that the server runs anyway.

A step's time is the gap between two outputs, so it holds whatever a client waits for: the GPU, the
sampler and the host's loop.
"""

import math
import statistics
from collections import defaultdict
from typing import NamedTuple

from vllm_mpk.serving.path_choice import Batch, Route, Times

SAMPLES = 5
SHORT_CONTEXT = 512  # positions in all: up to here the KV cache is a small part of a step
# Steps for which a result stands. A loss may be noise, so it has to be repeated to last.
LEASE, FIRST_LOSS_LEASE, LEASE_GROWTH = 2**17, 32, 4


class Load(NamedTuple):
    """Decode steps that take about equally long."""

    rows: int
    positions: int  # in eighths of an octave
    is_samplable: bool

    @staticmethod
    def of(batch: Batch) -> "Load":
        octaves = math.log2(max(batch.positions, SHORT_CONTEXT))
        return Load(batch.rows, int(8 * octaves), batch.is_samplable)

    def is_within(self, other: "Load") -> bool:
        alike = self.is_samplable == other.is_samplable
        return alike and self.rows <= other.rows and self.positions <= other.positions


class _Result(NamedTuple):
    megakernel: float
    stock: float
    lease: int
    ends: int

    @property
    def is_loss(self) -> bool:
        return self.stock < self.megakernel


class Races:
    """Neither path gets faster as the load grows. So a result also speaks for heavier loads, until
    the winner there takes as long as the loser did, and few loads need a race of their own."""

    def __init__(self) -> None:
        self._samples: defaultdict[Load, tuple[list[float], list[float]]]  # megakernel, stock
        self._samples = defaultdict(lambda: ([], []))
        self._results: dict[Load, _Result] = {}
        self._steps = 0
        self._last: tuple[bool | None, float] = None, 0.0  # on stock, and when its output came

    def times(self, batch: Batch) -> Times:
        load = Load.of(batch)
        if (own := self._results.get(load)) and self._steps < own.ends:
            return Times(own.megakernel, own.stock)
        lighter = [result for result in self._within(load).values() if self._steps < result.ends]
        megakernel, stock = map(_median, self._samples.get(load, ([], [])))
        return Times(
            megakernel or max((x.megakernel for x in lighter if x.is_loss), default=0.0),
            stock or max((x.stock for x in lighter), default=0.0),
            is_racing=megakernel > 0,
        )

    def observe(self, route: Route | None, tokens: int, now: float) -> None:
        """Call it with every output. `route` is None if the switch overruled it."""
        on_stock = bool(route.fallback) if route and route.had_choice and tokens else None
        (was_on_stock, then), self._last = self._last, (on_stock, now)
        self._steps += 1
        if route is None or on_stock is None or on_stock != was_on_stock:  # steps overlap
            return
        samples = self._samples[load := Load.of(route.batch)]
        if len(samples[on_stock]) < SAMPLES:
            samples[on_stock].append((now - then) / tokens)
        if all(map(_median, samples)):
            self._finish(load, *map(_median, self._samples.pop(load)))

    def _finish(self, load: Load, megakernel: float, stock: float) -> None:
        """This race takes the place of the lapsed ones that it repeats."""
        lighter = self._within(load).items()
        lapsed = [self._results.pop(key) for key, result in lighter if result.ends <= self._steps]
        lease = LEASE
        if stock < megakernel:
            longer = (LEASE_GROWTH * result.lease for result in lapsed if result.is_loss)
            lease = min(max(longer, default=FIRST_LOSS_LEASE), LEASE)
        self._results[load] = _Result(megakernel, stock, lease, self._steps + lease)

    def _within(self, load: Load) -> dict[Load, _Result]:
        return {key: result for key, result in self._results.items() if key.is_within(load)}


def _median(samples: list[float]) -> float:
    return statistics.median(samples) if len(samples) == SAMPLES else 0.0
