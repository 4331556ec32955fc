"""Latency and throughput as `vllm bench serve` defines them, and the speed-up with its interval."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from vllm_mpk.ab.load import Reply

BAND = 0.01  # A GPU is steady enough to make 0.1% significant, which would not make it matter.
_UPPER_QUANTILE = 0.975  # This is the end of a 95% interval.
_RESAMPLES = 4000


def figures(replies: list[Reply], seconds: float) -> dict[str, Any]:
    good = [reply for reply in replies if not reply.error]
    tokens = sum(reply.tokens for reply in good)
    return {
        "completed": len(good),
        "failed": len(replies) - len(good),
        "input_tokens": sum(reply.prompt_tokens for reply in good),
        "output_tokens": tokens,
        "request_throughput": len(good) / seconds,
        "output_throughput": tokens / seconds,
        "ttft_ms": _summary_ms([reply.arrivals[0] for reply in good]),
        "tpot_ms": _summary_ms(_tpots(good)),
        "itl_ms": _summary_ms([gap for reply in good for gap in np.diff(reply.arrivals)]),
        "e2el_ms": _summary_ms([reply.arrivals[-1] for reply in good]),
    }


def median_tpot(replies: list[Reply]) -> float | None:
    """Returns seconds, or None if no reply had a second token."""
    return float(np.median(tpots)) if (tpots := _tpots(replies)) else None


def _tpots(replies: list[Reply]) -> list[float]:
    """A request's choices are decoded side by side, so TPOT counts the tokens of one."""
    return [
        (reply.arrivals[-1] - reply.arrivals[0]) / (reply.tokens / reply.prompt.choices - 1)
        for reply in replies
        if reply.tokens > reply.prompt.choices
    ]


def _summary_ms(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    ms = 1e3 * np.array(seconds)
    median, p99 = np.percentile(ms, [50, 99]).tolist()
    return {"mean": float(ms.mean()), "median": median, "p99": p99}


@dataclass(frozen=True)
class Speedup:
    ratio: float
    low: float
    high: float
    verdict: str  # This is "faster", "slower" or "no difference".


def speedup(ratios: list[float]) -> Speedup | None:
    """Returns the geometric mean of the rounds' ratios, with a bootstrap interval.

    Fewer than two rounds give None.
    """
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
    """Returns how many the interval spans on each side. For few rounds, 1.96 is too few.

    A bootstrap's variance divides by n and not n - 1, and it is itself uncertain, which Student's
    t allows for. The quantile of t is drawn, since numpy has no closed form for it.
    """
    t = np.quantile(np.random.default_rng(0).standard_t(rounds - 1, 400_000), _UPPER_QUANTILE)
    return math.sqrt(rounds / (rounds - 1)) * float(t)
