"""Mixtures of experts: the router as PyTorch spells it, and the experts as one opaque operator."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.frontend.builder import Builder, columns, matrix
from vllm_mpk.frontend.expressions import TOKENS, Apply, Elements, Routed, describe
from vllm_mpk.ir import graph
from vllm_mpk.ir.graph import Columns, Router, Weight, run_length


class GateOrder(NamedTuple):
    """How an expert's rows of gates and of ups take turns in one tensor."""

    up_first: bool = False
    block: int = 0  # rows in a turn; 0 for all of them

    def split(self, both: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Views of the gates and the ups, as [experts, turns, rows in a turn, columns]."""
        turns = both.unflatten(1, (-1, 2, self.block or both.shape[1] // 2))
        return turns[:, :, int(self.up_first)], turns[:, :, int(not self.up_first)]


@torch.library.custom_op("vllm_mpk::experts", mutates_args=())
def run_experts(
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    up_first: bool,
    block: int,
) -> torch.Tensor:
    """Engines' adapters trace this in place of their own kernels. It runs only without a GPU."""
    gates, ups = GateOrder(up_first, block).split(gate_up)
    result = torch.zeros_like(x)
    for expert in ids.unique().tolist():
        rows, ranks = torch.where(ids == expert)
        gate, up = (x[rows] @ half[expert].flatten(0, 1).T for half in (gates, ups))
        output = (torch.nn.functional.silu(gate) * up) @ down[expert].T
        result[rows] += (weights[rows, ranks, None] * output).to(x.dtype)
    return result


run_experts.register_fake(lambda x, *_: x.new_empty(x.shape))


def _token_rows(value: Any, *dims: int) -> Columns:
    """The value as [tokens, columns], for an operator that works along `dims`."""
    source = columns(value)
    if value.index.shape != (TOKENS, source.size) or dims not in ((1,), (-1,)):
        raise UnsupportedError(f"unknown operator: routing along another axis of {describe(value)}")
    return source


def _routed(logits: Columns, router: Router, part: str) -> Elements:
    return Elements.of(Routed(logits, router, part), (TOKENS, router.top_k))


def _whole(value: Any, part: str) -> Routed:
    match value:
        case Elements(Routed() as source) if source.part == part:
            width = 1 if part == "sum" else source.router.top_k
            if value.are(source, torch.arange(TOKENS * width).view(TOKENS, width)):
                return source
    raise UnsupportedError(f"unknown operator: {describe(value)} in place of a router's {part}")


def softmax(builder: Builder, x: Any, dim: int, half_to_float: bool) -> Elements:
    logits = _token_rows(x, dim)
    return _routed(logits, Router(logits.size, logits.size, False, False), "scores")


def top_k(
    builder: Builder, x: Any, k: int, dim: int = -1, largest: bool = True, sort: bool = True
) -> tuple[Elements, Elements]:
    if not largest or dim not in (1, -1):
        raise UnsupportedError(f"unknown operator: this form of topk({describe(x)})")
    match x:
        case Apply("sigmoid", (inner,)):
            logits, sigmoid = _token_rows(inner, dim), True
        case _:
            logits, sigmoid = _whole(x, "scores").logits, False
    router = Router(logits.size, k, sigmoid, renormalized=False)
    return _routed(logits, router, "weights"), _routed(logits, router, "choices")


def sum_weights(
    builder: Builder, x: Any, dims: Sequence[int] = (), keepdim: bool = False
) -> Elements:
    weights = _whole(x, "weights")
    if list(dims) not in ([1], [-1]) or not keepdim:
        raise UnsupportedError("unknown operator: a sum of a router's weights over tokens")
    return Elements.of(replace(weights, part="sum"), (TOKENS, 1))


def renormalize(x: Any, divisor: Any) -> Elements:
    weights = _whole(x, "weights")
    if _whole(divisor, "sum") != replace(weights, part="sum"):
        raise UnsupportedError("unknown operator: a division by another router's sum")
    return _routed(weights.logits, replace(weights.router, renormalized=True), "weights")


def experts(
    builder: Builder, x: Any, ids: Any, weights: Any, gate_up: Any, down: Any, *order: Any
) -> Elements:
    source, choices, routed = _token_rows(x, -1), _whole(ids, "choices"), _whole(weights, "weights")
    logits, router = routed.logits, routed.router
    if (choices.logits, choices.router) != (logits, replace(router, renormalized=False)):
        raise UnsupportedError("unknown operator: experts chosen and weighed by different routers")
    both, last = (matrix(weight, transposed=False).name for weight in (gate_up, down))
    inner = builder.weights[last].shape[-1]
    shapes = [(router.experts, 2 * inner, source.size), (router.experts, source.size, inner)]
    for name, shape in zip((both, last), shapes, strict=True):
        if (found := builder.weights[name].shape) != shape:
            raise UnsupportedError(f"{name} has shape {list(found)}, not {list(shape)}")

    def in_runs(name: str, turns: torch.Tensor) -> Weight:
        run = run_length(turns.shape[1] * turns.shape[2])
        builder.weights[name] = turns.view(router.experts, -1, run, turns.shape[-1])
        return Weight(name, 0, router.experts)

    gates, ups = GateOrder(*order).split(builder.weights[both])
    halves = in_runs(f"{both}:gate", gates), in_runs(f"{both}:up", ups)
    gated = builder.add(graph.GatedExperts(router.top_k * inner, source, logits, router, *halves))
    weight = in_runs(f"{last}:runs", builder.weights[last][:, None])
    return Elements.of(builder.add(graph.Mixture(source.size, gated, weight)), x.index.shape)
