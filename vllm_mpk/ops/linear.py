from dataclasses import dataclass

import torch

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ops.body import Body, Regions, Row, Tensors, Tile, cut, rms_norm

CHUNK_COLUMNS = 1024  # of a ring stage


@dataclass(frozen=True)
class Linear(Body):
    """A projection, with an optional norm before it, and bias, SiLU gate and residual after."""

    depth: int
    outputs: int
    gated: bool
    epsilon: float
    tile_rows: int

    operands = ("input", "norm", "weight", "bias", "up_weight", "up_bias", "residual", "output")
    polls = generic = True

    def __post_init__(self) -> None:
        if self.depth % 8:
            raise UnsupportedError(
                f"a projection has {self.depth} input features, which is not a multiple of 8"
            )

    def constants(self) -> dict[str, float]:
        return {"whole_chunks": self.depth % CHUNK_COLUMNS == 0}

    def arguments(self) -> tuple[int, float]:
        return self.depth, self.epsilon

    def cost(self) -> int:
        return self.depth * self.outputs * (1 + self.gated)

    def tiles(self, sms: int) -> list[Tile]:
        return cut(self.outputs, self.tile_rows, sms)

    def reads(self, tile: Tile) -> Regions:
        return {"input": range(self.depth), "residual": range(tile.begin, tile.end)}

    def run(self, tile: Tile, rows: list[Row], tensors: Tensors) -> None:
        span = slice(tile.begin, tile.end)
        x = tensors["input"].float()
        if "norm" in tensors:
            x = rms_norm(x, tensors["norm"], self.epsilon)

        def project(weight: str, bias: str) -> torch.Tensor:
            product = x @ tensors[weight][span].float().T
            return product + tensors[bias][span] if bias in tensors else product

        y = project("weight", "bias")
        if self.gated:
            y = torch.nn.functional.silu(y) * project("up_weight", "up_bias")
        if "residual" in tensors:
            y += tensors["residual"][:, span]
        tensors["output"][:, span] = y
