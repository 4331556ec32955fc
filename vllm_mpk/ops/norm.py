"""RMS norm. Projections and attention fold most norms in, and the rest run as `Norm`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.builder import Builder
from vllm_mpk.ir.graph import Columns, Node, Weight
from vllm_mpk.ir.values import (
    Apply,
    Elements,
    Expression,
    Intermediate,
    commuted,
    describe,
    shape_of,
    vector,
)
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
from vllm_mpk.ops.elementwise import Scale
from vllm_mpk.ops.gather import gathered
from vllm_mpk.ops.registry import Context, lowering, pattern, residual_lowering, rule


class Normalize(Node):
    """The RMS norm of each group of `weight.size` columns, times `offset + weight`."""

    input: Columns
    weight: Weight
    offset: float
    epsilon: float


class UnweightedNorm(Node):
    """The RMS norm of each group of columns. Only attention takes it in, on its values."""

    input: Columns
    group: int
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


def normalize_unweighted(builder: Builder, x: Any, epsilon: float) -> Elements:
    source = builder.activation(x)
    if not source.has_groups_on_last_axis():
        raise UnsupportedError(f"unknown operator: a norm of scattered columns of {describe(x)}")
    fields = source.columns, source.shape[-1], epsilon
    node = builder.add_once((UnweightedNorm, *fields), UnweightedNorm(source.columns.size, *fields))
    return Elements.at(node, source.index)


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
    for weight, scaled in commuted("mul", expression):
        if found := _divided_by_rms(builder, scaled):
            x, group, epsilon = found
            if group == _gain(weight)[0].size:
                return normalize(builder, x, weight, epsilon)
    return None


def find_unweighted_norm(builder: Builder, value: Any) -> Elements | None:
    """This is no pattern, since a weight may yet follow. Only the norm's reader knows."""
    if (found := _divided_by_rms(builder, value)) and found[1] == shape_of(value)[-1]:
        return normalize_unweighted(builder, found[0], found[2])
    return None


def _divided_by_rms(builder: Builder, value: Any) -> tuple[Expression, int, float] | None:
    """Matches x * rsqrt(mean(x ** 2) + epsilon). Returns x, the mean's group and epsilon."""
    for x, scale in commuted("mul", value):
        match scale:
            case Apply("rsqrt", (total,)) | Apply("pow", (total, -0.5)):
                match total:
                    case Apply("add", (Elements(MeanSquare(_, group)) as mean, float() as epsilon)):
                        if not (source := builder.find_activation(gathered(builder, x))):
                            continue
                        if mean.are(MeanSquare(source.columns, group), source.index // group):
                            return x, group, epsilon
    return None


def peel_norm(x: Columns, group: int) -> tuple[Columns, Normalize | None]:
    """If `x` is a norm of groups of this size, returns the norm's input and the norm."""
    if isinstance(norm := x.node, Normalize) and x.is_whole and norm.weight.size == group:
        return norm.input, norm
    return x, None


def peel_unweighted_norm(x: Columns, group: int) -> tuple[Columns, float | None]:
    """If `x` is such a norm of groups of this size, returns its input and its epsilon."""
    if isinstance(norm := x.node, UnweightedNorm) and x.is_whole and norm.group == group:
        return norm.input, norm.epsilon
    return x, None


def norm_fields(norm: Normalize | None) -> dict[str, Any]:
    """Returns the fields of a body that folds this norm in."""
    return {"norm_offset": norm.offset, "epsilon": norm.epsilon} if norm else {}


@residual_lowering()
def _lower(x: Columns, residual: Columns | None, context: Context) -> Operator | None:
    if not (isinstance(norm := x.node, Normalize) and x.is_whole):
        return None
    graph, groups = context.graph, x.size // norm.weight.size
    if groups > 1 and norm.weight.size % 8:
        return None
    is_beside_head = norm is graph.hidden.node and graph.logits.size > 0
    body = Norm(norm.weight.size, norm.offset, norm.epsilon, not is_beside_head, groups)
    return body.on(input=norm.input, weight=norm.weight, residual=residual)


@lowering(Scale)
def _lower_scaled_sum(node: Scale, context: Context) -> Operator | None:
    """Takes (residual + norm) * a weight of one element, with which Gemma 4 ends a layer."""
    factor, graph = node.factor, context.graph
    if not isinstance(factor, Weight) or graph.weights[factor.name].dtype != graph.dtype:
        return None
    for x, residual in node.input.node.as_sums() if node.input.is_whole else []:
        if residual and (norm := _lower(x, residual, context)):
            return norm.body.on(**norm.operands, factor=factor)
    return None


@dataclass(frozen=True)
class Norm(Body):
    """An RMS norm that no projection takes in, plus any residual, and then times any factor."""

    width: int
    offset: float
    epsilon: float
    tiled: bool  # It is spread over the SMs, unless it runs beside the LM head.
    groups: int = 1  # A row has this many of `width` columns each. If several, each is a tile.

    operands = ("input", "weight", "output", *RESIDUAL_OPERANDS, "factor")
    polls = takes_wide_steps = deals_rows = has_parts = True

    def tiles(self, sms: int) -> list[Tile]:
        if self.groups > 1:
            return cut(self.groups * self.width, self.width, self.groups)
        return cut(self.width, 64, sms if self.tiled else 1)

    def reads(self, tile: Tile) -> Regions:
        return {"input": self._group_of(tile), **residual_regions(tile)}

    def run(self, tile: Tile, rows: list[Row], tensors: Tensors) -> None:
        group = self._group_of(tile)
        x = tensors["input"][:, group.start : group.stop]
        y = rms_norm(x, tensors["weight"], self.offset, self.epsilon)
        y = y[:, tile.begin - group.start : tile.end - group.start]
        store_with_residual(tensors, slice(tile.begin, tile.end), y, tensors.get("factor", 1.0))

    def _group_of(self, tile: Tile) -> range:
        first = tile.begin - tile.begin % self.width
        return range(first, first + self.width)


def rms_norm(x: torch.Tensor, weight: torch.Tensor, offset: float, epsilon: float) -> torch.Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * (offset + weight.float())
