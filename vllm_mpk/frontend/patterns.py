"""Operators that models spell as elementwise arithmetic."""

import torch

from vllm_mpk.frontend.builder import Builder, gain
from vllm_mpk.frontend.expressions import (
    Apply,
    Elements,
    Expression,
    Located,
    MeanSquare,
    locate,
    operands,
)
from vllm_mpk.frontend.rope import whole_rope
from vllm_mpk.ir import graph
from vllm_mpk.ir.graph import Weight


def recognise(builder: Builder, expression: Apply) -> Expression:
    """The output of the node that the expression spells, or else the expression, still pending."""
    for pattern in (
        _identity,
        _residual,
        _scale,
        _tanh,
        _gated,
        _sigmoid_gate,
        _rms_norm,
        whole_rope,
    ):
        if (result := pattern(builder, expression)) is not None:
            return result
    return expression


def _identity(builder: Builder, expression: Apply) -> Expression | None:
    return next((x for x, factor in operands("mul", expression) if factor == 1.0), None)


def _residual(builder: Builder, expression: Apply) -> Expression | None:
    if expression.function == "add" and all(map(locate, expression.args)):
        return builder.sum(*expression.args)
    return None


def _scale(builder: Builder, expression: Apply) -> Expression | None:
    for x, other in operands("mul", expression):
        factor = other.source if isinstance(other, Elements) and (other.sign > 0).all() else other
        match factor:
            case float() | Weight(size=1) if source := locate(x):
                return builder.scale(source, factor)
    return None


def _tanh(builder: Builder, expression: Apply) -> Expression | None:
    if expression.function == "tanh" and (source := locate(expression.args[0])):
        return builder.add_like(source, graph.Tanh(source.columns.size, source.columns))
    return None


def _gated(builder: Builder, expression: Apply) -> Expression | None:
    for activated, other in operands("mul", expression):
        match activated:
            case Apply("silu" | "gelu" as function, (inner,)):
                gate, up = locate(inner), locate(other)
                if gate and up and torch.equal(gate.index, up.index):
                    size, gelu = gate.columns.size, function == "gelu"
                    return builder.add_like(gate, graph.Gated(size, gate.columns, up.columns, gelu))
    return None


def _sigmoid_gate(builder: Builder, expression: Apply) -> Expression | None:
    """x * sigmoid(one number a token)"""
    for x, share in operands("mul", expression):
        match share, locate(x):
            case Apply(
                "sigmoid", (Elements(graph.Node(width=1) as gate) as inner,)
            ), Located() as source:
                if inner.are(gate, source.token):
                    return builder.add_like(
                        source, graph.SigmoidGate(source.columns.size, source.columns, gate.whole)
                    )
    return None


def _rms_norm(builder: Builder, expression: Apply) -> Expression | None:
    """weight * (x * rsqrt(mean(x ** 2) + epsilon))"""
    for weight, scaled in operands("mul", expression):
        for x, scale in operands("mul", scaled):
            match scale, locate(x):
                case (
                    Apply("rsqrt", (Apply("add", (Elements() as mean, float() as epsilon)),)),
                    Located() as source,
                ):
                    group = gain(weight)[0].size
                    if mean.are(MeanSquare(source.columns, group), source.index // group):
                        return builder.normalize(x, weight, epsilon)
    return None
