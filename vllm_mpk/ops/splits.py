"""Cuts attention over heads and positions, exactly as csrc/attention/splits.cuh does."""

from dataclasses import dataclass
from itertools import pairwise

from vllm_mpk import _C
from vllm_mpk.ops.body import Body, Tile, ceil_div
from vllm_mpk.targets.target import STAGE_DATA_BYTES

# A warp takes in a slice of this many positions at a time, for a head of up to 128 columns. Their
# keys and values fill a ring stage in 16 bits.
SLICE_POSITIONS = STAGE_DATA_BYTES // (2 * 2 * 128)
# A partial result is a head's output, its log-sum, and padding to a whole 32-byte sector.
PARTIAL_EXTRA = 8


@dataclass(frozen=True, kw_only=True)
class SplitBody(Body):
    heads: int
    group_size: int  # This many query heads share a KV head.
    head_size: int
    window: int = 0
    max_splits: int = 1
    split_from: int = 0  # A shorter past stays whole.
    min_span: int = 0

    has_parts = takes_wide_steps = True

    def constants(self) -> dict[str, float]:
        derived = {"slice_positions": self.slice_positions, "task_heads": self.task_heads}
        return {**super().constants(), **derived, "partial_extra": PARTIAL_EXTRA}

    @property
    def slice_positions(self) -> int:
        return SLICE_POSITIONS // ceil_div(self.head_size, 128)

    @property
    def task_heads(self) -> int:
        """A task has at most this many heads, since each takes a warp and scratch space."""
        return _C.WORKER_WARPS // ceil_div(self.head_size, 128)

    @property
    def partials_per_head(self) -> int:
        return self.max_splits * (self.head_size + PARTIAL_EXTRA)

    def head_groups(self) -> list[range]:
        """Groups the query heads that share a KV head and fit one task."""
        size = ceil_div(self.group_size, ceil_div(self.group_size, self.task_heads))
        return [
            range(begin, min(begin + size, first + self.group_size))
            for first in range(0, self.heads, self.group_size)
            for begin in range(first, first + self.group_size, size)
        ]

    @property
    def tile_heads(self) -> int:
        return max(map(len, self.head_groups()))

    def dealt_tiles(self, sms: int, most_items: int) -> list[Tile]:
        groups = self.head_groups()
        parts = max(1, min(sms // len(groups), most_items))
        return [Tile(g.start, g.stop, part, parts) for part in range(parts) for g in groups]

    def splits(self, past: int) -> list[range]:
        """Lists the positions that each split sees. They depend on the row's own length alone."""
        start = max(0, past + 1 - self.window) if self.window else 0
        if self.max_splits == 1 or past - start < self.split_from:
            return [range(start, past)]
        slices = ceil_div(past - start, self.max_splits * self.slice_positions)
        span = max(slices * self.slice_positions, self.min_span)
        first = start - start % self.slice_positions  # The cuts fall on whole slices.
        cuts = [first + i * span for i in range(1, ceil_div(past - start, span))]
        return [range(*edges) for edges in pairwise([start, *cuts, past])]


def head_columns(tile: Tile, per_head: int) -> range:
    return range(tile.begin * per_head, tile.end * per_head)
