from dataclasses import dataclass

from vllm_mpk.ops.body import Body, Regions, Row, Tensors, Tile, cut


@dataclass(frozen=True)
class Embedding(Body):
    """A table's row, times a constant or a weight of one element.

    A rank may hold only `shard` tokens from `first` on. The others give zeros.
    """

    width: int
    scale: float
    first: int = 0
    shard: int = 0  # 0 for the whole table

    operands = ("table", "output", "factor")
    can_push = True

    def constants(self) -> dict[str, float]:
        return {"scale": self.scale, "shard": self.shard, "pushes": self.pushes}

    def arguments(self) -> tuple[int, float]:
        return self.first, 0.0

    def cost(self) -> int:
        return self.width

    def tiles(self, sms: int) -> list[Tile]:
        return cut(self.width, 256, sms)

    def reads(self, tile: Tile) -> Regions:
        return {}

    def run(self, tile: Tile, rows: list[Row], tensors: Tensors) -> None:
        span = slice(tile.begin, tile.end)
        scale = tensors["factor"].float() if "factor" in tensors else self.scale
        for row, output in zip(rows, tensors["output"], strict=True):
            entry = row.token - self.first
            is_held = not self.shard or 0 <= entry < self.shard
            output[span] = tensors["table"][entry, span].float() * scale if is_held else 0
