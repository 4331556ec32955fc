from dataclasses import dataclass

from vllm_mpk.ops.body import Body, Regions, Row, Tensors, Tile, cut


@dataclass(frozen=True)
class Embedding(Body):
    """A table's row, times a constant or a weight of one element."""

    width: int
    scale: float

    operands = ("table", "output", "factor")

    def cost(self) -> int:
        return self.width

    def tiles(self, sms: int) -> list[Tile]:
        return cut(self.width, 256, sms)

    def reads(self, tile: Tile) -> Regions:
        return {}

    def run(self, tile: Tile, rows: list[Row], tensors: Tensors) -> None:
        span = slice(tile.begin, tile.end)
        scale = tensors["factor"].float() if "factor" in tensors else self.scale
        entries = tensors["table"][[row.token for row in rows], span]
        tensors["output"][:, span] = entries.float() * scale
