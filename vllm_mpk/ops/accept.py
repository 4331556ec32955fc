"""Ends the target's forward pass in a round of speculation. csrc/ops/accept.cuh gives the rule."""

from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import torch

from vllm_mpk.ir.builder import Builder
from vllm_mpk.ir.graph import Node
from vllm_mpk.ir.values import TOKENS, Elements
from vllm_mpk.ops.body import Operator, Row, Tensors
from vllm_mpk.ops.boundary import Boundary, by_request, next_inputs
from vllm_mpk.ops.partial_argmax import MAX_VOCABULARY
from vllm_mpk.ops.registry import Context, lowering, rule
from vllm_mpk.ops.sampling import uniform

NO_MASK = -1


class Acceptance(Node):
    mask_token: int

    has_effect = True


@torch.library.custom_op("vllm_mpk::accept", mutates_args=())
def accept(
    logits: torch.Tensor, drafts: int, mask_token: int = NO_MASK
) -> tuple[torch.Tensor, torch.Tensor]:
    """A trace calls this on the target's logits. It returns the drafter's ids and positions."""
    raise RuntimeError("vllm_mpk::accept exists only in traces")


@accept.register_fake
def fake_inputs(like: torch.Tensor, *_: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return like.new_empty(TOKENS, dtype=torch.int32), like.new_empty(TOKENS, dtype=torch.int64)


@rule("vllm_mpk.accept")
def _accept(
    builder: Builder, logits: Any, drafts: int, mask_token: int = NO_MASK
) -> tuple[Elements, Elements]:
    builder.token_major(logits)  # Any pending arithmetic on them belongs to this forward pass.
    builder.add(Acceptance(0, mask_token))
    builder.drafts = drafts
    return next_inputs(builder)


@lowering(Acceptance)
def _lower(node: Acceptance, context: Context) -> Operator:
    return Accept(node.mask_token).on()


@dataclass(frozen=True)
class Accept(Boundary):
    """Accepts drafts by `Sample`'s draws, and sets the rows of the drafter's first forward pass."""

    mask_token: int  # Only a parallel drafter has one.

    operands = ()

    def next_rows(self, rows: list[Row], tensors: Tensors) -> list[Row]:
        return [row for own in by_request(rows) for row in self._accept(own)]

    def _accept(self, rows: list[Row]) -> list[Row]:
        state, sampling = rows[0].rounds, rows[0].sampling
        assert state is not None and sampling is not None
        state.is_live, state.goes_on = rows[0].slot >= 0, False
        if not state.is_live:
            return rows
        judged = zip(rows, state.tokens[1:], strict=False)
        accepted = [draft for _, draft in takewhile(lambda pair: _agrees(*pair), judged)]
        made = [*accepted, rows[len(accepted)].sampled[-1]]
        state.made += made
        state.accepted.append(len(accepted))
        state.tokens[0] = made[-1]
        has_room = len(state.made) < sampling.budget and len(state.accepted) < state.rounds
        state.goes_on = has_room and set(made).isdisjoint(sampling.stops)
        if self.mask_token != NO_MASK:
            return rows[0].ahead(len(state.made), [made[-1]] + [self.mask_token] * (len(rows) - 1))
        live = [
            row._replace(token=token, later=len(accepted) - row.earlier)
            for row, token in zip(rows, made, strict=False)
        ]
        return live + [row.idle() for row in rows[len(made) :]]


def _agrees(row: Row, draft: int) -> bool:
    assert row.rounds is not None and row.sampling is not None
    if not (rates := row.rounds.acceptance):
        return draft == row.sampled[-1]
    chance = uniform(torch.tensor([MAX_VOCABULARY]), row.sampling.seed, row.position)
    return draft >= 0 and bool(chance < rates[row.earlier])
