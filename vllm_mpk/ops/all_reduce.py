from dataclasses import dataclass

from vllm_mpk import _C
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ops.body import Body, Regions, Row, Tensors, Tile, cut, scale_and_cap

PIECES = tuple(f"piece{rank}" for rank in range(_C.MAX_RANKS))


@dataclass(frozen=True)
class AllReduce(Body):
    """Sums what the ranks pushed, in their order. A scale, a soft cap and a residual may follow.

    An all-reduce has a piece from each rank. An all-gather has one, with each rank's shard in it.
    """

    width: int  # of the output, which leaves out a vocabulary's padding
    pieces: int
    span: int  # columns of a piece
    shard: int  # columns that one rank pushes
    scale: float = 1.0
    soft_cap: float = 0.0

    operands = (*PIECES, "residual", "output")
    polls = by_columns = True

    def __post_init__(self) -> None:
        if self.shard % 8:
            raise UnsupportedError(f"a rank's {self.shard} columns are not a multiple of 8")

    def tiles(self, sms: int) -> list[Tile]:
        """As a projection is cut, so that each waits for one tile of each rank.

        The last awaits the padding too, which could otherwise land after the reset.
        """
        *tiles, last = cut(self.width, 8, sms)
        return [*tiles, last._replace(end=self.span)]

    def reads(self, tile: Tile) -> Regions:
        return dict.fromkeys((*PIECES, "residual"), range(tile.begin, tile.end))

    def writes(self, tile: Tile) -> Regions:
        return {"output": range(tile.begin, min(tile.end, self.width))}

    def run(self, tile: Tile, rows: list[Row], tensors: Tensors) -> None:
        span = slice(tile.begin, min(tile.end, self.width))
        first, *others = (tensors[name][:, span].float() for name in PIECES[: self.pieces])
        y = scale_and_cap(sum(others, first), self.scale, self.soft_cap)
        if "residual" in tensors:
            y += tensors["residual"][:, span]
        tensors["output"][:, span] = y
