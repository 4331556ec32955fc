from dataclasses import dataclass

from vllm_mpk.ops.body import Body, Regions, Row, Tensors, Tile, cut


@dataclass(frozen=True)
class Embedding(Body):
    width: int

    operands = ("table", "output")

    def cost(self) -> int:
        return self.width

    def tiles(self, sms: int) -> list[Tile]:
        return cut(self.width, 256, sms)

    def reads(self, tile: Tile) -> Regions:
        return {}

    def run(self, tile: Tile, rows: list[Row], tensors: Tensors) -> None:
        span = slice(tile.begin, tile.end)
        tensors["output"][:, span] = tensors["table"][[row.token for row in rows], span]
