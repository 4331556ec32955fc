"""Symbolic values of a traced forward pass.

A tensor is described by where each of its elements comes from. Views are applied to those
indices, so rules check what a model computes and never how it spells its reshapes.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import permutations
from typing import Any

import torch

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.graph import Columns, Node, Weight

TOKENS = 3  # A trace has several tokens, so that their axis can be told from the others.


class StepInput(Enum):
    TOKEN_IDS = "token ids"
    POSITIONS = "positions"


class Intermediate:
    """A value that is only a step towards a node, such as a norm's mean square.

    The operator that needs one subclasses this. A refusal describes it by `str`.
    """

    def __str__(self) -> str:
        return type(self).__name__


@dataclass(eq=False)
class Empty:
    """Storage that an operator will write its result into."""

    content: Node | None = None


Source = Node | Weight | StepInput | Intermediate | Empty


@dataclass(frozen=True, eq=False)
class Elements:
    """The tensor `sign * source.flatten()[index]`, where a node's output is [TOKENS, width]."""

    source: Source
    index: torch.Tensor
    sign: torch.Tensor

    @staticmethod
    def at(source: Source, index: torch.Tensor) -> "Elements":
        return Elements(source, index, torch.ones_like(index))

    @staticmethod
    def of(source: Source, shape: Sequence[int]) -> "Elements":
        return Elements.at(source, torch.arange(torch.Size(shape).numel()).view(*shape))

    @property
    def node(self) -> Node | None:
        """The node whose output these are, if there is one."""
        source = self.source.content if isinstance(self.source, Empty) else self.source
        return source if isinstance(source, Node) else None

    def are(self, source: Source, index: torch.Tensor, sign: torch.Tensor | int = 1) -> bool:
        same = self.source == source and self.index.shape == index.shape
        return same and bool(((self.index == index) & (self.sign == sign)).all())


@dataclass(frozen=True)
class Apply:
    """An elementwise function that is pending: it is no node yet. Its leaves share a shape."""

    function: str
    args: tuple["Expression", ...]


@dataclass(frozen=True)
class Matrix:
    """A weight of several axes, which is too large to index by element."""

    weight: Weight
    transposed: bool = False

    def flipped(self) -> "Matrix":
        return Matrix(self.weight, not self.transposed)


Expression = Elements | Apply | float


@dataclass(frozen=True)
class Located:
    """Elements that cover `columns` once for every token, in some layout."""

    columns: Columns
    token: torch.Tensor
    column: torch.Tensor  # It counts from columns.start.

    @property
    def index(self) -> torch.Tensor:
        return self.token * self.columns.size + self.column

    @property
    def shape(self) -> torch.Size:
        return self.token.shape

    @property
    def is_token_major(self) -> bool:
        return torch.equal(self.index.flatten(), torch.arange(self.index.numel()))

    def has_groups_on_last_axis(self) -> bool:
        index, size = self.index, self.index.shape[-1]
        runs = index[..., :1] // size * size + torch.arange(size)
        return self.columns.size % size == 0 and torch.equal(index, runs)


def locate(value: Any) -> Located | None:
    """Finds the columns that the value is an arrangement of. It never adds a node."""
    if not (isinstance(value, Elements) and (node := value.node)) or (value.sign < 0).any():
        return None
    token, column = value.index // node.width, value.index % node.width
    start, stop = int(column.min()), int(column.max()) + 1
    located = Located(Columns(node, start, stop - start), token, column - start)
    uses = located.index.flatten().bincount(minlength=TOKENS * (stop - start))
    return located if (uses == 1).all() else None


@dataclass(frozen=True)
class Runs:
    """Evenly spaced runs of a node's columns, such as heads that are interleaved with others."""

    columns: Columns  # They reach from the first run's start to the last one's end.
    count: int
    size: int
    pitch: int  # Each run starts this many columns after the previous one.


def locate_runs(value: Any, count: int) -> Runs | None:
    """Finds the value, in its own order, as so many runs for each token. It never adds a node."""
    if not (isinstance(value, Elements) and (node := value.node)) or (value.sign < 0).any():
        return None
    if node.is_float32 or not count or value.index.numel() % (TOKENS * count):
        return None
    columns = value.index.reshape(TOKENS, count, -1) - node.width * torch.arange(TOKENS).view(
        -1, 1, 1
    )
    start, size = int(columns[0, 0, 0]), columns.shape[-1]
    pitch = int(columns[0, 1, 0]) - start if count > 1 else size
    expected = start + pitch * torch.arange(count)[:, None] + torch.arange(size)
    span = (count - 1) * pitch + size
    if pitch < size or start + span > node.width or (columns != expected).any():
        return None
    return Runs(Columns(node, start, span), count, size, pitch)


def shape_of(value: Any) -> torch.Size:
    match value:
        case Elements(index=index):
            return index.shape
        case Apply(args=args):
            return max(map(shape_of, args), key=len)
    return torch.Size()


def commuted(function: str, expression: Expression) -> Iterator[tuple[Expression, ...]]:
    """Yields the arguments in both orders, if the expression applies this function."""
    if isinstance(expression, Apply) and expression.function == function:
        yield from permutations(expression.args)


def rearrange(value: Expression, view: Callable[[torch.Tensor], torch.Tensor]) -> Expression:
    match value:
        case Elements(source, index, sign):
            return Elements(source, view(index), view(sign))
        case Apply(function, args):
            return Apply(function, tuple(rearrange(arg, view) for arg in args))
        case Matrix(weight):
            raise UnsupportedError(f"the model reshapes or computes on its weight {weight.name}")
    return value


def concatenate(parts: Sequence[Expression], dim: int) -> Expression:
    leaves = [part for part in parts if isinstance(part, Elements)]
    calls = [part for part in parts if isinstance(part, Apply)]
    if len(leaves) == len(parts) and len({leaf.source for leaf in leaves}) == 1:
        index = torch.cat([leaf.index for leaf in leaves], dim)
        return Elements(leaves[0].source, index, torch.cat([leaf.sign for leaf in leaves], dim))
    if len(calls) == len(parts) and len({call.function for call in calls}) == 1:
        args = zip(*(call.args for call in calls), strict=True)
        return Apply(calls[0].function, tuple(concatenate(arg, dim) for arg in args))
    if all(isinstance(part, float) and part == parts[0] for part in parts):
        return parts[0]
    raise UnsupportedError("unknown operator: cat of different tensors")


def vector(value: Any) -> Weight:
    """Requires a one-dimensional weight, broadcast along the value's last axis."""
    match value:
        case Elements(Weight() as weight, index) if index.shape[-1:] == (weight.size,):
            if value.are(weight, torch.arange(weight.size).expand_as(index)):
                return weight
    raise UnsupportedError(f"unknown operator: {describe(value)} in place of a weight")


def matrix(value: Any, transposed: bool) -> Weight:
    if isinstance(value, Matrix) and value.transposed == transposed:
        return value.weight
    raise UnsupportedError(f"unknown operator: {describe(value)} in place of a row-major weight")


def require_input(value: Any, source: StepInput) -> None:
    """Requires the step's own token ids or positions, in their order."""
    expected = torch.arange(TOKENS)
    if not (
        isinstance(value, Elements)
        and value.index.numel() == TOKENS
        and value.are(source, expected.view_as(value.index))
    ):
        raise UnsupportedError(f"unknown operator: a look-up by {describe(value)}")


def describe(value: Any) -> str:
    """Names the value for a refusal."""
    match value:
        case Apply(function, args):
            return f"{function}({', '.join(map(describe, args))})"
        case Elements(Weight() as weight) | Matrix(weight):
            return weight.name
        case Elements(StepInput() as source):
            return source.value
        case Elements(Intermediate() as intermediate):
            return str(intermediate)
        case Elements(source):
            return type(source).__name__
    return str(value)
