"""Looks for a faster tuning, by changing one choice at a time."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from vllm_mpk.compiler.tuning import CHOICES, Tuning

LEAST_GAIN = 0.003  # a smaller one may be noise


class RejectedError(Exception):
    """A candidate does not build, or its output is wrong."""


class Attempt(NamedTuple):
    tuning: Tuning
    outcome: float | RejectedError  # its time over the untuned time
    is_best: bool


def search(
    relative_time: Callable[[Tuning], float], untuned: Tuning, first: Tuning
) -> Iterator[Attempt]:
    """Ends when no single change to the best tuning is left to try. It may be stopped sooner."""
    best, best_time, tried = untuned, 1.0, {untuned}

    def candidates() -> Iterator[Tuning]:
        yield first
        lap_began_with = None
        while lap_began_with != best:
            lap_began_with = best
            for name, choices in CHOICES.items():
                for choice in choices:
                    yield replace(best, **{name: choice})

    for candidate in candidates():
        if candidate in tried:
            continue
        tried.add(candidate)
        try:
            time = relative_time(candidate)
        except RejectedError as cause:
            yield Attempt(candidate, cause, False)
            continue
        if time < best_time * (1 - LEAST_GAIN):
            best, best_time = candidate, time
        yield Attempt(candidate, time, best is candidate)
