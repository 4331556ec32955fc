"""The operator graph of one decode step. Every node makes `width` values for each token."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Weight:
    """Rows [start, start + size) of one of the model's tensors."""

    name: str
    start: int
    size: int

    def rows(self, start: int, size: int) -> "Weight":
        return Weight(self.name, self.start + start, size)


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    width: int

    @property
    def whole(self) -> "Columns":
        return Columns(self, 0, self.width)


@dataclass(frozen=True)
class Columns:
    """Columns [start, start + size) of a node's output."""

    node: Node
    start: int
    size: int

    @property
    def is_whole(self) -> bool:
        return self.size == self.node.width


@dataclass(frozen=True, eq=False, repr=False)
class Embed(Node):
    table: Weight


@dataclass(frozen=True, eq=False, repr=False)
class Project(Node):
    input: Columns
    weight: Weight
    bias: Weight | None

    @property
    def elements(self) -> int:
        return self.width * self.input.size


@dataclass(frozen=True, eq=False, repr=False)
class Normalize(Node):
    """RMS norm of each group of `weight.size` columns."""

    input: Columns
    weight: Weight
    epsilon: float


@dataclass(frozen=True, eq=False, repr=False)
class Add(Node):
    left: Columns
    right: Columns


@dataclass(frozen=True, eq=False, repr=False)
class GatedSilu(Node):
    gate: Columns
    up: Columns


@dataclass(frozen=True, eq=False, repr=False)
class Angles(Node):
    """Cosines, then sines, of the token's position: a table's row, or from frequencies."""

    table: Weight | None
    frequencies: Weight | None
    scale: float


@dataclass(frozen=True, eq=False, repr=False)
class Rotate(Node):
    """RoPE over whole heads of `angles.width`, pairing each head's halves."""

    input: Columns
    angles: Angles


@dataclass(frozen=True, eq=False, repr=False)
class Attend(Node):
    """Causal attention over the layer's KV cache, to which it appends the key and value."""

    query: Columns
    key: Columns
    value: Columns
    layer: str
    head_size: int
    scale: float


@dataclass(frozen=True)
class Graph:
    nodes: list[Node]  # inputs before their users
    hidden: Columns
    logits: Columns
    weights: dict[str, torch.Tensor]  # the model's own storage
    dtype: torch.dtype
    device: torch.device

    @property
    def attentions(self) -> list[Attend]:
        return [node for node in self.nodes if isinstance(node, Attend)]

    @property
    def weight_bytes(self) -> int:
        """That a step streams."""
        projections = [node for node in self.nodes if isinstance(node, Project)]
        return sum(node.elements for node in projections) * self.dtype.itemsize

    @property
    def position_bytes(self) -> int:
        """Of the KV cache, over all layers."""
        return sum(2 * layer.key.size for layer in self.attentions) * self.dtype.itemsize
