"""The speed-up, its interval and the verdict, from one ratio of TPOTs a round."""

import functools
import math
from dataclasses import dataclass

import numpy as np

BAND = 0.01  # a GPU is steady enough to make 0.1% significant, which would not make it matter
_UPPER = 0.975  # of a 95% interval
_RESAMPLES = 4000


@dataclass(frozen=True)
class Speedup:
    ratio: float
    low: float
    high: float
    verdict: str  # "faster", "slower" or "no difference"


def speedup(ratios: list[float]) -> Speedup | None:
    """The geometric mean, with a bootstrap interval. None for fewer than two rounds."""
    if (rounds := len(ratios)) < 2:
        return None
    logs = np.log(ratios)
    means = np.random.default_rng(0).choice(logs, (_RESAMPLES, rounds)).mean(axis=1)
    half_width = _standard_errors(rounds) * means.std()
    low, ratio, high = (math.exp(logs.mean() + side * half_width) for side in (-1, 0, 1))
    if low <= 1 <= high or abs(ratio - 1) <= BAND:
        return Speedup(ratio, low, high, "no difference")
    return Speedup(ratio, low, high, "faster" if ratio > 1 else "slower")


@functools.cache
def _standard_errors(rounds: int) -> float:
    """How many the interval spans on each side. The usual 1.96 is too few for few rounds.

    A bootstrap's variance divides by n and not n - 1, and it is itself uncertain, which Student's
    t allows for. The quantile of t is drawn, since numpy has no closed form for it.
    """
    t = np.quantile(np.random.default_rng(0).standard_t(rounds - 1, 400_000), _UPPER)
    return math.sqrt(rounds / (rounds - 1)) * float(t)
