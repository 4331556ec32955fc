"""Operators that models spell as elementwise arithmetic."""

from collections.abc import Iterator
from itertools import permutations, product

import torch

from vllm_mpk.frontend import graph
from vllm_mpk.frontend.builder import Builder
from vllm_mpk.frontend.expressions import (
    Apply,
    Elements,
    Expression,
    Located,
    MeanSquare,
    StepInput,
    locate,
)
from vllm_mpk.frontend.graph import Weight


def recognise(builder: Builder, expression: Apply) -> Expression:
    """The output of the node that the expression spells, or else the expression, still pending."""
    for pattern in (_identity, _residual, _gated_silu, _rms_norm, _rope):
        if (result := pattern(builder, expression)) is not None:
            return result
    return expression


def _operands(function: str, expression: Expression) -> Iterator[tuple[Expression, ...]]:
    """The arguments of a commutative function, in both orders."""
    if isinstance(expression, Apply) and expression.function == function:
        yield from permutations(expression.args)


def _identity(builder: Builder, expression: Apply) -> Expression | None:
    return next((x for x, factor in _operands("mul", expression) if factor == 1.0), None)


def _residual(builder: Builder, expression: Apply) -> Expression | None:
    if expression.function == "add" and all(map(locate, expression.args)):
        return builder.sum(*expression.args)
    return None


def _gated_silu(builder: Builder, expression: Apply) -> Expression | None:
    for activated, other in _operands("mul", expression):
        match activated:
            case Apply("silu", (inner,)) if (gate := locate(inner)) and (up := locate(other)):
                if torch.equal(gate.index, up.index):
                    node = graph.GatedSilu(gate.columns.size, gate.columns, up.columns)
                    return builder.add_like(gate, node)
    return None


def _rms_norm(builder: Builder, expression: Apply) -> Expression | None:
    """weight * (x * rsqrt(mean(x ** 2) + epsilon))"""
    for weight, scaled in _operands("mul", expression):
        for x, scale in _operands("mul", scaled):
            match weight, scale, locate(x):
                case (
                    Elements(Weight(size=group)),
                    Apply("rsqrt", (Apply("add", (Elements() as mean, float() as epsilon)),)),
                    Located() as source,
                ) if mean.are(MeanSquare(source.columns, group), source.index // group):
                    return builder.normalize(x, weight, epsilon)
    return None


def _wave(function: str, expression: Expression, x: Located) -> tuple[Weight, float] | None:
    """Frequencies and scale, if this is scale * function(position * frequency) for each of x."""
    for wave, scale in [(expression, 1.0), *_operands("mul", expression)]:
        if isinstance(wave, Apply) and wave.function == function and isinstance(scale, float):
            for position, frequency in _operands("mul", wave.args[0]):
                match position, frequency:
                    case Elements() as at, Elements(Weight() as weight) as rate if at.are(
                        StepInput.POSITIONS, x.token
                    ) and rate.are(weight, x.column % weight.size):
                        return weight, scale
    return None


def _angles(builder: Builder, cos: Expression, sin: Expression, x: Located) -> graph.Angles | None:
    """The node whose cosines and sines these are for each of x: computed, or from a table."""
    if (wave := _wave("cos", cos, x)) and wave == _wave("sin", sin, x):
        return builder.angles(*wave)
    match cos, sin:
        case Elements(graph.Angles(width) as angles) as cosines, Elements() as sines:
            first = x.token * width + x.column % (width // 2)
            if cosines.are(angles, first) and sines.are(angles, first + width // 2):
                return angles
    return None


def _is_half_rotation(turned: Expression, x: Elements, column: torch.Tensor, half: int) -> bool:
    """Whether `turned` is cat(-second half, first half) of each of x's heads."""
    direction = torch.where(column % (2 * half) < half, 1, -1)
    partner = x.index + direction * half
    return isinstance(turned, Elements) and turned.are(x.source, partner, -direction)


def _rope(builder: Builder, expression: Apply) -> Expression | None:
    """x * cos + rotate_half(x) * sin"""
    for first, second in _operands("add", expression):
        for (x, cos), (turned, sin) in product(_operands("mul", first), _operands("mul", second)):
            if not (isinstance(x, Elements) and (source := locate(x))):
                continue
            angles = _angles(builder, cos, sin, source)
            if not angles or source.columns.size % angles.width:  # half of a head is no operator
                continue
            if _is_half_rotation(turned, x, source.column, angles.width // 2):
                return builder.rotate(x, angles)
    return None
