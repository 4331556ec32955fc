from dataclasses import dataclass

import torch

from vllm_mpk.ops.body import Body, Regions, Row, Tensors, Tile


@dataclass(frozen=True)
class Rotary(Body):
    """The cosines, then the sines, of each row's position, for all layers to share."""

    width: int
    scale: float

    operands = ("table", "frequencies", "output")
    float32_weights = ("frequencies",)

    def tiles(self, sms: int) -> list[Tile]:
        return [Tile(0, self.width)]

    def reads(self, tile: Tile) -> Regions:
        return {}

    def run(self, tile: Tile, rows: list[Row], tensors: Tensors) -> None:
        positions = torch.tensor([row.position for row in rows])
        if "table" in tensors:
            tensors["output"][:] = tensors["table"][positions]
        else:
            angles = positions[:, None].float() * tensors["frequencies"]
            tensors["output"][:] = torch.cat([angles.cos(), angles.sin()], -1) * self.scale
