"""The operator graph of one decode step. Every node makes `width` values for each token."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple, dataclass_transform

import torch


@dataclass(frozen=True)
class Weight:
    """Rows [start, start + size) of one of the model's tensors."""

    name: str
    start: int
    size: int

    def rows(self, start: int, size: int) -> "Weight":
        return Weight(self.name, self.start + start, size)


class AttentionShape(NamedTuple):
    """What an engine needs to know of a layer that keeps a paged KV cache."""

    layer: str  # The engine binds the cache by this name.
    heads: int
    kv_heads: int
    head_size: int
    window: int  # A token sees this many positions, its own among them. It sees all if this is 0.


class MixtureShape(NamedTuple):
    """The sizes of a mixture of experts."""

    experts: int
    top_k: int
    width: int
    inner: int

    @property
    def elements_each(self) -> int:
        """An expert has this many weight elements, in its gate, up and down projections."""
        return 3 * self.width * self.inner


@dataclass_transform(frozen_default=True, eq_default=False)
class _Record:
    """Makes each subclass a frozen dataclass that is compared by identity.

    A generated `repr` or `==` would walk the whole graph behind a node.
    """

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False, repr=False)(cls)


class Node(_Record):
    """A value of the step. A subclass lists its inputs and settings as a dataclass does."""

    width: int

    is_float32: ClassVar[bool] = False  # Otherwise the value has the model's dtype.

    @property
    def whole(self) -> "Columns":
        return Columns(self, 0, self.width)

    @property
    def dense_elements(self) -> int:
        """Every step streams this many of the node's weight elements, whatever its tokens are."""
        return 0

    @property
    def attention(self) -> AttentionShape | None:
        return None

    @property
    def mixture(self) -> MixtureShape | None:
        return None

    def as_sums(self) -> "list[tuple[Columns, Columns | None]]":
        """Lists the ways to read the node as a value plus a residual, the preferred one first."""
        return [(self.whole, None)]


@dataclass(frozen=True)
class Columns:
    """Columns [start, start + size) of a node's output."""

    node: Node
    start: int
    size: int

    @property
    def is_whole(self) -> bool:
        return self.size == self.node.width


@dataclass(frozen=True)
class Rank:
    """One of the processes that tensor parallelism cuts a model over."""

    index: int = 0
    count: int = 1


@dataclass(frozen=True)
class Graph:
    """A decode step. A result that it lacks has no columns.

    A pipeline stage before the last has no logits, and may send a residual on.
    """

    nodes: list[Node]  # A node comes after its inputs.
    hidden: Columns
    logits: Columns
    residual: Columns
    weights: dict[str, torch.Tensor]  # These are views of the model's own storage.
    dtype: torch.dtype
    device: torch.device
    rank: Rank

    @property
    def results(self) -> tuple[Columns, Columns, Columns]:
        return self.logits, self.hidden, self.residual

    @cached_property
    def attentions(self) -> list[AttentionShape]:
        return [shape for node in self.nodes if (shape := node.attention)]

    @cached_property
    def has_several_windows(self) -> bool:
        return len({layer.window for layer in self.attentions}) > 1

    @cached_property
    def mixtures(self) -> list[MixtureShape]:
        return [shape for node in self.nodes if (shape := node.mixture)]

    @property
    def weight_bytes(self) -> int:
        """One decode step reads this many bytes of weights at batch size 1."""
        return round(self.weight_bytes_with(sum(x.top_k for x in self.mixtures)))

    def weight_bytes_with(self, experts: float) -> float:
        """Returns the bytes of weights in a step that reads this many experts, over all layers."""
        dense = sum(node.dense_elements for node in self.nodes)
        routed = sum(x.elements_each * experts / len(self.mixtures) for x in self.mixtures)
        return (dense + routed) * self.dtype.itemsize

    def kv_bytes(self, context: int) -> int:
        """Returns the bytes of KV that a step reads for a request with this many positions."""
        return self.dtype.itemsize * sum(
            2 * x.kv_heads * x.head_size * min(context, x.window or context)
            for x in self.attentions
        )
