"""RoPE, as models spell it: x * cos + rotate_half(x) * sin, on heads or on their first columns."""

from itertools import product

import torch

from vllm_mpk.frontend.builder import Builder
from vllm_mpk.frontend.expressions import (
    Apply,
    Elements,
    Expression,
    StepInput,
    concatenate,
    locate,
    operands,
)
from vllm_mpk.ir import graph
from vllm_mpk.ir.graph import Node, Weight

Rotation = tuple[Elements, graph.Angles]  # what is turned, by its last axis


def whole_rope(builder: Builder, expression: Apply) -> Elements | None:
    rotation = _spelled(builder, expression)
    return _on_heads(builder, *rotation) if rotation else None


def partial_rope(builder: Builder, turned: Expression, rest: Expression) -> Elements | None:
    """If these two, side by side, are heads whose first columns are turned."""
    rotation = _spelled(builder, turned) or _built(turned)
    if rotation and isinstance(rest, Elements) and rest.source == rotation[0].source:
        return _on_heads(builder, concatenate([rotation[0], rest], -1), rotation[1])
    return None


def _on_heads(builder: Builder, x: Expression, angles: graph.Angles) -> Elements | None:
    if (source := locate(x)) and source.has_groups_on_last_axis():
        return builder.rotate(x, angles, source.index.shape[-1])
    return None


def _spelled(builder: Builder, expression: Expression) -> Rotation | None:
    for first, second in operands("add", expression):
        for (x, cos), (turned, sin) in product(operands("mul", first), operands("mul", second)):
            if not (isinstance(x, Elements) and isinstance(x.source, Node)):
                continue
            size = x.index.shape[-1]
            angles = _angles(builder, cos, sin, x.index // x.source.width, size)
            if angles and angles.width == size and _is_half_rotation(turned, x):
                return x, angles
    return None


def _built(value: Expression) -> Rotation | None:
    """The first columns of a lone head look like a whole one, and are a node already."""
    source = locate(value)
    if not (source and source.columns.is_whole and source.has_groups_on_last_axis()):
        return None
    match source.columns.node:
        case graph.Rotate(width, x, angles) if width == angles.width == source.index.shape[-1]:
            index = source.token * x.node.width + x.start + source.column
            return Elements.at(x.node, index), angles
    return None


def _angles(
    builder: Builder, cos: Expression, sin: Expression, token: torch.Tensor, size: int
) -> graph.Angles | None:
    """The node whose cosines and sines these are: computed, or from a table."""
    pair = torch.arange(size).expand_as(token) % max(size // 2, 1)
    if (wave := _wave("cos", cos, token, pair)) and wave == _wave("sin", sin, token, pair):
        return builder.angles(*wave)
    match cos, sin:
        case Elements(graph.Angles(width) as angles) as cosines, Elements() as sines:
            first = token * width + pair
            if cosines.are(angles, first) and sines.are(angles, first + width // 2):
                return angles
    return None


def _wave(
    function: str, expression: Expression, token: torch.Tensor, pair: torch.Tensor
) -> tuple[Weight, float] | None:
    """Frequencies and scale, if this is scale * function(position * frequency)."""
    for wave, scale in [(expression, 1.0), *operands("mul", expression)]:
        if isinstance(wave, Apply) and wave.function == function and isinstance(scale, float):
            for position, frequency in operands("mul", wave.args[0]):
                match position, frequency:
                    case Elements() as at, Elements(Weight() as weight) as rate:
                        if at.are(StepInput.POSITIONS, token) and rate.are(weight, pair):
                            return weight, scale
    return None


def _is_half_rotation(turned: Expression, x: Elements) -> bool:
    """Whether `turned` is cat(-second half, first half) of x."""
    half = x.index.shape[-1] // 2
    sign = torch.where(torch.arange(2 * half) < half, -1, 1)
    partners = x.index.roll(half, -1)
    return isinstance(turned, Elements) and turned.are(x.source, partners, sign * x.sign)
