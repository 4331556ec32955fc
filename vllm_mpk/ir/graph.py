"""The operator graph of one decode step. Every node makes `width` values for each token."""

import math
from dataclasses import dataclass
from functools import cached_property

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
    first: int | None = None  # the first token of a rank's shard; other shards' tokens give zeros


@dataclass(frozen=True, eq=False, repr=False)
class Received(Node):
    """A tensor that the previous pipeline stage sent."""

    name: str


@dataclass(frozen=True, eq=False, repr=False)
class Gather(Node):
    """Every rank's `input`, side by side in rank order."""

    input: Columns


@dataclass(frozen=True, eq=False, repr=False)
class Collective(Node):
    """The sum of a gather's pieces of this width: an all-reduce, or with one an all-gather."""

    gather: Gather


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
    """RMS norm of each group of `weight.size` columns, times `offset + weight`."""

    input: Columns
    weight: Weight
    offset: float
    epsilon: float


@dataclass(frozen=True, eq=False, repr=False)
class Add(Node):
    left: Columns
    right: Columns


@dataclass(frozen=True, eq=False, repr=False)
class Scale(Node):
    input: Columns
    factor: float | Weight  # of one element


@dataclass(frozen=True, eq=False, repr=False)
class Tanh(Node):
    input: Columns


@dataclass(frozen=True, eq=False, repr=False)
class Gated(Node):
    """`up` times the SiLU of `gate`, or its GELU in the tanh approximation."""

    gate: Columns
    up: Columns
    gelu: bool


@dataclass(frozen=True, eq=False, repr=False)
class SigmoidGate(Node):
    """`input` times the sigmoid of `gate`, which has one column."""

    input: Columns
    gate: Columns


@dataclass(frozen=True)
class Router:
    """A token takes the `top_k` experts with the best scores, and weighs them by those."""

    experts: int
    top_k: int
    sigmoid: bool  # otherwise the scores are a softmax
    renormalized: bool  # so that a token's weights sum to 1


def run_length(rows: int) -> int:
    """Experts' weights are viewed as [experts, runs, rows in a run, columns].

    That makes the order of an engine's gates and ups a matter of strides, which are bound late.
    """
    return math.gcd(rows, 32)


@dataclass(frozen=True, eq=False, repr=False)
class GatedExperts(Node):
    """Each chosen expert's gated projection of the input, best expert first."""

    input: Columns
    logits: Columns
    router: Router
    gate: Weight
    up: Weight

    @property
    def inner(self) -> int:
        return self.width // self.router.top_k


@dataclass(frozen=True, eq=False, repr=False)
class Mixture(Node):
    """The weighted sum of the chosen experts' last projections."""

    gated: GatedExperts
    weight: Weight

    @property
    def elements_each(self) -> int:
        return 3 * self.width * self.gated.inner


@dataclass(frozen=True, eq=False, repr=False)
class Angles(Node):
    """Cosines, then sines, of the token's position: a table's row, or from frequencies."""

    table: Weight | None
    frequencies: Weight | None
    scale: float


@dataclass(frozen=True, eq=False, repr=False)
class Rotate(Node):
    """RoPE over the first `angles.width` columns of each head, pairing their halves."""

    input: Columns
    angles: Angles
    head_size: int


@dataclass(frozen=True, eq=False, repr=False)
class Attend(Node):
    """Causal attention over the layer's KV cache, to which it appends the key and value."""

    query: Columns
    key: Columns
    value: Columns
    layer: str
    head_size: int
    scale: float
    window: int  # the latest positions that it sees, its own among them; 0 for all
    soft_cap: float  # a score becomes cap * tanh(score / cap), unless this is 0


@dataclass(frozen=True)
class Rank:
    """One of the processes that tensor parallelism cuts a model over."""

    index: int = 0
    count: int = 1


@dataclass(frozen=True)
class Graph:
    """A pipeline stage before the last has no logits, and may hand on a residual. An absent result
    has no columns."""

    nodes: list[Node]  # inputs before their users
    hidden: Columns
    logits: Columns
    residual: Columns
    weights: dict[str, torch.Tensor]  # the model's own storage
    dtype: torch.dtype
    device: torch.device
    rank: Rank

    @property
    def results(self) -> tuple[Columns, Columns, Columns]:
        return self.logits, self.hidden, self.residual

    @property
    def attentions(self) -> list[Attend]:
        return [node for node in self.nodes if isinstance(node, Attend)]

    @cached_property
    def has_several_windows(self) -> bool:
        return len({layer.window for layer in self.attentions}) > 1

    @cached_property
    def mixtures(self) -> list[Mixture]:
        return [node for node in self.nodes if isinstance(node, Mixture)]

    @property
    def weight_bytes(self) -> int:
        """That a step streams for one row."""
        return round(self.weight_bytes_with(sum(x.gated.router.top_k for x in self.mixtures)))

    def weight_bytes_with(self, experts: float) -> float:
        """That a step streams if it reads this many experts, over all layers."""
        dense = sum(node.elements for node in self.nodes if isinstance(node, Project))
        routed = sum(x.elements_each * experts / len(self.mixtures) for x in self.mixtures)
        return (dense + routed) * self.dtype.itemsize

    def kv_bytes(self, context: int) -> int:
        """That a step reads for a row with this many positions."""
        return self.dtype.itemsize * sum(
            2 * layer.key.size * min(context, layer.window or context) for layer in self.attentions
        )
