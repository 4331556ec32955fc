"""Elementwise arithmetic. Its neighbours fold most of it in, and the rest runs as `Elementwise`.

The forms that other operators look for become nodes of their own at once. Any other expression
stays pending, since it may be the start of a norm or of RoPE. It becomes a `Compute` node when an
operator needs it as an input.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.builder import Builder
from vllm_mpk.ir.graph import Columns, Node, Weight
from vllm_mpk.ir.values import Apply, Elements, Expression, Located, commuted, describe, locate
from vllm_mpk.ops.body import Body, Operator, Regions, Row, Tensors, Tile, cut
from vllm_mpk.ops.registry import Context, Stage, lowering, pattern

# Each has a twin of the same name in csrc/ops/elementwise.cuh.
FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    "add": torch.add,
    "mul": torch.mul,
    "div": torch.div,
    "neg": torch.neg,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}
MAX_INPUTS = 15  # An SM's queue holds each task's operands, in shared memory.


@dataclass(frozen=True)
class Input:
    """A body's operand in a formula. Column c of the output takes its column c % `period`."""

    name: str
    period: int
    is_weight: bool
    is_float32: bool


@dataclass(frozen=True)
class Call:
    function: str
    args: tuple["Formula", ...]


# A node's formula has columns and weights as its leaves, and a body's has inputs. A leaf that is
# narrower than the output repeats along it, as a scalar or a weight for each head's columns does.
Formula = Call | Columns | Weight | Input | float


def _call(function: str, *args: Formula) -> Call:
    return Call(function, args)


class Pointwise(Node):
    """A node that `Elementwise` can compute."""

    def as_formula(self) -> Formula:
        raise NotImplementedError


class Add(Pointwise):
    left: Columns
    right: Columns

    def as_formula(self) -> Formula:
        return _call("add", self.left, self.right)

    def as_sums(self) -> list[tuple[Columns, Columns | None]]:
        return [(self.right, self.left), (self.left, self.right)]


class Scale(Pointwise):
    input: Columns
    factor: float | Weight  # A weight has one element.

    def as_formula(self) -> Formula:
        return _call("mul", self.input, self.factor)


class Tanh(Pointwise):
    input: Columns

    def as_formula(self) -> Formula:
        return _call("tanh", self.input)


class Gated(Pointwise):
    """`up` times the SiLU of `gate` (SwiGLU), or times its GELU in the tanh approximation."""

    gate: Columns
    up: Columns
    gelu: bool

    def as_formula(self) -> Formula:
        return _call("mul", _call("gelu_tanh" if self.gelu else "silu", self.gate), self.up)


class SigmoidGate(Pointwise):
    """`input` times the sigmoid of `gate`, which has one column."""

    input: Columns
    gate: Columns

    def as_formula(self) -> Formula:
        return _call("mul", self.input, _call("sigmoid", self.gate))


class Compute(Pointwise):
    """Any other arithmetic on activations, weight vectors and constants."""

    formula: Formula

    def as_formula(self) -> Formula:
        return self.formula


def add(builder: Builder, left: Any, right: Any) -> Elements:
    """Equal sums share a node. A second one would repeat the projection that it is folded into."""
    a, b = builder.activation(left), builder.activation(right)
    if not torch.equal(a.index, b.index):
        raise UnsupportedError(f"unknown operator: a permuted add to {describe(left)}")
    key = Add, frozenset((a.columns, b.columns))
    return Elements.at(builder.add_once(key, Add(a.columns.size, a.columns, b.columns)), a.index)


@pattern(fallback=True)
def _add(builder: Builder, expression: Apply) -> Elements | None:
    """A side that was pending may have been computed since, as the residual is for each norm."""
    if expression.function != "add":
        return None
    sides = [computed(builder, arg) or arg for arg in expression.args]
    return add(builder, *sides) if all(map(locate, sides)) else None


def as_scaled(expression: Apply) -> tuple[Located, float | Weight] | None:
    """Matches an activation times a constant, or times a weight of one element."""
    for x, other in commuted("mul", expression):
        factor = other.source if isinstance(other, Elements) and (other.sign > 0).all() else other
        match factor:
            case float() | Weight(size=1) if source := locate(x):
                return source, factor
    return None


@pattern(fallback=True)
def _scale(builder: Builder, expression: Apply) -> Elements | None:
    if not (scaled := as_scaled(expression)):
        return None
    x, factor = scaled
    return builder.add_like(x, Scale(x.columns.size, x.columns, factor))


@pattern(fallback=True)
def _tanh(builder: Builder, expression: Apply) -> Elements | None:
    if expression.function == "tanh" and (x := locate(expression.args[0])):
        return builder.add_like(x, Tanh(x.columns.size, x.columns))
    return None


@pattern(fallback=True)
def _gated(builder: Builder, expression: Apply) -> Elements | None:
    for activated, other in commuted("mul", expression):
        match activated:
            case Apply("silu" | "gelu_tanh" as function, (inner,)):
                gate, up = locate(inner), locate(other)
                if gate and up and torch.equal(gate.index, up.index):
                    node = Gated(gate.columns.size, gate.columns, up.columns, function != "silu")
                    return builder.add_like(gate, node)
    return None


@pattern(fallback=True)
def _sigmoid_gate(builder: Builder, expression: Apply) -> Elements | None:
    for other, share in commuted("mul", expression):
        match share:
            case Apply("sigmoid", (Elements(Node(width=1) as gate) as inner,)):
                if (x := locate(other)) and inner.are(gate, x.token):
                    return builder.add_like(x, SigmoidGate(x.columns.size, x.columns, gate.whole))
    return None


def materialize(builder: Builder, value: Any) -> Elements | None:
    """Makes a node of a pending expression, if `Elementwise` can compute it."""
    if not (parsed := _parse(value)):
        return None
    layout, formula = parsed
    node = builder.add_once(formula, Compute(layout.columns.size, formula))
    return Elements.at(node, layout.index)


def computed(builder: Builder, value: Expression) -> Elements | None:
    """Finds the node that `materialize` has already made of the value, if there is one."""
    if isinstance(value, Apply) and (parsed := _parse(value)):
        layout, formula = parsed
        if node := builder.shared.get(formula):
            return Elements.at(node, layout.index)
    return None


def _parse(value: Any) -> tuple[Located, Formula] | None:
    """Returns the value as a formula, with the layout of its first full activation."""
    leaves = [leaf for leaf in _leaves(value) if not isinstance(leaf, float)]
    if not all(map(_is_readable, leaves)):
        return None
    unsigned = (Elements.at(leaf.source, leaf.index) for leaf in leaves)
    layout = next(filter(None, map(locate, unsigned)), None)
    if layout is None or (formula := _formula(value, layout)) is None:
        return None
    return layout, formula


def _is_readable(leaf: Any) -> bool:
    if not isinstance(leaf, Elements):
        return False
    return not leaf.node.is_float32 if leaf.node else isinstance(leaf.source, Weight)


def _leaves(value: Any) -> Iterator[Any]:
    """Yields the leaves of an expression. An unknown function counts as one."""
    if isinstance(value, Apply) and value.function in FUNCTIONS:
        for arg in value.args:
            yield from _leaves(arg)
    else:
        yield value


def _formula(value: Expression, layout: Located) -> Formula | None:
    if isinstance(value, float):
        return value
    if isinstance(value, Apply):
        args = [x for arg in value.args if (x := _formula(arg, layout)) is not None]
        return _call(value.function, *args) if len(args) == len(value.args) else None
    if not (leaf := _leaf(value, layout)):
        return None
    if (value.sign > 0).all():
        return leaf
    return _call("neg", leaf) if (value.sign < 0).all() else None


def _leaf(value: Elements, layout: Located) -> Columns | Weight | None:
    """Takes a weight's run that repeats along a row, or a token's own row or single column."""
    column = value.index - layout.token * (value.node.width if value.node else 0)
    start = int(column.min())
    period = int(column.max()) + 1 - start
    if layout.columns.size % period or not torch.equal(column - start, layout.column % period):
        return None
    if isinstance(value.source, Weight):
        return value.source.rows(start, period)
    assert value.node
    is_own_token = start >= 0 and start + period <= value.node.width
    fits = period in (1, layout.columns.size)
    return Columns(value.node, start, period) if is_own_token and fits else None


def peel_scale(x: Columns) -> tuple[Columns, float, float]:
    """Reads `x` as scale * y, or as cap * tanh(scale * y). Returns y, the scale, and cap or 0."""
    scale = 1.0
    while x.is_whole and isinstance(node := x.node, Scale) and isinstance(node.factor, float):
        x, scale = node.input, scale * node.factor
    if x.is_whole and isinstance(x.node, Tanh) and scale:
        y, inner_scale, inner_cap = peel_scale(x.node.input)
        if not inner_cap:
            return y, inner_scale, scale
    return x, scale, 0.0


def scale_and_cap(x: torch.Tensor, scale: float, soft_cap: float) -> torch.Tensor:
    """This is the reference of an epilogue that folds in what `peel_scale` found."""
    return soft_cap * (x * scale).tanh() if soft_cap else x * scale


@lowering(Pointwise, Stage.ELEMENTWISE)
def _lower(node: Pointwise, context: Context) -> Operator:
    inputs: dict[Columns | Weight, Input] = {}

    def with_inputs(formula: Formula) -> Formula:
        match formula:
            case Call(function, args):
                return _call(function, *map(with_inputs, args))
            case Weight(name, _, size):
                is_float32 = context.graph.weights[name].dtype == torch.float32
                new = Input(f"input{len(inputs)}", size, is_weight=True, is_float32=is_float32)
            case Columns(source, _, size):
                if source.is_float32:
                    raise UnsupportedError(
                        f"unknown operator: arithmetic on {type(source).__name__}"
                    )
                new = Input(f"input{len(inputs)}", size, is_weight=False, is_float32=False)
            case _:
                return formula
        return inputs.setdefault(formula, new)

    body = Elementwise(node.width, with_inputs(node.as_formula()), tuple(inputs.values()))
    return body.on(**{x.name: operand for operand, x in inputs.items()})


@dataclass(frozen=True)
class Elementwise(Body):
    """Evaluates a formula in float32, for each element of its output."""

    width: int
    formula: Formula
    inputs: tuple[Input, ...]

    polls = can_push = takes_wide_steps = deals_rows = has_parts = True

    def __post_init__(self) -> None:
        if len(self.inputs) > MAX_INPUTS:
            raise UnsupportedError(
                f"an elementwise expression has {len(self.inputs)} tensors, "
                f"and the limit is {MAX_INPUTS}"
            )

    @property
    def operands(self) -> tuple[str, ...]:
        return *(x.name for x in self.inputs), "output"

    @property
    def weight_dtypes(self) -> dict[str, torch.dtype]:
        return {x.name: torch.float32 for x in self.inputs if x.is_float32}

    def constants(self) -> dict[str, float]:
        return {"pushes": self.pushes}

    def generated_code(self) -> list[str]:
        return [
            "template <class Element>",
            f"static float evaluate(Element& element) {{ return {_as_cuda(self.formula)}; }}",
        ]

    def tiles(self, sms: int) -> list[Tile]:
        return cut(self.width, 64, sms)

    def reads(self, tile: Tile) -> Regions:
        own = range(tile.begin, tile.end)
        activations = [x for x in self.inputs if not x.is_weight]
        return {x.name: own if x.period == self.width else range(x.period) for x in activations}

    def run(self, tile: Tile, rows: list[Row], tensors: Tensors) -> None:
        columns = torch.arange(tile.begin, tile.end)

        def evaluate(formula: Formula) -> torch.Tensor:
            match formula:
                case Call(function, args):
                    return FUNCTIONS[function](*map(evaluate, args))
                case Input(name, period):
                    return tensors[name][..., columns % period].float()
            return torch.tensor(formula, dtype=torch.float32)

        tensors["output"][:, tile.begin : tile.end] = evaluate(self.formula)


def _as_cuda(formula: Formula) -> str:
    match formula:
        case Call(function, args):
            return f"mpk::elementwise::{function}({', '.join(map(_as_cuda, args))})"
        case Input(name, period, is_weight, is_float32):
            kind = "float32_weight" if is_float32 else "weight" if is_weight else "activation"
            return f"element.{kind}({name}, {period})"
    # A constant goes by its bits, since C++ has no literal for an infinity.
    bits = torch.tensor(formula, dtype=torch.float32).view(torch.uint32).item()
    return f"__uint_as_float({bits:#x}u)"
