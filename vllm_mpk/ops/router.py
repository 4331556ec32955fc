"""Traces a mixture's router as PyTorch spells it: scores, their top k, and any renormalisation.

A router makes no node. Its settings reach the experts, which route by its logits (see experts.py).
`choices_by_expert` is the reference for that routing.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.builder import Builder
from vllm_mpk.ir.graph import Columns, Node, Weight
from vllm_mpk.ir.values import TOKENS, Apply, Elements, Intermediate, commuted, describe, vector
from vllm_mpk.ops.body import Row
from vllm_mpk.ops.registry import pattern, rule


@dataclass(frozen=True)
class Router:
    """A token takes the `top_k` experts with the best scores, and weighs them by those."""

    experts: int
    top_k: int
    sigmoid: bool  # Otherwise the scores are a softmax.
    renormalized: bool  # A token's weights sum to 1.


class Choice(NamedTuple):
    row: int
    place: int  # It counts the row's experts from the best.
    weight: float


def choices_by_expert(
    router: Router, rows: list[Row], logits: torch.Tensor
) -> dict[int, list[Choice]]:
    """Lists the choices by ascending expert. Of equal logits, the lower expert wins."""
    logits = logits.float()
    picks = logits.argsort(dim=-1, descending=True, stable=True)[:, : router.top_k]
    weights = (logits.sigmoid() if router.sigmoid else logits.softmax(-1)).gather(-1, picks)
    if router.renormalized:
        weights /= weights.sum(-1, keepdim=True)
    chosen: dict[int, list[Choice]] = {}
    for index, row in enumerate(rows):
        for place, expert in enumerate(picks[index].tolist() if row.slot >= 0 else []):
            chosen.setdefault(expert, []).append(Choice(index, place, weights[index, place].item()))
    return dict(sorted(chosen.items()))


@dataclass(frozen=True)
class Routed(Intermediate):
    """A router's "scores", "best logits", "weights", their "sum", "choices", or their "factors"."""

    logits: Columns
    router: Router
    part: str
    factors: Weight | None = None  # Each expert has one. Weights have been multiplied by those.

    def __str__(self) -> str:
        return f"a router's {self.part}"


def token_rows(builder: Builder, value: Any, dim: int) -> Columns:
    """Requires [tokens, columns], for an operator that works along the columns."""
    source = builder.token_major(value)
    if source.shape != (TOKENS, source.columns.size) or dim not in (1, -1):
        raise UnsupportedError(f"unknown operator: routing along another axis of {describe(value)}")
    return source.columns


def _routed(logits: Columns, router: Router, part: str, factors: Weight | None = None) -> Elements:
    return Elements.of(Routed(logits, router, part, factors), (TOKENS, router.top_k))


def router_part(value: Any, part: str) -> Routed:
    """Requires the value to be all of this part of a router."""
    match value:
        case Elements(Routed() as source) if source.part == part:
            width = 1 if part == "sum" else source.router.top_k
            if value.are(source, torch.arange(TOKENS * width).view(TOKENS, width)):
                return source
    raise UnsupportedError(f"unknown operator: {describe(value)} in place of a router's {part}")


@rule("aten._softmax")
def _softmax(builder: Builder, x: Any, dim: int, half_to_float: bool) -> Elements:
    if isinstance(x, Elements) and isinstance(x.source, Routed) and dim in (1, -1):
        best = router_part(x, "best logits")  # Their softmax is that of all logits, renormalised.
        return _routed(best.logits, replace(best.router, renormalized=True), "weights")
    logits = token_rows(builder, x, dim)
    return _routed(logits, Router(logits.size, logits.size, False, False), "scores")


@rule("aten.topk")
def _top_k(
    builder: Builder, x: Any, k: int, dim: int = -1, largest: bool = True, sort: bool = True
) -> tuple[Elements, Elements]:
    if not largest or dim not in (1, -1):
        raise UnsupportedError(f"unknown operator: this form of topk({describe(x)})")
    match x:
        case Apply("sigmoid", (inner,)):
            logits, sigmoid, best = token_rows(builder, inner, dim), True, "weights"
        case Elements(Node()):
            logits, sigmoid, best = token_rows(builder, x, dim), False, "best logits"
        case _:
            logits, sigmoid, best = router_part(x, "scores").logits, False, "weights"
    router = Router(logits.size, k, sigmoid, renormalized=False)
    return _routed(logits, router, best), _routed(logits, router, "choices")


@rule("aten.sum")
def _sum_weights(
    builder: Builder, x: Any, dims: Sequence[int] = (), keepdim: bool = False
) -> Elements:
    weights = router_part(x, "weights")
    if list(dims) not in ([1], [-1]) or not keepdim:
        raise UnsupportedError("unknown operator: a sum of a router's weights over tokens")
    return Elements.of(replace(weights, part="sum"), (TOKENS, 1))


@rule("aten.div")
def _renormalize(builder: Builder, x: Any, divisor: Any) -> Elements:
    weights = router_part(x, "weights")
    if router_part(divisor, "sum") != replace(weights, part="sum"):
        raise UnsupportedError("unknown operator: a division by another router's sum")
    if weights.factors:
        raise UnsupportedError("unknown operator: a router that renormalises after its factors")
    return _routed(weights.logits, replace(weights.router, renormalized=True), "weights")


@rule("aten.index")
def _factors_of_choices(builder: Builder, table: Any, indices: Sequence[Any]) -> Elements:
    match indices:
        case [Elements(Routed()) as ids]:
            choices, factors = router_part(ids, "choices"), vector(table)
            if table.index.shape == (choices.router.experts,):
                return _routed(choices.logits, choices.router, "factors", factors)
    raise UnsupportedError("unknown operator: aten.index")


@pattern()
def _times_factors(builder: Builder, expression: Apply) -> Elements | None:
    for x, other in commuted("mul", expression):
        match other:
            case Elements(Routed(part="factors")):
                weights, chosen = router_part(x, "weights"), router_part(other, "factors")
                router = replace(weights.router, renormalized=False)
                is_same_choice = (weights.logits, router) == (chosen.logits, chosen.router)
                if is_same_choice and not weights.factors:
                    return _routed(weights.logits, weights.router, "weights", chosen.factors)
    return None
