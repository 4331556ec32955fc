"""The second half of split attention (flash-decoding), which the `splitting` pass adds."""

import math
from dataclasses import dataclass

from vllm_mpk import _C
from vllm_mpk.ops.body import Regions, Row, Tensors, Tile
from vllm_mpk.ops.splits import SplitBody, head_columns


@dataclass(frozen=True, kw_only=True)
class Merge(SplitBody):
    """Joins the partial results of split attention. A tile is a range of query heads."""

    operands = ("partials", "output")

    def tiles(self, sms: int) -> list[Tile]:
        return self.dealt_tiles(sms, _C.MAX_ROWS)

    def reads(self, tile: Tile) -> Regions:
        return {"partials": head_columns(tile, self.partials_per_head)}

    def writes(self, tile: Tile) -> Regions:
        return {"output": head_columns(tile, self.head_size)}

    def run(self, tile: Tile, rows: list[Row], tensors: Tensors) -> None:
        heads = slice(tile.begin, tile.end)
        for index in range(tile.part, len(rows), tile.parts):
            partials = tensors["partials"][index].view(self.heads, self.max_splits, -1)
            partials = partials[heads, : len(self.splits(rows[index].past))]
            weights = (partials[..., self.head_size] * math.log(2)).softmax(-1)
            merged = (weights[..., None] * partials[..., : self.head_size]).sum(1)
            tensors["output"][index].view(self.heads, -1)[heads] = merged
