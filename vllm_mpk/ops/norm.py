"""RMS norm. Projections and attention fold most norms in, and the rest run as `Norm`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.builder import Builder
from vllm_mpk.ir.graph import Columns, Node, Weight
from vllm_mpk.ir.values import Apply, Elements, Intermediate, commuted, describe, vector
from vllm_mpk.ops.body import (
    RESIDUAL_OPERANDS,
    Body,
    Operator,
    Regions,
    Row,
    Tensors,
    Tile,
    cut,
    residual_regions,
    store_with_residual,
)
from vllm_mpk.ops.gather import gathered
from vllm_mpk.ops.registry import Context, pattern, residual_lowering, rule


class Normalize(Node):
    """The RMS norm of each group of `weight.size` columns, times `offset + weight`."""

    input: Columns
    weight: Weight
    offset: float
    epsilon: float


@dataclass(frozen=True)
class MeanSquare(Intermediate):
    """It holds the mean square of each group of the columns."""

    columns: Columns
    group: int


def normalize(builder: Builder, x: Any, weight: Any, epsilon: float) -> Elements:
    source, (gains, offset) = builder.activation(gathered(builder, x)), _gain(weight)
    if not source.has_groups_on_last_axis() or source.shape[-1] != gains.size:
        raise UnsupportedError(f"unknown operator: {gains.name} normalises scattered columns")
    node = Normalize(source.columns.size, source.columns, gains, offset, epsilon)
    return builder.add_like(source, node)


def _gain(value: Any) -> tuple[Weight, float]:
    """Returns a norm's weight, and the 0 or 1 that the model adds to it."""
    match value:
        case Apply("add", (weight, 1.0) | (1.0, weight)):
            return vector(weight), 1.0
    return vector(value), 0.0


@rule("aten.mean")
def _mean(builder: Builder, x: Any, dims: Sequence[int] = (), keepdim: bool = False) -> Elements:
    match x, list(dims):
        case Apply("pow", (base, 2.0)), [-1] if keepdim:
            source = builder.find_activation(gathered(builder, base))
            if source and source.has_groups_on_last_axis():
                group = source.shape[-1]
                mean = MeanSquare(source.columns, group)
                return Elements.at(mean, source.index[..., :1] // group)
    raise UnsupportedError(f"unknown operator: mean({describe(x)})")


@pattern()
def _rms_norm(builder: Builder, expression: Apply) -> Elements | None:
    """Matches weight * (x * rsqrt(mean(x ** 2) + epsilon))."""
    for weight, scaled in commuted("mul", expression):
        for x, scale in commuted("mul", scaled):
            match scale:
                case Apply("rsqrt", (Apply("add", (Elements() as mean, float() as epsilon)),)):
                    if source := builder.find_activation(gathered(builder, x)):
                        group = _gain(weight)[0].size
                        if mean.are(MeanSquare(source.columns, group), source.index // group):
                            return normalize(builder, x, weight, epsilon)
    return None


def peel_norm(x: Columns, group: int) -> tuple[Columns, Normalize | None]:
    """If `x` is a norm of groups of this size, returns the norm's input and the norm."""
    if isinstance(norm := x.node, Normalize) and x.is_whole and norm.weight.size == group:
        return norm.input, norm
    return x, None


def norm_fields(norm: Normalize | None) -> dict[str, Any]:
    """Returns the fields of a body that folds this norm in."""
    return {"norm_offset": norm.offset, "epsilon": norm.epsilon} if norm else {}


@residual_lowering()
def _lower(x: Columns, residual: Columns | None, context: Context) -> Operator | None:
    if not (norm := peel_norm(x, x.size)[1]):
        return None
    graph = context.graph
    is_beside_head = norm is graph.hidden.node and graph.logits.size > 0
    body = Norm(x.size, norm.offset, norm.epsilon, tiled=not is_beside_head)
    return body.on(input=norm.input, weight=norm.weight, residual=residual)


@dataclass(frozen=True)
class Norm(Body):
    """An RMS norm that no projection takes in, plus an optional residual."""

    width: int
    offset: float
    epsilon: float
    tiled: bool  # It is spread over the SMs, unless it runs beside the LM head.

    operands = ("input", "weight", "output", *RESIDUAL_OPERANDS)
    polls = True

    def tiles(self, sms: int) -> list[Tile]:
        return cut(self.width, 64, sms if self.tiled else 1)

    def reads(self, tile: Tile) -> Regions:
        return {"input": range(self.width), **residual_regions(tile)}

    def run(self, tile: Tile, rows: list[Row], tensors: Tensors) -> None:
        span = slice(tile.begin, tile.end)
        y = rms_norm(tensors["input"], tensors["weight"], self.offset, self.epsilon)[:, span]
        store_with_residual(tensors, span, y)


def rms_norm(x: torch.Tensor, weight: torch.Tensor, offset: float, epsilon: float) -> torch.Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * (offset + weight.float())
