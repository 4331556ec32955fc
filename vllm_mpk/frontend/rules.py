"""The rules for traced operators that make no node: views, casts and pending arithmetic.

A rule that makes a node is in that operator's file, in `ops`.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.builder import Builder
from vllm_mpk.ir.graph import Weight
from vllm_mpk.ir.values import (
    Apply,
    Elements,
    Empty,
    Expression,
    Matrix,
    StepInput,
    commuted,
    concatenate,
    describe,
    rearrange,
    shape_of,
)
from vllm_mpk.ops.concat import join
from vllm_mpk.ops.elementwise import materialize
from vllm_mpk.ops.registry import Rule, recognize, rules_for

aten = torch.ops.aten


def apply_rules(
    builder: Builder, target: Any, args: Any, kwargs: Any, engine_rules: Mapping[str, Rule]
) -> Any:
    """Returns the symbolic result of a traced call, by the first rule that takes it.

    The engine's rule goes first, then the operators' rules, and then this file's. An in-place
    operator is read as its copying form.
    """
    traced_name = str(getattr(target, "overloadpacket", target))
    name = traced_name.removesuffix("_")
    refusal = UnsupportedError(f"unknown operator: {traced_name}")
    for rule in filter(None, [engine_rules.get(name), *rules_for(name), _RULES.get(name)]):
        try:
            # An argument that the rule does not name could change what the operator computes.
            inspect.signature(rule).bind(builder, *args, **kwargs)
        except TypeError as error:
            refusal = UnsupportedError(f"unknown operator: this form of {target} ({error})")
            continue
        try:
            return rule(builder, *args, **kwargs)
        except UnsupportedError as error:
            refusal = error
    raise refusal


def _view(function: Callable[..., torch.Tensor]) -> Rule:
    return lambda builder, x, *args: rearrange(x, lambda index: function(index, *args))


def _slice(builder: Builder, x: Any, *args: Any) -> Expression:
    """Pending arithmetic is computed before it is cut, so that RoPE can join its pieces."""
    if isinstance(x, Apply) and aten.slice(torch.empty(shape_of(x)), *args).shape != shape_of(x):
        x = materialize(builder, x) or x
    return _view(aten.slice)(builder, x, *args)


def _split(function: Callable[..., Sequence[torch.Tensor]]) -> Rule:
    def rule(builder: Builder, x: Any, *args: Any) -> list[Expression]:
        if isinstance(x, Apply):
            x = materialize(builder, x) or x

        def piece(which: int) -> Expression:
            return rearrange(x, lambda index: function(index, *args)[which])

        return [piece(which) for which in range(len(function(torch.empty(shape_of(x)), *args)))]

    return rule


def _transpose(builder: Builder, x: Any) -> Any:
    return x.flipped() if isinstance(x, Matrix) else rearrange(x, torch.t)


def _concatenate(builder: Builder, parts: Sequence[Expression], dim: int = 0) -> Expression:
    """Pieces that were computed apart may spell one operator together."""
    parts = [part for part in parts if 0 not in shape_of(part)]
    try:
        whole = concatenate(parts, dim)
    except UnsupportedError:  # They are not pieces of one tensor, so they must be copied.
        return join(builder, parts, dim)
    return recognize(builder, whole) if isinstance(whole, Apply) else whole


def _stack(builder: Builder, parts: Sequence[Expression], dim: int = 0) -> Expression:
    return _concatenate(builder, [_view(aten.unsqueeze)(builder, x, dim) for x in parts], dim)


def _unchanged(builder: Builder, x: Any, **layout: Any) -> Any:
    return x


def _cast(builder: Builder, x: Any, dtype: torch.dtype | None = None, **layout: Any) -> Any:
    """The kernel chooses its own precision, so casts that only round are dropped."""
    is_input = isinstance(x, Elements) and isinstance(x.source, StepInput)
    exact = (torch.int64, torch.int32) if is_input else (torch.bfloat16, torch.float16)
    if dtype in (None, torch.float32, *exact):
        return x
    raise UnsupportedError(f"unknown operator: a cast of {describe(x)} to {dtype}")


def _literal(builder: Builder, x: torch.Tensor) -> float:
    if x.dim():
        raise UnsupportedError("unknown operator: a tensor that the forward pass makes from a list")
    return float(x)


def _argument(builder: Builder, value: Any) -> Any:
    """A number becomes a float, and a weight of shape [1, ..., 1, n] becomes a vector."""
    if isinstance(value, int):
        return float(value)
    if isinstance(value, Matrix) and not value.transposed:
        tensor, name = builder.weights[value.weight.name], f"{value.weight.name}:vector"
        if tensor.numel() == tensor.shape[-1]:
            builder.weights[name] = tensor.flatten()
            return Elements.of(Weight(name, 0, tensor.numel()), tensor.shape)
    return value


def _apply(builder: Builder, function: str, *args: Any) -> Expression:
    values = [_argument(builder, arg) for arg in args]
    shape = torch.broadcast_shapes(*map(shape_of, values))
    broadcast = tuple(rearrange(value, lambda index: index.expand(shape)) for value in values)
    expression = Apply(function, broadcast)
    for x, factor in commuted("mul", expression):
        if factor == 1.0:
            return x
    return recognize(builder, expression)


def _elementwise(function: str) -> Rule:
    return lambda builder, *args: _apply(builder, function, *args)


def _negate(builder: Builder, x: Any) -> Expression:
    match x := _argument(builder, x):
        case float():
            return -x
        case Elements(source, index, sign):
            return Elements(source, index, -sign)
        case Apply("mul", (first, second)):
            return Apply("mul", (_negate(builder, first), second))
    return Apply("neg", (x,))


def _subtract(builder: Builder, x: Any, y: Any) -> Expression:
    return _apply(builder, "add", x, _negate(builder, y))


def _divide(builder: Builder, x: Any, divisor: Any) -> Expression:
    if isinstance(divisor, int | float) and divisor:
        return _apply(builder, "mul", x, 1 / divisor)
    return _apply(builder, "div", x, divisor)


def _gelu(builder: Builder, x: Any, approximate: str = "none") -> Expression:
    return _apply(builder, "gelu_tanh" if approximate == "tanh" else "gelu", x)


def _outer_product(builder: Builder, left: Any, right: Any) -> Expression:
    if shape_of(left)[-1:] != (1,):
        raise UnsupportedError(f"unknown operator: bmm({describe(left)}, {describe(right)})")
    return _apply(builder, "mul", left, right)


_RULES: dict[str, Rule] = {
    **{f"aten.{name}": _unchanged for name in ("alias", "detach", "clone")},
    **{f"aten.{name}": _view(torch.reshape) for name in ("view", "_unsafe_view")},
    **{
        f"aten.{name}": _view(getattr(aten, name))
        for name in ("unsqueeze", "squeeze", "transpose", "permute", "select", "expand", "repeat")
    },
    **{f"aten.{name}": _split(getattr(aten, name)) for name in ("split", "split_with_sizes")},
    "aten.slice": _slice,
    "aten.t": _transpose,
    "aten.cat": _concatenate,
    "aten.stack": _stack,
    "aten._to_copy": _cast,
    "aten.lift_fresh_copy": _literal,
    "aten.full_like": lambda builder, x, value, **layout: float(value),
    "aten.empty": lambda builder, shape, **layout: Elements.of(Empty(), shape),
    **{
        f"aten.{name}": _elementwise(name)
        for name in ("add", "mul", "pow", "rsqrt", "silu", "sigmoid", "cos", "sin", "tanh")
    },
    **{f"aten.{name}": _elementwise(name) for name in ("floor", "log")},
    "aten.neg": _negate,
    "aten.sub": _subtract,
    "aten.rsub": lambda builder, x, y: _subtract(builder, y, x),
    "aten.div": _divide,
    "aten.gelu": _gelu,
    "aten.bmm": _outer_product,
}
