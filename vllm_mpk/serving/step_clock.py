"""Divides an engine's busy time among its steps, by the host's clock alone."""

import time
from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import Any

# Any step with prompt tokens counts as "prefill", so the first two compare decode with decode.
PATHS = ("megakernel", "stock", "prefill")
# These are upper bounds in seconds, from half a millisecond to about four seconds.
BUCKETS = (*(round(0.0005 * 2 ** (x / 2), 5) for x in range(27)), float("inf"))


class StepClock:
    """A step's time is what the host took to launch it, plus the wait for its output.

    Steps overlap, and no moment may count twice. So a wait starts no earlier than the last one
    ended, and it is read from a clock that stands still while any step is being launched:

        launch A | launch B | wait for A | launch C | wait for B
        A          B          A            C          B
    """

    def __init__(self, now: Callable[[], float] = time.perf_counter) -> None:
        self._now = now
        self._launch_seconds = 0.0
        # The thread that waits for outputs writes these. No key is ever added.
        self._last_ready = float("-inf")
        self._seconds = dict.fromkeys(PATHS, 0.0)
        self._counts = {path: [0] * len(BUCKETS) for path in PATHS}

    def launched(self, path: str, started: float) -> Callable[[], None]:
        """Returns what to call once the step's output has reached the host."""
        now = self._now()
        self._launch_seconds += now - started
        return partial(self._ready, path, now - started, now - self._launch_seconds)

    def _ready(self, path: str, launch_seconds: float, launched: float) -> None:
        wait_start = max(launched, self._last_ready)
        self._last_ready = max(wait_start, self._now() - self._launch_seconds)
        seconds = launch_seconds + self._last_ready - wait_start
        self._seconds[path] += seconds
        self._counts[path][bisect_left(BUCKETS, seconds)] += 1

    def status(self) -> dict[str, Any]:
        counts = {path: [*buckets] for path, buckets in self._counts.items()}
        return {
            "steps": {path: sum(buckets) for path, buckets in counts.items()},
            "step_seconds": dict(self._seconds),
            "step_buckets": counts,
        }
