from dataclasses import dataclass

import torch
from torch.nn.functional import gelu, silu

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ops.body import Body, Regions, Row, Tensors, Tile, cut, rms_norm, scale_and_cap

CHUNK_COLUMNS = 1024  # of a ring stage


@dataclass(frozen=True)
class Linear(Body):
    """A projection. Before it may come a norm, and after it, in this order, a bias, a gate, a
    scale, `soft_cap * tanh` and a residual."""

    k: int
    outputs: int
    tile_rows: int
    norm_offset: float | None = None  # None without a norm
    epsilon: float = 0.0
    gated: bool = False
    gelu: bool = False  # otherwise the gate is a SiLU
    scale: float = 1.0
    soft_cap: float = 0.0

    operands = ("input", "norm", "weight", "bias", "up_weight", "up_bias", "residual", "output")
    polls = generic = can_push = True
    awaits_all_rows, reads_late = ("input",), ("residual",)

    def __post_init__(self) -> None:
        if self.k % 8:
            raise UnsupportedError(
                f"a projection has {self.k} input features, which is not a multiple of 8"
            )

    def constants(self) -> dict[str, float]:
        return {"whole_chunks": self.k % CHUNK_COLUMNS == 0}

    def options(self) -> dict[str, float | None]:
        return {
            "norm_offset": self.norm_offset,
            "is_gelu": self.gelu if self.gated else None,
            "scale": self.scale,
            "soft_cap": self.soft_cap,
            "pushes": self.pushes,
        }

    def arguments(self) -> tuple[int, float]:
        return self.k, self.epsilon

    def cost(self) -> int:
        return self.k * self.outputs * (1 + self.gated)

    def tiles(self, sms: int) -> list[Tile]:
        return cut(self.outputs, self.tile_rows, sms)

    def reads(self, tile: Tile) -> Regions:
        return {"input": range(self.k), "residual": range(tile.begin, tile.end)}

    def run(self, tile: Tile, rows: list[Row], tensors: Tensors) -> None:
        span = slice(tile.begin, tile.end)
        x = tensors["input"].float()
        if self.norm_offset is not None:
            x = rms_norm(x, tensors["norm"], self.norm_offset, self.epsilon)

        def project(weight: str, bias: str) -> torch.Tensor:
            product = x @ tensors[weight][span].float().T
            return product + tensors[bias][span] if bias in tensors else product

        y = project("weight", "bias")
        if self.gated:
            gate = gelu(y, approximate="tanh") if self.gelu else silu(y)
            y = gate * project("up_weight", "up_bias")
        y = scale_and_cap(y, self.scale, self.soft_cap)
        if "residual" in tensors:
            y += tensors["residual"][:, span]
        tensors["output"][:, span] = y
