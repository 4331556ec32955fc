"""What each of PyTorch's own operators means to the front end."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.frontend import experts, parallel
from vllm_mpk.frontend.builder import Builder, matrix, require_input
from vllm_mpk.frontend.expressions import (
    TOKENS,
    Apply,
    Elements,
    Empty,
    Expression,
    Matrix,
    MeanSquare,
    Routed,
    StepInput,
    concatenate,
    describe,
    locate,
    rearrange,
)
from vllm_mpk.frontend.patterns import recognise
from vllm_mpk.frontend.rope import partial_rope

# Called with the builder and the operator's own arguments, tensors among them made symbolic.
Rule = Callable[..., Any]

HALVES = (torch.bfloat16, torch.float16)


def _shape(value: Any) -> torch.Size:
    match value:
        case Elements(index=index):
            return index.shape
        case Apply(args=args):
            return max(map(_shape, args), key=len)
    return torch.Size()


def _view(function: Callable[..., torch.Tensor]) -> Rule:
    return lambda builder, x, *args: rearrange(x, lambda index: function(index, *args))


def _split(function: Callable[..., Sequence[torch.Tensor]]) -> Rule:
    def rule(builder: Builder, x: Expression, *args: Any) -> list[Expression]:
        def piece(which: int) -> Expression:
            return rearrange(x, lambda index: function(index, *args)[which])

        return [piece(which) for which in range(len(function(torch.empty(_shape(x)), *args)))]

    return rule


def _apply(builder: Builder, function: str, *args: Any) -> Expression:
    shape = torch.broadcast_shapes(*map(_shape, args))
    values = [float(arg) if isinstance(arg, int) else arg for arg in args]
    broadcast = tuple(rearrange(value, lambda index: index.expand(shape)) for value in values)
    return recognise(builder, Apply(function, broadcast))


def _elementwise(function: str) -> Rule:
    return lambda builder, *args: _apply(builder, function, *args)


def _unchanged(builder: Builder, x: Any, **layout: Any) -> Any:
    return x


def _cast(builder: Builder, x: Any, dtype: torch.dtype | None = None, **layout: Any) -> Any:
    """The kernel chooses its own precision, so casts that only round are dropped."""
    is_input = isinstance(x, Elements) and isinstance(x.source, StepInput)
    exact = (torch.int64, torch.int32, torch.float32)
    if dtype is None or dtype in (exact if is_input else (torch.float32, *HALVES)):
        return x
    raise UnsupportedError(f"unknown operator: a cast of {describe(x)} to {dtype}")


def _constant(builder: Builder, x: torch.Tensor) -> float:
    if x.dim():
        raise UnsupportedError("unknown operator: a constant tensor that is no parameter or buffer")
    return float(x)


def _transpose(builder: Builder, x: Any) -> Any:
    return x.flipped() if isinstance(x, Matrix) else rearrange(x, torch.t)


def _negate(builder: Builder, x: Any) -> Expression:
    match x:
        case Elements(source, index, sign):
            return Elements(source, index, -sign)
        case Apply("mul", (first, second)):
            return Apply("mul", (_negate(builder, first), second))
    return Apply("neg", (x,))


def _concatenate(builder: Builder, parts: Sequence[Expression], dim: int = 0) -> Expression:
    """Pieces that were computed apart may spell one operator together."""
    parts = [part for part in parts if 0 not in _shape(part)]
    is_pair = len(parts) == 2 and dim in (-1, len(_shape(parts[0])) - 1)
    if is_pair and (rotated := partial_rope(builder, *parts)):
        return rotated
    whole = concatenate(parts, dim)
    return recognise(builder, whole) if isinstance(whole, Apply) else whole


def _divide(builder: Builder, x: Any, divisor: Any) -> Expression:
    if isinstance(x, Elements) and isinstance(x.source, Routed):
        return experts.renormalize(x, divisor)
    if not isinstance(divisor, int | float):
        raise UnsupportedError(f"unknown operator: a division by {describe(divisor)}")
    return _apply(builder, "mul", x, 1 / divisor)


def _gelu(builder: Builder, x: Any, approximate: str = "none") -> Expression:
    if approximate != "tanh":
        raise UnsupportedError("unknown operator: aten.gelu without the tanh approximation")
    return _apply(builder, "gelu", x)


def _rows_at_positions(builder: Builder, table: Any, dim: int, positions: Any) -> Elements:
    if dim != 0:
        raise UnsupportedError(f"unknown operator: a choice of columns of {describe(table)}")
    rows = matrix(table, transposed=False)
    match positions:
        case Apply("add", (unshifted, float() as shift)) if 0 <= shift < rows.size:
            positions, rows = unshifted, rows.rows(int(shift), rows.size - int(shift))
    require_input(positions, StepInput.POSITIONS)
    angles = builder.angles(rows)
    return Elements.of(angles, (TOKENS, angles.width))


def _outer_product(builder: Builder, left: Any, right: Any) -> Expression:
    if _shape(left)[-1:] != (1,):
        raise UnsupportedError(f"unknown operator: bmm({describe(left)}, {describe(right)})")
    return _apply(builder, "mul", left, right)


def _mean(builder: Builder, x: Any, dims: Sequence[int] = (), keepdim: bool = False) -> Elements:
    match x, list(dims):
        case Apply("pow", (base, 2.0)), [-1] if keepdim and (source := locate(base)):
            if source.has_groups_on_last_axis():
                group = source.index.shape[-1]
                mean = MeanSquare(source.columns, group)
                return Elements.at(mean, source.index[..., :1] // group)
    raise UnsupportedError(f"unknown operator: mean({describe(x)})")


aten = torch.ops.aten

RULES: dict[str, Rule] = {
    **{f"aten.{name}": _unchanged for name in ("alias", "detach", "clone")},
    **{f"aten.{name}": _view(torch.reshape) for name in ("view", "_unsafe_view")},
    **{
        f"aten.{name}": _view(getattr(aten, name))
        for name in ("unsqueeze", "squeeze", "transpose", "permute", "slice", "select", "expand")
    },
    **{f"aten.{name}": _split(getattr(aten, name)) for name in ("split", "split_with_sizes")},
    **{
        f"aten.{name}": _elementwise(name)
        for name in ("add", "mul", "pow", "rsqrt", "silu", "sigmoid", "cos", "sin", "tanh")
    },
    **parallel.RULES,
    "aten.repeat": _view(aten.repeat),
    "aten.lift_fresh_copy": _constant,
    "aten.t": _transpose,
    "aten._to_copy": _cast,
    "aten.neg": _negate,
    "aten.sub": lambda builder, x, y: _apply(builder, "add", x, _negate(builder, y)),
    "aten.div": _divide,
    "aten.gelu": _gelu,
    "aten.full_like": lambda builder, x, value, **layout: float(value),
    "aten.mean": _mean,
    "aten._softmax": experts.softmax,
    "aten.topk": experts.top_k,
    "aten.sum": experts.sum_weights,
    "vllm_mpk.experts": experts.experts,
    "aten.bmm": _outer_product,
    "aten.cat": _concatenate,
    "aten.index_select": _rows_at_positions,
    "aten.empty": lambda builder, shape, **layout: Elements.of(Empty(), shape),
    "aten.embedding": lambda builder, table, ids, padding_row=-1: builder.embed(table, ids),
    "aten.mm": lambda builder, x, weight: builder.project(x, weight),
    "aten.addmm": lambda builder, bias, x, weight: builder.project(x, weight, bias),
}
