from dataclasses import dataclass

from vllm_mpk.ops.body import Body, Regions, Row, Tensors, Tile, rms_norm


@dataclass(frozen=True)
class Norm(Body):
    """An RMS norm whose result is needed as it is, as the final hidden states are."""

    width: int
    epsilon: float

    operands = ("input", "weight", "output")
    polls = True

    def tiles(self, sms: int) -> list[Tile]:
        return [Tile(0, self.width)]

    def reads(self, tile: Tile) -> Regions:
        return {"input": range(self.width)}

    def run(self, tile: Tile, rows: list[Row], tensors: Tensors) -> None:
        tensors["output"][:] = rms_norm(tensors["input"], tensors["weight"], self.epsilon)
