from dataclasses import dataclass

from vllm_mpk.ops.body import Body, Regions, Row, Tensors, Tile, cut, rms_norm


@dataclass(frozen=True)
class Norm(Body):
    """An RMS norm that no projection takes in, plus an optional residual."""

    width: int
    offset: float
    epsilon: float
    tiled: bool  # over the SMs, since the step waits for it

    operands = ("input", "weight", "output", "residual")
    polls = True

    def tiles(self, sms: int) -> list[Tile]:
        return cut(self.width, 64, sms if self.tiled else 1)

    def reads(self, tile: Tile) -> Regions:
        return {"input": range(self.width), "residual": range(tile.begin, tile.end)}

    def run(self, tile: Tile, rows: list[Row], tensors: Tensors) -> None:
        span = slice(tile.begin, tile.end)
        y = rms_norm(tensors["input"], tensors["weight"], self.offset, self.epsilon)[:, span]
        tensors["output"][:, span] = (
            y + tensors["residual"][:, span] if "residual" in tensors else y
        )
