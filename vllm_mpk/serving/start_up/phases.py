"""The seconds that the plugin adds to a start."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

# "build" is only the wait for NVRTC that the engine's own start did not hide, and the loading.
NAMES = ("trace", "compile", "build", "check", "timing")


class Phases:
    def __init__(self) -> None:
        self._seconds = dict.fromkeys(NAMES, 0.0)
        self._running: list[str] = []

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        """A phase within another counts only for itself."""
        started = time.monotonic()
        self._running.append(name)
        try:
            yield
        finally:
            seconds = time.monotonic() - started
            self._seconds[self._running.pop()] += seconds
            if self._running:
                self._seconds[self._running[-1]] -= seconds

    @property
    def total(self) -> float:
        return sum(self._seconds.values())

    def status(self) -> dict[str, float]:
        return {name: round(seconds, 2) for name, seconds in self._seconds.items()}

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {seconds:.1f}" for name, seconds in self._seconds.items())
        return f"{self.total:.1f} s ({parts})"
