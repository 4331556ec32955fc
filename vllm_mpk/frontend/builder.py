"""Makes graph nodes from symbolic values. Every rule, an engine's included, builds through this."""

from typing import Any, TypeVar

import torch

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.frontend.expressions import (
    TOKENS,
    Apply,
    Elements,
    Located,
    Matrix,
    StepInput,
    describe,
    locate,
)
from vllm_mpk.ir import graph
from vllm_mpk.ir.graph import Columns, Node, Rank, Weight

NodeT = TypeVar("NodeT", bound=Node)


def activation(value: Any) -> Located:
    if located := locate(value):
        return located
    raise UnsupportedError(f"unknown operator: {describe(value)}")


def columns(value: Any) -> Columns:
    """The value as one row a token."""
    located = activation(value)
    if not located.is_token_major:
        raise UnsupportedError(f"unknown operator: a permutation of {describe(value)}")
    return located.columns


def vector(value: Any) -> Weight:
    """The value as a one-dimensional weight, broadcast along its last axis."""
    match value:
        case Elements(Weight() as weight, index) if index.shape[-1] == weight.size:
            if value.are(weight, torch.arange(weight.size).expand_as(index)):
                return weight
    raise UnsupportedError(f"unknown operator: {describe(value)} in place of a weight")


def gain(value: Any) -> tuple[Weight, float]:
    """A norm's weight, and what the model adds to it: 0 or 1."""
    match value:
        case Apply("add", (weight, 1.0) | (1.0, weight)):
            return vector(weight), 1.0
    return vector(value), 0.0


def matrix(value: Any, transposed: bool) -> Weight:
    if isinstance(value, Matrix) and value.transposed == transposed:
        return value.weight
    raise UnsupportedError(f"unknown operator: {describe(value)} in place of a row-major weight")


def require_input(value: Any, source: StepInput) -> None:
    expected = torch.arange(TOKENS)
    if not (
        isinstance(value, Elements)
        and value.index.numel() == TOKENS
        and value.are(source, expected.view_as(value.index))
    ):
        raise UnsupportedError(f"unknown operator: a look-up by {describe(value)}")


class Builder:
    def __init__(self, weights: dict[str, torch.Tensor], rank: Rank) -> None:
        self.weights, self.rank = weights, rank
        self.nodes: list[Node] = []
        self._angles: dict[tuple[Weight, float], graph.Angles] = {}

    def add(self, node: NodeT) -> NodeT:
        self.nodes.append(node)
        return node

    def add_like(self, layout: Located, node: Node) -> Elements:
        """Add a node whose output is laid out as one of its inputs is."""
        return Elements.at(self.add(node), layout.index)

    def embed(self, table: Any, ids: Any, first: int | None = None) -> Elements:
        require_input(ids, StepInput.TOKEN_IDS)
        weight = matrix(table, transposed=False)
        node = self.add(graph.Embed(self.weights[weight.name].shape[1], weight, first))
        return Elements.of(node, (*ids.index.shape, node.width))

    def project(self, x: Any, transposed_weight: Any, bias: Any = None) -> Elements:
        source, weight = columns(x), matrix(transposed_weight, transposed=True)
        if x.index.shape[-1] != source.size:
            raise UnsupportedError(f"unknown operator: {weight.name} applied to parts of a token")
        offsets = None if bias is None else vector(bias)
        node = self.add(graph.Project(weight.size, source, weight, offsets))
        return Elements.of(node, (*x.index.shape[:-1], node.width))

    def normalize(self, x: Any, weight: Any, epsilon: float) -> Elements:
        source, (gains, offset) = activation(x), gain(weight)
        if not source.has_groups_on_last_axis() or x.index.shape[-1] != gains.size:
            raise UnsupportedError(f"unknown operator: {gains.name} normalises scattered columns")
        node = graph.Normalize(source.columns.size, source.columns, gains, offset, epsilon)
        return self.add_like(source, node)

    def sum(self, left: Any, right: Any) -> Elements:
        a, b = activation(left), activation(right)
        if not torch.equal(a.index, b.index):
            raise UnsupportedError(f"unknown operator: a permuted add to {describe(left)}")
        return self.add_like(a, graph.Add(a.columns.size, a.columns, b.columns))

    def scale(self, x: Located, factor: float | Weight) -> Elements:
        """A sharded embedding is scaled before it is sent, where its factor can be folded."""
        match x.columns:
            case Columns(
                graph.Collective(gather=graph.Gather(input=Columns(graph.Embed()) as own))
            ):
                if x.columns.size == own.size:
                    scaled = self.add(graph.Scale(own.size, own, factor))
                    return Elements.at(self.collective(scaled.whole, summed=True), x.index)
        return self.add_like(x, graph.Scale(x.columns.size, x.columns, factor))

    def collective(self, own: Columns, summed: bool) -> graph.Collective:
        gather = self.add(graph.Gather(self.rank.count * own.size, own))
        return self.add(graph.Collective(own.size if summed else gather.width, gather))

    def angles(self, weight: Weight, scale: float = 1.0) -> graph.Angles:
        """From a table, or from frequencies. Layers that share the weight share the node."""
        if (weight, scale) not in self._angles:
            tensor = self.weights[weight.name]
            if tensor.dim() == 2:
                node = graph.Angles(tensor.shape[1], weight, None, scale)
            else:
                node = graph.Angles(2 * weight.size, None, weight, scale)
            self._angles[weight, scale] = self.add(node)
        return self._angles[weight, scale]

    def rotate(self, x: Any, angles: graph.Angles, head_size: int) -> Elements:
        source = activation(x)
        node = graph.Rotate(source.columns.size, source.columns, angles, head_size)
        return self.add_like(source, node)

    def attend(
        self, query: Any, key: Any, value: Any, layer: str, scale: float, window: int, cap: float
    ) -> graph.Attend:
        """The three are [tokens, heads, head size]."""
        head_size = query.index.shape[-1] if isinstance(query, Elements) else 0
        q, k, v = columns(query), columns(key), columns(value)
        if k.size != v.size:
            raise UnsupportedError(f"{layer} has keys and values of different sizes")
        return self.add(graph.Attend(q.size, q, k, v, layer, head_size, scale, window, float(cap)))
