"""Each `Arm` runs in a process of its own, so that arms can differ in their environment."""

import importlib
import multiprocessing
import os
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, wait
from contextlib import suppress
from typing import Any, Self

import psutil

from harness.cases import OUTPUT_TOKENS, WARM_UP_TOKENS
from vllm_mpk.measure.case import Case

STOCK, MEGAKERNEL = ARMS = "stock", "megakernel"
CLOSING_SECONDS = 15

_arm: Any = None  # Only the child process sets it.


def _set_environment(environment: dict[str, str]) -> int:
    os.environ.update(environment, VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    return os.getpid()


def _import_vllm() -> None:
    importlib.import_module("harness.arm")


def _start(model: str, options: dict[str, Any]) -> None:
    global _arm
    from harness.arm import Arm

    _arm = Arm(model, options)


def _call(method: str, *args: Any) -> Any:
    return getattr(_arm, method)(*args)


def _plainly(function: Callable[..., Any], *args: Any) -> Any:
    """Some of vLLM's errors cannot be pickled, and the parent would see only that."""
    try:
        return function(*args)
    except Exception as error:
        raise RuntimeError(f"the engine failed: {error}") from error


class Remote:
    started: Future[None]

    def __init__(self, environment: dict[str, str]) -> None:
        """The process imports vLLM in the background, and takes no GPU memory until `start`."""
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._pid = self._process.submit(_set_environment, environment)
        self._process.submit(_import_vllm)
        self.environment, self._is_closed = environment, False

    def start(self, model: str, options: dict[str, Any]) -> Self:
        """The engine starts in the background, and the first call waits for it."""
        self.started = self._process.submit(_plainly, _start, model, options)
        return self

    def __call__(self, method: str, *args: Any) -> Any:
        if self._is_closed:
            raise RuntimeError("the engine was closed")
        self.started.result()
        return self._process.submit(_plainly, _call, method, *args).result()

    def close(self) -> None:
        """Once this returns, the engine's memory is free, even if the engine had hung."""
        if self._is_closed:
            return
        self._is_closed, processes = True, []
        with suppress(psutil.NoSuchProcess, RuntimeError):  # A process that died breaks the pool.
            child = psutil.Process(self._pid.result())
            processes = [child, *child.children(recursive=True)]
            wait([self._process.submit(_call, "close")], CLOSING_SECONDS)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.shutdown()


def alternating(arms: Sequence[Remote], repeats: int, method: str, *args: Any) -> list[float]:
    """Returns each arm's median. They alternate, so that a card that drifts favours none."""
    times = [[arm(method, *args) for arm in arms] for _ in range(repeats)]
    return [statistics.median(own) for own in zip(*times, strict=True)]


def median_ms_per_token(
    arms: Sequence[Remote], case: Case, sampling: str, repeats: int
) -> list[float]:
    for arm in arms:
        arm("ms_per_token", case, sampling, WARM_UP_TOKENS)
    return alternating(arms, repeats, "ms_per_token", case, sampling, OUTPUT_TOKENS)
