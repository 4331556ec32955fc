"""Ends a drafter's forward pass, with its greedy drafts. csrc/ops/draft.cuh says in which rows."""

from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import torch

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.builder import Builder
from vllm_mpk.ir.graph import Columns, Node, Weight
from vllm_mpk.ir.values import Elements, vector
from vllm_mpk.ops.accept import fake_inputs
from vllm_mpk.ops.body import Operator, Regions, Row, Tensors, Tile, ceil_div
from vllm_mpk.ops.boundary import Boundary, by_request, next_inputs
from vllm_mpk.ops.partial_argmax import ARGMAX_WIDTH, PartialArgmax
from vllm_mpk.ops.registry import Context, lowering, rule

MAX_SLICES, MIN_SPAN = 128, 256  # A warp joins the slices in four loads, and scans a span in one.


class BestTokens(Node):
    """The best token of each slice of a drafter's vocabulary."""

    logits: Columns
    span: int

    is_float32 = True


class Drafting(Node):
    partials: Columns
    token_offsets: Weight | None
    drafts: int  # So many exist after it.
    is_parallel: bool

    has_effect = True


@torch.library.custom_op("vllm_mpk::draft", mutates_args=())
def draft(
    logits: torch.Tensor, token_offsets: torch.Tensor | None, drafts: int, is_parallel: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """A trace calls this on a drafter's logits. It returns the next pass's ids and positions."""
    raise RuntimeError("vllm_mpk::draft exists only in traces")


draft.register_fake(fake_inputs)


@rule("vllm_mpk.draft")
def _draft(
    builder: Builder, logits: Any, token_offsets: Any, drafts: int, is_parallel: bool
) -> tuple[Elements, Elements]:
    columns = builder.token_major(logits).columns
    offsets = None if token_offsets is None else vector(token_offsets)
    if offsets and offsets.size < columns.size:
        raise UnsupportedError(f"{offsets.name} maps {offsets.size} of {columns.size} draft tokens")
    span = max(8 * ceil_div(columns.size, 8 * MAX_SLICES), MIN_SPAN)
    best = builder.add(BestTokens(ceil_div(columns.size, span) * ARGMAX_WIDTH, columns, span))
    builder.add(Drafting(0, best.whole, offsets, drafts, is_parallel))
    return next_inputs(builder)


@lowering(BestTokens)
def _lower_argmax(node: BestTokens, context: Context) -> Operator:
    return PartialArgmax(node.logits.size, node.span, is_greedy=True).on(logits=node.logits)


@lowering(Drafting)
def _lower(node: Drafting, context: Context) -> Operator:
    body = Draft(node.partials.size // ARGMAX_WIDTH, node.drafts, node.is_parallel)
    return body.on(partials=node.partials, token_offsets=node.token_offsets)


@dataclass(frozen=True)
class Draft(Boundary):
    """Chooses drafts, and sets the rows of the drafter's next forward pass or of the next round."""

    slices: int
    drafts: int
    is_parallel: bool

    operands = ("partials", "token_offsets")
    generic = True  # The passes of an autoregressive drafter differ only in `drafts`.
    weight_dtypes = MappingProxyType({"token_offsets": torch.int64})

    def arguments(self) -> tuple[int, float]:
        return self.drafts, 0.0

    def reads(self, tile: Tile) -> Regions:
        return {"partials": range(self.slices * ARGMAX_WIDTH)}

    def next_rows(self, rows: list[Row], tensors: Tensors) -> list[Row]:
        scores, tokens = tensors["partials"].view(len(rows), -1, ARGMAX_WIDTH).unbind(-1)
        best = tokens.gather(1, scores.argmax(1, keepdim=True))[:, 0].nan_to_num(0).long()
        if "token_offsets" in tensors:
            best += tensors["token_offsets"][best]
        requests = by_request(rows)
        pairs = zip(requests, best.view(len(requests), -1).tolist(), strict=True)
        return [row for own, its_best in pairs for row in self._draft(own, its_best)]

    def _draft(self, rows: list[Row], best: list[int]) -> list[Row]:
        state, idle = rows[0].rounds, [row.idle() for row in rows]
        assert state is not None
        if not state.is_live:
            return idle
        last = state.accepted[-1]
        if self.is_parallel:
            state.tokens[1:] = best[1:]
        else:
            state.tokens[self.drafts] = best[last]
        if self.drafts == len(rows) - 1:
            return rows[0].ahead(len(state.made), state.tokens) if state.goes_on else idle
        # The drafter pairs each token with the position before it.
        live = rows[0].ahead(len(state.made) + self.drafts - 1, [best[last]])
        return idle[:last] + live + idle[last + 1 :]
