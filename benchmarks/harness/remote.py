"""Each `Arm` runs in a process of its own, so that arms can differ in their environment."""

import multiprocessing
import os
import statistics
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from harness.cases import OUTPUT_TOKENS, WARM_UP_TOKENS
from vllm_mpk.measure.case import Case

_arm: Any = None  # Only the child process sets it.


def _start(environment: dict[str, str], *arguments: Any) -> None:
    global _arm
    os.environ.update(environment, VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    from harness.arm import Arm

    _arm = Arm(*arguments)


def _call(method: str, *args: Any) -> Any:
    return getattr(_arm, method)(*args)


class Remote:
    def __init__(self, environment: dict[str, str], *arguments: Any) -> None:
        """The engine starts in the background, and the first call waits for it."""
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.started = self._process.submit(_start, environment, *arguments)

    def __call__(self, method: str, *args: Any) -> Any:
        self.started.result()
        return self._process.submit(_call, method, *args).result()

    def close(self) -> None:
        """Once this returns, the engine's memory is free."""
        self._process.submit(_call, "close").exception()
        self._process.shutdown()


def median_ms_per_token(
    arms: Sequence[Remote], case: Case, sampling: str, repeats: int
) -> list[float]:
    """After a warm-up the arms alternate, so that a card that drifts favours none of them."""
    for arm in arms:
        arm("ms_per_token", case, sampling, WARM_UP_TOKENS)
    times = [
        [arm("ms_per_token", case, sampling, OUTPUT_TOKENS) for arm in arms] for _ in range(repeats)
    ]
    return [statistics.median(own) for own in zip(*times, strict=True)]
