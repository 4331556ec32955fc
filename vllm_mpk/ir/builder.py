"""Collects the nodes that tracing rules make from symbolic values."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.graph import Node, Rank, Weight
from vllm_mpk.ir.values import Elements, Located, describe, locate

NodeT = TypeVar("NodeT", bound=Node)


class Builder:
    def __init__(
        self,
        weights: dict[str, torch.Tensor],
        rank: Rank,
        materialize: Callable[["Builder", Any], Elements | None],
    ) -> None:
        """`materialize` makes a node of a pending expression, if it can."""
        self.weights, self.rank, self._materialize = weights, rank, materialize
        # A matrix in a format has this shape, which its parts need not have.
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.nodes: list[Node] = []
        self.shared: dict[Hashable, Any] = {}  # These are the nodes of `add_once`, by their keys.
        self.forwards = 1  # So many forward passes have begun. Each has its own ids and positions.
        self.drafts = 0

    def shape_of(self, weight: Weight) -> tuple[int, ...]:
        return self.shapes.get(weight.name, self.weights[weight.name].shape)

    def add(self, node: NodeT) -> NodeT:
        self.nodes.append(node)
        return node

    def add_once(self, key: Hashable, node: NodeT) -> NodeT:
        """Returns the first node that was given with this key, so that its users share it."""
        if key not in self.shared:
            self.shared[key] = self.add(node)
        return self.shared[key]

    def add_like(self, layout: Located, node: Node) -> Elements:
        """Adds a node whose output is laid out as one of its inputs is."""
        return Elements.at(self.add(node), layout.index)

    def find_activation(self, value: Any) -> Located | None:
        """Finds the value among a node's columns. Pending arithmetic becomes a node here."""
        return locate(value) or locate(self._materialize(self, value))

    def activation(self, value: Any) -> Located:
        if located := self.find_activation(value):
            return located
        raise UnsupportedError(f"unknown operator: {describe(value)}")

    def token_major(self, value: Any) -> Located:
        """Requires an activation whose elements are in the order of its node's rows."""
        located = self.activation(value)
        if not located.is_token_major:
            raise UnsupportedError(f"unknown operator: a permutation of {describe(value)}")
        return located
