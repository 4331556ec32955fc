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
from vllm_mpk.ir.graph import Columns, Node, Router, Weight

TOKENS = 3  # traced at once: more than one, so that the token axis can be told from the others


class StepInput(Enum):
    TOKEN_IDS = "token ids"
    POSITIONS = "positions"


@dataclass(frozen=True)
class MeanSquare:
    """For each element of `columns`, the mean square of its group."""

    columns: Columns
    group: int


@dataclass(frozen=True)
class Routed:
    """A router's "scores", its best ones as "weights", their "sum", or its "choices"."""

    logits: Columns
    router: Router
    part: str


@dataclass(eq=False)
class Empty:
    """Storage that an operator will write its result into."""

    content: Node | None = None


Source = Node | Weight | StepInput | MeanSquare | Routed | Empty


@dataclass(frozen=True, eq=False)
class Elements:
    """`sign * source.flatten()[index]`, where a node's output is [TOKENS, width]."""

    source: Source
    index: torch.Tensor
    sign: torch.Tensor

    @staticmethod
    def at(source: Source, index: torch.Tensor) -> "Elements":
        return Elements(source, index, torch.ones_like(index))

    @staticmethod
    def of(source: Source, shape: Sequence[int]) -> "Elements":
        return Elements.at(source, torch.arange(torch.Size(shape).numel()).view(*shape))

    def are(self, source: Source, index: torch.Tensor, sign: torch.Tensor | int = 1) -> bool:
        same = self.source == source and self.index.shape == index.shape
        return same and bool(((self.index == index) & (self.sign == sign)).all())


@dataclass(frozen=True)
class Apply:
    """An elementwise function that no rule has turned into a node yet. Its leaves share a shape."""

    function: str
    args: tuple["Expression", ...]


@dataclass(frozen=True)
class Matrix:
    """A weight too large to index by element."""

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
    column: torch.Tensor  # counted from columns.start

    @property
    def index(self) -> torch.Tensor:
        return self.token * self.columns.size + self.column

    @property
    def is_token_major(self) -> bool:
        return torch.equal(self.index.flatten(), torch.arange(self.index.numel()))

    def has_groups_on_last_axis(self) -> bool:
        index, size = self.index, self.index.shape[-1]
        runs = index[..., :1] // size * size + torch.arange(size)
        return self.columns.size % size == 0 and torch.equal(index, runs)


def locate(value: Any) -> Located | None:
    if not isinstance(value, Elements) or (value.sign < 0).any():
        return None
    node = value.source.content if isinstance(value.source, Empty) else value.source
    if not isinstance(node, Node):
        return None
    token, column = value.index // node.width, value.index % node.width
    start, stop = int(column.min()), int(column.max()) + 1
    located = Located(Columns(node, start, stop - start), token, column - start)
    uses = located.index.flatten().bincount(minlength=TOKENS * (stop - start))
    return located if (uses == 1).all() else None


def operands(function: str, expression: Expression) -> Iterator[tuple[Expression, ...]]:
    """The arguments of a commutative function, in both orders."""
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


def describe(value: Any) -> str:
    match value:
        case Apply(function, args):
            return f"{function}({', '.join(map(describe, args))})"
        case Elements(Weight() as weight) | Matrix(weight):
            return weight.name
        case Elements(StepInput() as source):
            return source.value
        case Elements(Routed(part=part)):
            return f"a router's {part}"
        case Elements(source):
            return type(source).__name__
    return str(value)
