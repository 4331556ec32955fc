"""Projections: a GEMM of the batch's rows with a streamed weight, and what folds into it."""

from abc import abstractmethod
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar

import torch
from torch.nn.functional import gelu, silu

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.builder import Builder
from vllm_mpk.ir.graph import Columns, Node, Weight
from vllm_mpk.ir.values import Elements, matrix, vector
from vllm_mpk.ops.body import (
    RESIDUAL_OPERANDS,
    Operator,
    Regions,
    Row,
    Tensors,
    Tile,
    cut,
    residual_regions,
    store_with_residual,
)
from vllm_mpk.ops.elementwise import Gated, peel_scale, scale_and_cap
from vllm_mpk.ops.gemm import Gemm, of_both
from vllm_mpk.ops.norm import norm_fields, peel_norm, rms_norm
from vllm_mpk.ops.registry import Context, lowering, residual_lowering, rule
from vllm_mpk.targets.target import BLOCK_K


class Project(Node):
    input: Columns
    weight: Weight
    bias: Weight | None

    def dense_bytes(self, dtype: torch.dtype) -> int:
        return self.weight.format.bytes(self.width, self.input.size, dtype)


@rule("aten.mm")
def project(builder: Builder, x: Any, transposed_weight: Any, bias: Any = None) -> Elements:
    source, weight = builder.token_major(x), matrix(transposed_weight, transposed=True)
    if source.shape[-1] != source.columns.size:
        raise UnsupportedError(f"unknown operator: {weight.name} applied to parts of a token")
    offsets = None if bias is None else vector(bias)
    node = builder.add(Project(weight.size, source.columns, weight, offsets))
    return Elements.of(node, (*source.shape[:-1], node.width))


@rule("aten.addmm")
def _project_with_bias(builder: Builder, bias: Any, x: Any, transposed_weight: Any) -> Elements:
    return project(builder, x, transposed_weight, bias)


@residual_lowering()
def lower_projection(x: Columns, residual: Columns | None, context: Context) -> Operator | None:
    outputs, scale, soft_cap = peel_scale(x)
    if not _is_cut_between_scales(outputs):
        return None
    outputs, input_scale = _peel_input_scale(outputs)
    scale *= input_scale
    return _linear(context, outputs, residual=residual, scale=scale, soft_cap=soft_cap)


def _peel_input_scale(outputs: Columns) -> tuple[Columns, float]:
    """A constant between a norm and a projection may as well follow it, unless there is a bias."""
    node = outputs.node
    assert isinstance(node, Project)
    x, scale, soft_cap = peel_scale(node.input)
    if node.bias or soft_cap or not peel_norm(x, x.size)[1]:
        return outputs, 1.0
    return replace(outputs, node=replace(node, input=x)), scale


@lowering(Gated)
def _lower_gated(node: Gated, context: Context) -> Operator | None:
    gate, up = node.gate.node, node.up.node
    if not (isinstance(gate, Project) and isinstance(up, Project)):
        return None
    forms = {(x.input, x.bias is None, x.weight.format) for x in (gate, up)}
    if len(forms) > 1 or not all(map(_is_cut_between_scales, (node.gate, node.up))):
        return None
    return _linear(context, node.gate, up=node.up, gelu=node.gelu)


def _is_cut_between_scales(outputs: Columns) -> bool:
    """Says whether these are a projection's outputs, which can be computed without the others."""
    node = outputs.node
    return isinstance(node, Project) and node.weight.format.can_start_at(outputs.start)


def _linear(
    context: Context,
    outputs: Columns,
    up: Columns | None = None,
    residual: Columns | None = None,
    **epilogue: Any,
) -> Operator:
    assert isinstance(outputs.node, Project)
    x = outputs.node.input
    source, norm = peel_norm(x, x.size) if context.fused_norms else (x, None)
    fields = {"gated": up is not None, "format": outputs.node.weight.format, **norm_fields(norm)}
    return Linear(source.size, outputs.size, context.tile_rows, **fields, **epilogue).on(
        input=source,
        norm=norm.weight if norm else None,
        residual=residual,
        **_parameters(outputs),
        **(_parameters(up, prefix="up_") if up else {}),
    )


def _parameters(outputs: Columns, prefix: str = "") -> dict[str, Weight | None]:
    """Returns the rows of a projection's parts and bias that make these of its outputs."""
    node, rows = outputs.node, (outputs.start, outputs.size)
    assert isinstance(node, Project)
    weight = node.weight.rows(*rows)
    parts = weight.format.rows(range(weight.start, weight.start + weight.size)).items()
    return {
        **{prefix + part: Weight(weight.part_name(part), x.start, len(x)) for part, x in parts},
        f"{prefix}bias": node.bias and node.bias.rows(*rows),
    }


@dataclass(frozen=True)
class Projection(Gemm):
    """Its epilogue applies, in this order, a bias, a gate, a scale and `soft_cap * tanh`."""

    k: int  # This is the GEMM's reduction size: the number of input features.
    outputs: int
    _: KW_ONLY
    gated: bool = False
    gelu: bool = False  # Otherwise the gate is a SiLU.
    scale: float = 1.0
    soft_cap: float = 0.0

    def options(self) -> dict[str, float | None]:
        is_gelu = self.gelu if self.gated else None
        return {"is_gelu": is_gelu, "scale": self.scale, "soft_cap": self.soft_cap}

    def cost(self) -> int:
        return self.format.bytes(self.outputs, self.k) * (1 + self.gated)

    @abstractmethod
    def multiply(
        self, x: torch.Tensor, prefix: str, tile: Tile, rows: list[Row], tensors: Tensors
    ) -> torch.Tensor:
        """Returns the tile's product with one of the matrices, plus its bias."""

    def project(
        self, x: torch.Tensor, tile: Tile, rows: list[Row], tensors: Tensors
    ) -> torch.Tensor:
        y = self.multiply(x, "", tile, rows, tensors)
        if self.gated:
            gate = gelu(y, approximate="tanh") if self.gelu else silu(y)
            y = gate * self.multiply(x, "up_", tile, rows, tensors)
        return scale_and_cap(y, self.scale, self.soft_cap)


@dataclass(frozen=True)
class Linear(Projection):
    """A projection, whose input may pass through a norm first, and which may add a residual."""

    tile_rows: int
    norm_offset: float | None = None  # It is None without a norm.
    epsilon: float = 0.0

    awaits_all_rows = ("input",)
    reads_late: ClassVar[tuple[str, ...]] = ("residual", "residual_remainder")

    def __post_init__(self) -> None:
        if self.k % 8:
            raise UnsupportedError(
                f"a projection has {self.k} input features, which is not a multiple of 8"
            )

    @property
    def operands(self) -> tuple[str, ...]:
        epilogue = "bias", "up_bias", "output", *RESIDUAL_OPERANDS
        return "input", "norm", *self.matrix_operands, *epilogue

    def constants(self) -> dict[str, float]:
        return {"whole_k_blocks": self.k % BLOCK_K == 0}

    def options(self) -> dict[str, float | None]:
        return {"norm_offset": self.norm_offset, **super().options(), "pushes": self.pushes}

    def arguments(self) -> tuple[int, float]:
        return self.k, self.epsilon

    def tiles(self, sms: int) -> list[Tile]:
        return cut(self.outputs, max(self.tile_rows, self.format.granule), sms)

    def reads(self, tile: Tile) -> Regions:
        return {"input": range(self.k), **residual_regions(tile)}

    def weight_rows(self, tile: Tile) -> dict[str, range]:
        return of_both(self.format.rows(range(tile.begin, tile.end)))

    def run(self, tile: Tile, rows: list[Row], tensors: Tensors) -> None:
        x = tensors["input"].float()
        if self.norm_offset is not None:
            x = rms_norm(x, tensors["norm"], self.norm_offset, self.epsilon)
        y = self.project(x, tile, rows, tensors)
        store_with_residual(tensors, slice(tile.begin, tile.end), y)

    def multiply(
        self, x: torch.Tensor, prefix: str, tile: Tile, rows: list[Row], tensors: Tensors
    ) -> torch.Tensor:
        outputs, bias = range(tile.begin, tile.end), tensors.get(f"{prefix}bias")
        product = x @ self.format.read(self.parts(tensors, prefix), outputs, self.k).T
        return product if bias is None else product + bias[tile.begin : tile.end]
