from dataclasses import dataclass

from vllm_mpk.ops.body import Body, Regions, Row, Tensors, Tile, cut


@dataclass(frozen=True)
class Receive(Body):
    """Takes in what the previous pipeline stage sent: one tensor, or the sum of two."""

    width: int

    operands = ("input", "residual", "output")

    def tiles(self, sms: int) -> list[Tile]:
        return cut(self.width, 64, sms)

    def reads(self, tile: Tile) -> Regions:
        return {}

    def run(self, tile: Tile, rows: list[Row], tensors: Tensors) -> None:
        region = slice(len(rows)), slice(tile.begin, tile.end)
        y = tensors["input"][region].float()
        tensors["output"][region] = y + tensors["residual"][region] if "residual" in tensors else y
