"""The operator graph of one decode step. Every node makes `width` values for each token."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, dataclass_transform

import torch

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.formats import FP8, PLAIN, WeightFormat


@dataclass(frozen=True)
class Weight:
    """Rows [start, start + size) of one of the model's tensors, or of a matrix in a format."""

    name: str
    start: int
    size: int
    format: WeightFormat = PLAIN

    def rows(self, start: int, size: int) -> "Weight":
        return replace(self, start=self.start + start, size=size)

    def part_name(self, part: str) -> str:
        """Each part that the format stores is the graph's weight of this name."""
        return self.name if part == "weight" else f"{self.name}:{part}"


class AdaptedSlice(NamedTuple):
    """The LoRA slots of a projection's outputs from `start` on, as many as `b` has rows."""

    start: int
    a: Weight  # [slots, rank, inputs]
    b: Weight  # [outputs, slots, rank]


class AttentionShape(NamedTuple):
    """What an engine needs to know of a layer that keeps a paged KV cache."""

    layer: str  # The engine binds the cache by this name.
    heads: int
    kv_heads: int
    head_size: int
    window: int  # A token sees this many positions, its own among them. It sees all if this is 0.

    def kv_elements(self, context: int) -> int:
        return 2 * self.kv_heads * self.head_size * min(context, self.window or context)


class StateShape(NamedTuple):
    """What an engine needs to know of a layer that keeps recurrent state."""

    layer: str  # The engine binds the state by this name.
    channels: int  # Its convolution keeps the last inputs of each.
    conv_width: int
    conv_dtype: torch.dtype
    heads: int = 0  # Each has a matrix of recurrent state. A short convolution has none.
    value_size: int = 0
    key_size: int = 0
    recurrent_dtype: torch.dtype = torch.float32

    def positions(self, queries: int) -> int:
        """The convolution keeps this many inputs after a step with so many rows a request."""
        return self.conv_width - 2 + queries

    def bytes_moved(self, queries: int) -> int:
        """A step reads and writes this much for a request with so many rows."""
        conv = self.channels * (self.positions(1) + self.positions(queries))
        recurrent = self.heads * self.value_size * self.key_size * (1 + queries)
        return conv * self.conv_dtype.itemsize + recurrent * self.recurrent_dtype.itemsize


class MixtureShape(NamedTuple):
    """The sizes of a mixture of experts."""

    experts: int
    top_k: int
    width: int
    inner: int
    gate_up_format: WeightFormat
    down_format: WeightFormat

    def bytes_each(self, dtype: torch.dtype) -> int:
        """An expert has this many bytes, in its gate, up and down projections."""
        gate_up = self.gate_up_format.bytes(2 * self.inner, self.width, dtype)
        return gate_up + self.down_format.bytes(self.width, self.inner, dtype)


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
    has_effect: ClassVar[bool] = False  # It must run even if nothing reads its value.

    @property
    def whole(self) -> "Columns":
        return Columns(self, 0, self.width)

    def dense_bytes(self, dtype: torch.dtype) -> int:
        """Every step streams this many bytes of the node's weights, whatever its tokens are."""
        return 0

    @property
    def attention(self) -> AttentionShape | None:
        return None

    @property
    def state(self) -> StateShape | None:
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
    # A layer whose KV cache is FP8 has a scale for its keys and one for its values, by KV head.
    kv_scales: Mapping[str, tuple[Weight, Weight]] = field(default_factory=dict)
    # The projections of these weights add each row's LoRA adapter (see ops/lora.py).
    adapters: Mapping[str, tuple[AdaptedSlice, ...]] = field(default_factory=dict)
    # These are further results, such as the auxiliary hidden states that a drafter reads.
    named: Mapping[str, Columns] = field(default_factory=dict)
    max_queries: int = 1  # A request brings at most this many tokens to a step.
    drafts: int = 0  # Unless this is 0, the graph is a whole round of speculation.
    prefills: bool = False  # Its steps may have prompt tokens (see `for_prefill`).
    adjusts_logits: bool = False  # Its bursts can apply penalties, logit_bias and min_tokens.
    takes_wide_steps: bool = False  # It also gets programs for up to 128 rows, where it can.
    # No step has more rows or a longer context than these, so no kernel is built for one.
    max_rows: int = sys.maxsize
    max_context: int = sys.maxsize

    def with_fp8_kv(self, scales: Mapping[str, tuple[torch.Tensor, torch.Tensor]]) -> "Graph":
        """Gives these layers an FP8 KV cache, which holds keys and values over their scales.

        A scale is read in place. It has one element, or one for each KV head.
        """
        kv_heads = {x.layer: x.kv_heads for x in self.attentions}
        weights = dict(self.weights)

        def add(layer: str, kind: str, scale: torch.Tensor) -> Weight:
            if scale.numel() not in (1, heads := kv_heads[layer]):
                raise UnsupportedError(
                    f"{layer} has {scale.numel()} scales for the {kind}s of {heads} KV heads"
                )
            name = f"{layer}:{kind}_scale"
            weights[name] = scale.detach().as_subclass(torch.Tensor).view(-1).expand(heads)
            return Weight(name, 0, heads)

        added = {x: (add(x, "key", k), add(x, "value", v)) for x, (k, v) in scales.items()}
        return replace(self, weights=weights, kv_scales=added)

    def for_prefill(self, max_rows: int) -> "Graph":
        """Returns the graph for steps in which a request may have any number of the rows.

        It ends at the hidden states, since only each request's last row needs the head.
        """
        if self.states:
            raise UnsupportedError("the model has recurrent state")
        return replace(
            self,
            logits=replace(self.hidden, size=0),
            max_rows=max_rows,
            max_queries=max_rows,
            prefills=True,
            adjusts_logits=False,
        )

    def map_nodes(self, change: Callable[[Node], Node]) -> "Graph":
        """Returns a graph in which every use of a node is of the one that `change` makes of it."""
        made: dict[Node, Node] = {}

        def follow(value: Any) -> Any:
            if isinstance(value, Node):
                if value not in made:
                    made[value] = change(with_fields_followed(value))
                return made[value]
            if is_dataclass(value) and not isinstance(value, Weight):
                return with_fields_followed(value)
            return tuple(map(follow, value)) if type(value) is tuple else value

        def with_fields_followed(value: Any) -> Any:
            return replace(value, **{x.name: follow(getattr(value, x.name)) for x in fields(value)})

        nodes = list(map(follow, self.nodes))
        results = {x: follow(getattr(self, x)) for x in ("hidden", "logits", "residual")}
        named = {name: follow(x) for name, x in self.named.items()}
        return replace(self, nodes=nodes, named=named, **results)

    def parts_of(self, weight: Weight) -> dict[str, torch.Tensor]:
        return {part: self.weights[weight.part_name(part)] for part in weight.format.parts}

    def kv_dtype(self, layer: str) -> torch.dtype:
        return FP8 if layer in self.kv_scales else self.dtype

    @property
    def results(self) -> tuple[Columns, ...]:
        return self.logits, self.hidden, self.residual, *self.named.values()

    @cached_property
    def adapter_slots(self) -> int:
        return next((first.a.size for first, *_ in self.adapters.values()), 0)

    @cached_property
    def attentions(self) -> list[AttentionShape]:
        return [shape for node in self.nodes if (shape := node.attention)]

    @cached_property
    def states(self) -> list[StateShape]:
        return [shape for node in self.nodes if (shape := node.state)]

    @cached_property
    def has_own_block_tables(self) -> bool:
        """Beside a drafter or a second window, an engine may keep layers in different blocks."""
        return self.max_queries > 1 or len({layer.window for layer in self.attentions}) > 1

    @cached_property
    def has_own_block_sizes(self) -> bool:
        """An engine may even out two windows' pages, by giving narrower layers longer blocks."""
        layers = self.attentions
        widths = {x.kv_elements(1) * self.kv_dtype(x.layer).itemsize for x in layers}
        return len(widths) > 1 and len({x.window for x in layers}) > 1

    @cached_property
    def mixtures(self) -> list[MixtureShape]:
        return [shape for node in self.nodes if (shape := node.mixture)]

    @property
    def weight_bytes(self) -> int:
        """One decode step reads this many bytes of weights at batch size 1."""
        return round(self.weight_bytes_with(sum(x.top_k for x in self.mixtures)))

    def weight_bytes_with(self, experts: float) -> float:
        """Returns the bytes of weights in a step that reads this many experts, over all layers."""
        dense = sum(node.dense_bytes(self.dtype) for node in self.nodes)
        each = [x.bytes_each(self.dtype) for x in self.mixtures]
        return dense + sum(size * experts / len(each) for size in each)

    @property
    def state_bytes(self) -> int:
        """A step reads and writes this many bytes of recurrent state for each request."""
        return sum(x.bytes_moved(self.max_queries) for x in self.states)

    def kv_bytes(self, context: int) -> int:
        """Returns the bytes of KV that a step reads for a request with this many positions."""
        return sum(
            x.kv_elements(context) * self.kv_dtype(x.layer).itemsize for x in self.attentions
        )
