"""Latency and throughput, by the definitions of `vllm bench serve`."""

from typing import Any

import numpy as np

from vllm_mpk.ab.load import Reply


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
        "ttft_ms": _spread([reply.arrivals[0] for reply in good]),
        "tpot_ms": _spread(_tpots(good)),
        "itl_ms": _spread([gap for reply in good for gap in np.diff(reply.arrivals)]),
        "e2el_ms": _spread([reply.arrivals[-1] for reply in good]),
    }


def median_tpot(replies: list[Reply]) -> float | None:
    """In seconds. None if no reply had a second token."""
    return float(np.median(tpots)) if (tpots := _tpots(replies)) else None


def _tpots(replies: list[Reply]) -> list[float]:
    return [
        (reply.arrivals[-1] - reply.arrivals[0]) / (reply.tokens - 1)
        for reply in replies
        if reply.tokens > 1
    ]


def _spread(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    ms = 1e3 * np.array(seconds)
    median, p99 = np.percentile(ms, [50, 99]).tolist()
    return {"mean": float(ms.mean()), "median": median, "p99": p99}
