"""RoPE. One `Rotary` task makes the angles for all layers, and attention folds the rotation in.

Models spell it as x * cos + rotate_half(x) * sin, on whole heads or on their first columns. The
NeoX style pairs the two halves of those columns, and the interleaved style pairs neighbours.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from types import MappingProxyType
from typing import Any

import torch

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.builder import Builder
from vllm_mpk.ir.graph import Columns, Node, Weight
from vllm_mpk.ir.values import (
    TOKENS,
    Apply,
    Elements,
    Expression,
    StepInput,
    commuted,
    concatenate,
    describe,
    locate,
    matrix,
    require_input,
    shape_of,
)
from vllm_mpk.ops.body import Body, Operator, Regions, Row, Tensors, Tile
from vllm_mpk.ops.elementwise import computed
from vllm_mpk.ops.registry import Context, lowering, pattern, rule


class Angles(Node):
    """The cosines and then the sines of the token's position, from a table or from frequencies."""

    table: Weight | None
    frequencies: Weight | None
    scale: float

    is_float32 = True


class Rotate(Node):
    """RoPE over the first `angles.width` columns of each head."""

    input: Columns
    angles: Angles
    head_size: int
    is_interleaved: bool


# The elements are rotated along their last axis. The flag says whether the pairs are interleaved.
Rotation = tuple[Elements, Angles, bool]


def position_angles(builder: Builder, weight: Weight, scale: float = 1.0) -> Angles:
    """The weight is a table, or frequencies. A forward pass's layers share its node."""
    tensor = builder.weights[weight.name]
    if tensor.dim() == 2:
        node = Angles(tensor.shape[1], weight, None, scale)
    else:
        node = Angles(2 * weight.size, None, weight, scale)
    return builder.add_once((Angles, weight, scale, builder.forwards), node)


def rotate(
    builder: Builder, x: Any, angles: Angles, head_size: int, is_interleaved: bool = False
) -> Elements:
    source = builder.activation(x)
    node = Rotate(source.columns.size, source.columns, angles, head_size, is_interleaved)
    return builder.add_like(source, node)


@rule("aten.index_select")
def _rows_at_positions(builder: Builder, table: Any, dim: int, positions: Any) -> Elements:
    if dim != 0:
        raise UnsupportedError(f"unknown operator: a choice of columns of {describe(table)}")
    rows = matrix(table, transposed=False)
    match positions:
        case Apply("add", (unshifted, float() as shift)) if 0 <= shift < rows.size:
            positions, rows = unshifted, rows.rows(int(shift), rows.size - int(shift))
    require_input(positions, StepInput.POSITIONS)
    angles = position_angles(builder, rows)
    return Elements.of(angles, (TOKENS, angles.width))


@pattern()
def _whole_rope(builder: Builder, expression: Apply) -> Elements | None:
    rotation = _spelled(builder, expression)
    return _on_heads(builder, *rotation) if rotation else None


@rule("aten.cat")
def _partial_rope(builder: Builder, parts: Sequence[Expression], dim: int = 0) -> Elements:
    """Matches the rotated first columns of heads, joined with the rest of those heads."""
    match [part for part in parts if 0 not in shape_of(part)]:
        case [first, Elements() as rest] if dim in (-1, rest.index.dim() - 1):
            rotation = _spelled(builder, first) or _built(first)
            if rotation and rest.source == rotation[0].source:
                heads = concatenate([rotation[0], rest], -1)
                if rotated := _on_heads(builder, heads, *rotation[1:]):
                    return rotated
    raise UnsupportedError("unknown operator: a cat that is no partial RoPE")


def _on_heads(
    builder: Builder, x: Expression, angles: Angles, is_interleaved: bool
) -> Elements | None:
    if (source := locate(x)) and source.has_groups_on_last_axis():
        return rotate(builder, x, angles, source.index.shape[-1], is_interleaved)
    return None


def _spelled(builder: Builder, expression: Expression) -> Rotation | None:
    for first, second in commuted("add", expression):
        for (x, cos), (rotated, sin) in product(commuted("mul", first), commuted("mul", second)):
            x = computed(builder, x) or x
            if not (isinstance(x, Elements) and isinstance(x.source, Node)):
                continue
            size, token = x.index.shape[-1], x.index // x.source.width
            for is_interleaved in (False, True) if size % 2 == 0 else ():
                pair, partner = _pairing(size, is_interleaved)
                angles = _find_angles(builder, cos, sin, token, pair.expand_as(token))
                if angles and angles.width == size and _is_quarter_turn(rotated, x, partner):
                    return x, angles, is_interleaved
    return None


def _built(value: Expression) -> Rotation | None:
    """The first columns of a lone head look like a whole one, and are a node already."""
    source = locate(value)
    if not (source and source.columns.is_whole and source.has_groups_on_last_axis()):
        return None
    match source.columns.node:
        case Rotate(width, x, angles, _, is_interleaved) if (
            width == angles.width == source.index.shape[-1]
        ):
            index = source.token * x.node.width + x.start + source.column
            return Elements.at(x.node, index), angles, is_interleaved
    return None


def _find_angles(
    builder: Builder, cos: Expression, sin: Expression, token: torch.Tensor, pair: torch.Tensor
) -> Angles | None:
    """Finds the node whose cosines and sines these are, computed or from a table."""
    if (wave := _wave("cos", cos, token, pair)) and wave == _wave("sin", sin, token, pair):
        return position_angles(builder, *wave)
    match cos, sin:
        case Elements(Angles(width) as angles) as cosines, Elements() as sines:
            first = token * width + pair
            if cosines.are(angles, first) and sines.are(angles, first + width // 2):
                return angles
    return None


def _wave(
    function: str, expression: Expression, token: torch.Tensor, pair: torch.Tensor
) -> tuple[Weight, float] | None:
    """Returns the frequencies and the scale, if this is scale * function(position * frequency)."""
    for wave, scale in [(expression, 1.0), *commuted("mul", expression)]:
        if isinstance(wave, Apply) and wave.function == function and isinstance(scale, float):
            for position, frequency in commuted("mul", wave.args[0]):
                match position, frequency:
                    case Elements() as at, Elements(Weight() as weight) as rate:
                        if at.are(StepInput.POSITIONS, token) and rate.are(weight, pair):
                            return weight, scale
    return None


def _pairing(size: int, is_interleaved: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the pair that each rotated column is in, and the other column of that pair."""
    column, half = torch.arange(size), size // 2
    return (column // 2, column ^ 1) if is_interleaved else (column % half, column.roll(half))


def _is_quarter_turn(rotated: Expression, x: Elements, partner: torch.Tensor) -> bool:
    """Tells whether `rotated` has (-second, first) for each pair (first, second) of x."""
    sign = torch.where(torch.arange(len(partner)) < partner, -1, 1) * x.sign[..., partner]
    return isinstance(rotated, Elements) and rotated.are(x.source, x.index[..., partner], sign)


def peel_rope(x: Columns, head_size: int) -> tuple[Columns, Angles | None, bool]:
    """If `x` is RoPE over heads of this size, returns its input, angles and `is_interleaved`."""
    if isinstance(x.node, Rotate) and x.is_whole and x.node.head_size == head_size:
        return x.node.input, x.node.angles, x.node.is_interleaved
    return x, None, False


@lowering(Angles)
def _lower(node: Angles, context: Context) -> Operator:
    return Rotary(node.width, node.scale).on(table=node.table, frequencies=node.frequencies)


@dataclass(frozen=True)
class Rotary(Body):
    """Writes the cosines, then the sines, of each row's position, for all layers to share."""

    width: int
    scale: float

    operands = ("table", "frequencies", "output")
    takes_wide_steps = True
    weight_dtypes = MappingProxyType({"frequencies": torch.float32})

    def tiles(self, sms: int) -> list[Tile]:
        return [Tile(0, self.width)]

    def reads(self, tile: Tile) -> Regions:
        return {}

    def run(self, tile: Tile, rows: list[Row], tensors: Tensors) -> None:
        positions = torch.tensor([row.position for row in rows])
        if "table" in tensors:
            tensors["output"][:] = tensors["table"][positions]
        else:
            angles = positions[:, None].float() * tensors["frequencies"]
            tensors["output"][:] = torch.cat([angles.cos(), angles.sin()], -1) * self.scale
