"""Times the megakernel against stock before a server is ready, and keeps the result on disk."""

import hashlib
import json
import logging
import math
import time
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from vllm_mpk import _C
from vllm_mpk.runtime.cache import cache_folder, write_atomically, write_unless_present

FORMAT = 1
BUDGET_SECONDS = 18
WARM_UP_STEPS, TIMED_STEPS = 2, 5  # Each path takes these at each shape.
# Both paths pad a batch to these sizes. The most telling come first, in case time runs out.
BATCH_SIZES = (8, 16, 4, 24, 2, _C.MAX_ROWS)
# These count tokens. A wide GEMM's time rises at each multiple of 32, and stock's at each of 8.
WIDE_SIZES = (128, 64, 40, 96, 72, 104, 48, 80, 112)
# The first two give each batch size its line. 1,032 is just past where wide attention splits.
CONTEXTS = (256, 4096, 65536, 1032, 16384)
MOST_POSITIONS = 2**18  # With so many cached tokens a step is mostly attention, and slow to time.
# Past the longest timed context, the line through two timings holds for this many times their
# distance, which keeps their noise small. A timing also stands for a few positions more.
REACH, NEAR_POSITIONS = 3, 64
_LARGEST_GROWTH = 5  # A shape is assumed to take at most this many times as long as any before it.
_FEWEST_TO_KEEP = 3  # Fewer shapes in the whole budget mean that something else held the GPU.

logger = logging.getLogger(__name__)


class Timing(NamedTuple):
    """Both paths' time for one decode step of `rows` requests with `context` tokens each."""

    rows: int
    context: int
    megakernel_ms: float
    stock_ms: float

    @property
    def excess_ms(self) -> float:
        return self.megakernel_ms - self.stock_ms


class PathTimings:
    """Says which path is faster for any decode step. Without timings, the megakernel is."""

    def __init__(
        self,
        timings: Iterable[Timing] = (),
        adapted: "PathTimings | None" = None,
        adapted_rows: int = 0,
        sizes: Iterable[int] = (),
    ) -> None:
        """`adapted` is for the steps with a LoRA adapter, of at most `adapted_rows` rows.

        `sizes` are the batch sizes that were to be timed, since the budget may have left some out.
        """
        self.timings = tuple(sorted(timings))
        self.adapted, self.adapted_rows = adapted, adapted_rows
        self._batch_sizes = sorted({*sizes, *(timing.rows for timing in self.timings)})
        self._by_batch_size = {
            rows: [timing for timing in self.timings if timing.rows == rows]
            for rows in self._batch_sizes
        }

    def stock_wins(self, rows: int, total_length: int) -> bool:
        """Takes the next larger timed batch, and interpolates to as many cached tokens in all.

        What the timings say nothing about is left to stock.
        """
        if not self.timings:
            return False
        padded = next((size for size in self._batch_sizes if size >= rows), 0)
        if not (timings := self._by_batch_size.get(padded)):
            return True
        return _excess_ms(timings, total_length / padded) > 0


def _excess_ms(timings: list[Timing], context: float) -> float:
    """Both paths' times grow about linearly with the context."""
    above, last = bisect_left(timings, context, key=lambda timing: timing.context), timings[-1]
    if not above:
        return timings[0].excess_ms
    if above < len(timings):
        return _on_line(timings[above - 1], timings[above], context)
    if context <= last.context + NEAR_POSITIONS:
        return last.excess_ms
    for low in reversed(timings[:-1]):
        if context - last.context <= REACH * (last.context - low.context):
            return max(last.excess_ms, _on_line(low, last, context))
    return math.inf


def _on_line(low: Timing, high: Timing, context: float) -> float:
    share = (context - low.context) / (high.context - low.context)
    return (1 - share) * low.excess_ms + share * high.excess_ms


def shapes_to_time(
    max_rows: int, max_context: int, capacity: int, max_tokens: int = _C.MAX_ROWS, queries: int = 1
) -> list[tuple[int, int]]:
    """Lists batch sizes with contexts, up to a KV cache of `capacity` tokens.

    Each request brings so many `queries`, and a step has at most `max_tokens` of those.
    """
    most = min(max_rows, max_tokens // queries)
    wide = [size // queries for size in WIDE_SIZES if max_tokens > _C.MAX_ROWS]
    narrow = [1, min(max_tokens, _C.MAX_ROWS) // queries, *BATCH_SIZES]
    # The common shapes come first, in case time runs out: few rows, and a lone long request.
    groups = [(narrow, CONTEXTS[:2]), ([1], CONTEXTS[2:3]), ([most, *wide], CONTEXTS[:2])]
    groups += [(narrow, CONTEXTS[2:]), ([most, *wide], CONTEXTS[2:])]
    shapes = (
        (rows, min(context, max_context, min(capacity, MOST_POSITIONS) // rows))
        for sizes, contexts in groups
        for context in contexts
        for rows in (min(size, most) for size in sizes)
    )
    return [shape for shape in dict.fromkeys(shapes) if shape[1] > 0]


def measure(
    shapes: Iterable[tuple[int, int]],
    time_shape: Callable[[int, int], Timing],
    from_leader: Callable[[Any], Any],
    seconds: float,
) -> PathTimings:
    """Times the shapes in order, for as long as the budget allows.

    The workers of an engine run each step together. `from_leader` gives them all one worker's
    value, so they stop at the same shape and choose the same paths.
    """
    timings: list[Timing] = []
    slowest = 0.0
    deadline = time.monotonic() + seconds
    for shape in shapes:
        started = time.monotonic()
        timings.append(time_shape(*shape))
        now = time.monotonic()
        if len(timings) > 1:  # The first shape may also pay for a compile, which does not recur.
            slowest = max(slowest, now - started)
        if from_leader(now + _LARGEST_GROWTH * slowest > deadline):
            break
    return PathTimings(from_leader(timings))


def load_timings(key: Mapping[str, Any]) -> PathTimings | None:
    """Returns what an earlier start with this key measured, if its file is whole."""
    path = _path(key)
    try:
        return _parse(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError) as error:
        logger.warning("Ignoring the timings in %s: %s", path, error)
        return None


def store_timings(key: Mapping[str, Any], timings: PathTimings, shape_count: int) -> PathTimings:
    """Returns the timings in force. Of servers that start together, the first to finish wins."""
    if len(timings.timings) < _FEWEST_TO_KEEP <= shape_count:
        logger.warning("Timing was too slow to keep, so a restart will time both paths again.")
        return timings
    path, rows = _path(key), [timing._asdict() for timing in timings.timings]
    content = json.dumps({"format": FORMAT, "key": key, "timings": rows}, indent=2).encode()
    try:
        write_unless_present(path, content)
        if stored := load_timings(key):
            return stored
        write_atomically(path, content)
    except OSError as error:
        logger.warning("A restart will time both paths again, and may choose otherwise: %s", error)
    return timings


def _path(key: Mapping[str, Any]) -> Path:
    digest = hashlib.sha256(json.dumps([FORMAT, key], sort_keys=True).encode()).hexdigest()
    return cache_folder() / "timings" / f"{digest[:16]}.json"


def _parse(record: object) -> PathTimings:
    match record:
        case {"format": version, "timings": [_, *_] as rows} if version == FORMAT:
            timings = (Timing(**row) for row in rows)
            return PathTimings(
                Timing(int(rows), int(context), float(ours), float(stock))
                for rows, context, ours, stock in timings
            )
    raise ValueError(f"it does not hold timings of format {FORMAT}")
