"""Drafts by prompt lookup, as vLLM's n-gram speculator does. csrc/ops/ngram.cuh gives the rule."""

from dataclasses import dataclass
from typing import Any

import torch

from vllm_mpk import _C
from vllm_mpk.ir.builder import Builder
from vllm_mpk.ir.graph import Node
from vllm_mpk.ir.values import Elements
from vllm_mpk.ops.accept import fake_inputs
from vllm_mpk.ops.body import Body, EngineTensor, Operator, Regions, Row, Tensors, Tile
from vllm_mpk.ops.boundary import by_request, next_inputs
from vllm_mpk.ops.draft import Drafting
from vllm_mpk.ops.partial_argmax import ARGMAX_WIDTH
from vllm_mpk.ops.registry import Context, lowering, rule

HISTORY = "history"  # The engine binds its int32 [request slots, positions] of tokens by this name.


class Lookup(Node):
    shortest: int
    longest: int

    is_float32 = True


@torch.library.custom_op("vllm_mpk::look_up", mutates_args=())
def look_up(ids: torch.Tensor, shortest: int, longest: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A trace calls this on the ids that `accept` returned. It makes all drafts."""
    raise RuntimeError("vllm_mpk::look_up exists only in traces")


look_up.register_fake(fake_inputs)


@rule("vllm_mpk.look_up")
def _look_up(builder: Builder, ids: Any, shortest: int, longest: int) -> tuple[Elements, Elements]:
    found = builder.add(Lookup(ARGMAX_WIDTH, shortest, longest))
    builder.add(Drafting(0, found.whole, None, builder.drafts, is_parallel=True))
    return next_inputs(builder)


@lowering(Lookup)
def _lower(node: Lookup, context: Context) -> Operator:
    return Ngram(node.shortest, node.longest).on(history=EngineTensor.received(HISTORY))


@dataclass(frozen=True)
class Ngram(Body):
    """Adds a round's tokens to the history, and writes draft j to its request's row j."""

    shortest: int  # A match has at least this many tokens.
    longest: int

    operands = ("history", "output")
    has_parts = takes_wide_steps = True
    strided = ("history",)

    def tiles(self, sms: int) -> list[Tile]:
        parts = min(sms, _C.MAX_ROWS // 2)
        return [Tile(0, ARGMAX_WIDTH, part, parts) for part in range(parts)]

    def reads(self, tile: Tile) -> Regions:
        return {}

    def run(self, tile: Tile, rows: list[Row], tensors: Tensors) -> None:
        for own in by_request(rows)[tile.part :: tile.parts]:
            state, drafts = own[0].rounds, len(own) - 1
            assert state is not None
            if not state.is_live:
                continue
            history = tensors["history"][state.history_row, : state.past + 1 + len(state.made)]
            history[state.past + 1 :] = torch.tensor(state.made)
            tokens = history.tolist()
            found = (tokens[self._match_end(tokens) :] + tokens[-1:] * drafts)[:drafts]
            first = own[0].request * len(own) + 1
            tensors["output"][first : first + drafts] = torch.tensor([(0, x) for x in found])

    def _match_end(self, tokens: list[int]) -> int:
        ends = (
            end
            for size in range(self.longest, self.shortest - 1, -1)
            for end in range(len(tokens) - 1, size - 1, -1)
            if tokens[end - size : end] == tokens[-size:]
        )
        return next(ends, len(tokens))
