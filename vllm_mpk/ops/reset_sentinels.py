"""The end of an iteration, which the `polling` pass adds."""

from dataclasses import dataclass

import torch

from vllm_mpk import _C
from vllm_mpk.ops.body import Body, Regions, Row, Tensors, Tile, cut


@dataclass(frozen=True)
class ResetSentinels(Body):
    """Fills the polled buffers with the sentinel, for the next iteration."""

    width: int

    operands = ("output",)
    follows_all = True

    def constants(self) -> dict[str, float]:
        return {}

    def tiles(self, sms: int) -> list[Tile]:
        return cut(self.width, 64, sms)

    def reads(self, tile: Tile) -> Regions:
        return {}

    def run(self, tile: Tile, rows: list[Row], tensors: Tensors) -> None:
        tensors["output"][:, tile.begin : tile.end].view(torch.uint16).fill_(_C.SENTINEL)
