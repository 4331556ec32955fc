"""How attention is cut over heads and positions. The twin of csrc/tasks/splits.cuh."""

from dataclasses import dataclass, field

from vllm_mpk import _C
from vllm_mpk.ops.body import Body, Tile, ceil_div

STAGE_POSITIONS = 32  # of one KV head, in a ring stage


@dataclass(frozen=True, kw_only=True)
class SplitBody(Body):
    heads: int
    group_size: int  # query heads for each KV head
    head_size: int
    max_splits: int = 1
    split_from: int = 0  # a shorter past stays whole
    min_span: int = 0
    stage_positions: int = field(default=STAGE_POSITIONS, init=False)
    # A partial result is a head's output, its log-sum, and padding to a whole 32-byte sector.
    partial_extra: int = field(default=8, init=False)

    @property
    def partials_per_head(self) -> int:
        return self.max_splits * (self.head_size + self.partial_extra)

    def head_groups(self) -> list[range]:
        """Query heads that share a KV head and fit one task, which has a warp for each."""
        size = ceil_div(self.group_size, ceil_div(self.group_size, _C.WORKER_WARPS))
        return [
            range(begin, min(begin + size, first + self.group_size))
            for first in range(0, self.heads, self.group_size)
            for begin in range(first, first + self.group_size, size)
        ]

    def dealt_tiles(self, sms: int, most_items: int) -> list[Tile]:
        groups = self.head_groups()
        parts = max(1, min(sms // len(groups), most_items))
        return [Tile(g.start, g.stop, part, parts) for part in range(parts) for g in groups]

    def splits(self, past: int) -> list[range]:
        """The cached positions of each split. They depend on the row's own length alone."""
        if self.max_splits == 1 or past < self.split_from:
            return [range(past)]
        stages = ceil_div(past, self.max_splits * self.stage_positions)
        span = max(stages * self.stage_positions, self.min_span)
        return [range(begin, min(past, begin + span)) for begin in range(0, past, span)]


def head_columns(tile: Tile, per_head: int) -> range:
    return range(tile.begin * per_head, tile.end * per_head)
