"""Collectives between tensor-parallel ranks.

The operator that makes a rank's piece pushes it into a buffer on every rank. An `AllReduce` task on
each rank then sums the pieces. An all-gather is the same with one wide piece.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch

from vllm_mpk import _C
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.builder import Builder
from vllm_mpk.ir.graph import Columns, Node
from vllm_mpk.ir.values import Apply, Elements, describe
from vllm_mpk.ops.body import (
    OUTPUTS,
    RESIDUAL_OPERANDS,
    Body,
    Operator,
    Regions,
    Row,
    Tensors,
    Tile,
    cut,
    residual_regions,
    store_with_residual,
)
from vllm_mpk.ops.elementwise import Scale, as_scaled, peel_scale, scale_and_cap
from vllm_mpk.ops.embedding import Embed
from vllm_mpk.ops.experts import lower_mixture
from vllm_mpk.ops.linear import lower_projection
from vllm_mpk.ops.registry import Context, lower, lowering, pattern, residual_lowering, rule

PIECES = tuple(f"piece{rank}" for rank in range(_C.MAX_RANKS))


class Gather(Node):
    """Every rank's `input`, side by side in rank order."""

    input: Columns


class Collective(Node):
    """The sum of a gather's pieces of this width. With one piece it is an all-gather."""

    gather: Gather


@torch.library.custom_op("vllm_mpk::all_reduce", mutates_args=())
def all_reduce(x: torch.Tensor) -> torch.Tensor:
    """A trace calls this in place of the engine's own collective."""
    raise RuntimeError("vllm_mpk::all_reduce exists only in traces")


@torch.library.custom_op("vllm_mpk::all_gather", mutates_args=())
def all_gather(x: torch.Tensor, dim: int, ranks: int) -> torch.Tensor:
    """A trace calls this in place of the engine's own collective."""
    raise RuntimeError("vllm_mpk::all_gather exists only in traces")


all_reduce.register_fake(torch.empty_like)
all_gather.register_fake(lambda x, dim, ranks: torch.cat([x] * ranks, dim))


@rule("vllm_mpk.all_reduce")
def _all_reduce(builder: Builder, x: Any) -> Elements:
    source = builder.activation(x)
    return Elements.at(_collective(builder, source.columns, summed=True), source.index)


@rule("vllm_mpk.all_gather")
def _all_gather(builder: Builder, x: Any, dim: int, ranks: int) -> Elements:
    source = builder.token_major(x)
    own, (*leading, width) = source.columns, source.shape
    if dim not in (-1, len(leading)) or (width, ranks) != (own.size, builder.rank.count):
        raise UnsupportedError(f"unknown operator: this all-gather of {describe(x)}")
    return Elements.of(_collective(builder, own, summed=False), (*leading, ranks * width))


@pattern()
def _scaled_embedding(builder: Builder, expression: Apply) -> Elements | None:
    """Moves the scale of a sharded embedding before the all-reduce, where it can be folded."""
    if not (scaled := as_scaled(expression)):
        return None
    x, factor = scaled
    match x.columns:
        case Columns(Collective(gather=Gather(input=Columns(Embed()) as own))):
            if x.columns.size == own.size:
                piece = builder.add(Scale(own.size, own, factor))
                return Elements.at(_collective(builder, piece.whole, summed=True), x.index)
    return None


def _collective(builder: Builder, own: Columns, summed: bool) -> Collective:
    gather = builder.add(Gather(builder.rank.count * own.size, own))
    return builder.add(Collective(own.size if summed else gather.width, gather))


@lowering(Gather)
def _lower_push(node: Gather, context: Context) -> Operator:
    """The operator that makes this rank's piece writes it into every rank's copy of the node."""
    own = node.input
    producer = lower_projection(own, None, context) or lower_mixture(own, None, context)
    if not producer and own.is_whole:
        producer = lower(own.node, context)
    if not (producer and producer.body.can_push):
        raise UnsupportedError(f"unknown operator: a collective of {type(own.node).__name__}")
    output = Columns(node, context.graph.rank.index * own.size, own.size)
    return Operator(replace(producer.body, pushes=True), {**producer.operands, "output": output})


@residual_lowering()
def _lower_sum(x: Columns, residual: Columns | None, context: Context) -> Operator | None:
    outputs, scale, soft_cap = peel_scale(x)
    if not isinstance(node := outputs.node, Collective):
        return None
    # The only slice that it can take is a vocabulary without its padding.
    if not outputs.is_whole and (outputs.start or residual):
        return None
    gather, span = node.gather, node.width
    pieces = [Columns(gather, start, span) for start in range(0, gather.width, span)]
    body = AllReduce(outputs.size, len(pieces), span, gather.input.size, scale, soft_cap)
    return body.on(**dict(zip(PIECES, pieces, strict=False)), residual=residual)


@dataclass(frozen=True)
class AllReduce(Body):
    """Sums what the ranks pushed, in their order. A scale, a soft cap and a residual may follow.

    An all-reduce has a piece from each rank. An all-gather has one, with each rank's shard in it.
    """

    width: int  # The output has this many columns. It leaves out a vocabulary's padding.
    pieces: int
    span: int  # A piece has this many columns.
    shard: int  # One rank pushes this many columns.
    scale: float = 1.0
    soft_cap: float = 0.0

    operands = (*PIECES, "output", *RESIDUAL_OPERANDS)
    polls = by_columns = True

    def __post_init__(self) -> None:
        if self.shard % 8:
            raise UnsupportedError(f"a rank's {self.shard} columns are not a multiple of 8")

    def tiles(self, sms: int) -> list[Tile]:
        """Cuts as a projection does, so that each tile waits for one tile of each rank.

        The last awaits the padding too, which could otherwise land after the sentinels are reset.
        """
        *tiles, last = cut(self.width, 8, sms)
        return [*tiles, last._replace(end=self.span)]

    def reads(self, tile: Tile) -> Regions:
        return dict.fromkeys(PIECES, range(tile.begin, tile.end)) | residual_regions(tile)

    def writes(self, tile: Tile) -> Regions:
        return dict.fromkeys(OUTPUTS, range(tile.begin, min(tile.end, self.width)))

    def run(self, tile: Tile, rows: list[Row], tensors: Tensors) -> None:
        span = slice(tile.begin, min(tile.end, self.width))
        first, *others = (tensors[name][:, span].float() for name in PIECES[: self.pieces])
        y = scale_and_cap(sum(others, first), self.scale, self.soft_cap)
        store_with_residual(tensors, span, y)
