"""An `Arm` in a process of its own."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from typing import Any

_arm: Any = None  # in that process


def _start(environment: dict[str, str], *arguments: Any) -> None:
    global _arm
    os.environ.update(environment, VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    from harness.arm import Arm

    _arm = Arm(*arguments)


def _call(method: str, *args: Any) -> Any:
    return getattr(_arm, method)(*args)


class Remote:
    def __init__(self, environment: dict[str, str], *arguments: Any) -> None:
        """It starts in the background."""
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.started = self._process.submit(_start, environment, *arguments)

    def __call__(self, method: str, *args: Any) -> Any:
        self.started.result()
        return self._process.submit(_call, method, *args).result()

    def close(self) -> None:
        """Once it returns, the engine's memory is free."""
        self._process.submit(_call, "close").exception()
        self._process.shutdown()
