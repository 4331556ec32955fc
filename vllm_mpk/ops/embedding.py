"""The embedding look-up, of a whole table or of one rank's shard of it."""

from dataclasses import dataclass
from typing import Any

import torch

from vllm_mpk.ir.builder import Builder
from vllm_mpk.ir.graph import Node, Weight
from vllm_mpk.ir.values import Elements, StepInput, matrix, require_input
from vllm_mpk.ops.body import Body, Operator, Regions, Row, Tensors, Tile, cut
from vllm_mpk.ops.elementwise import Scale
from vllm_mpk.ops.registry import Context, lowering, rule


class Embed(Node):
    table: Weight
    first: int | None  # A rank's shard starts at this token. Other shards' tokens give zeros.


@torch.library.custom_op("vllm_mpk::embed_shard", mutates_args=())
def embed_shard(table: torch.Tensor, ids: torch.Tensor, first: int) -> torch.Tensor:
    """A trace calls this for a table that holds the tokens from `first` on."""
    raise RuntimeError("vllm_mpk::embed_shard exists only in traces")


embed_shard.register_fake(lambda table, ids, first: table.new_empty(*ids.shape, table.shape[1]))


@rule("vllm_mpk.embed_shard")
def _embed(builder: Builder, table: Any, ids: Any, first: int | None) -> Elements:
    require_input(ids, StepInput.TOKEN_IDS)
    weight = matrix(table, transposed=False)
    node = builder.add(Embed(builder.weights[weight.name].shape[1], weight, first))
    return Elements.of(node, (*ids.index.shape, node.width))


@rule("aten.embedding")
def _embed_whole(builder: Builder, table: Any, ids: Any, padding_row: int = -1) -> Elements:
    """The padding row matters only to gradients."""
    return _embed(builder, table, ids, None)


@lowering(Embed)
def _lower(node: Embed, context: Context) -> Operator:
    return _embedding(node)


@lowering(Scale)
def _lower_scaled(node: Scale, context: Context) -> Operator | None:
    embed, factor, graph = node.input.node, node.factor, context.graph
    if not (isinstance(embed, Embed) and node.input.is_whole):
        return None
    if not isinstance(factor, Weight):
        return _embedding(embed, scale=factor)
    has_own_dtype = graph.weights[factor.name].dtype != graph.dtype
    return None if has_own_dtype else _embedding(embed, factor=factor)


def _embedding(node: Embed, scale: float = 1.0, factor: Weight | None = None) -> Operator:
    shard = (0, 0) if node.first is None else (node.first, node.table.size)
    return Embedding(node.width, scale, *shard).on(table=node.table, factor=factor)


@dataclass(frozen=True)
class Embedding(Body):
    """Copies each token's row of the table, times a constant or a weight of one element.

    A rank may hold only `shard` tokens from `first` on. The others give zeros.
    """

    width: int
    scale: float
    first: int = 0
    shard: int = 0  # It is 0 for the whole table.

    operands = ("table", "output", "factor")
    can_push = takes_wide_steps = True

    def constants(self) -> dict[str, float]:
        return {"scale": self.scale, "shard": self.shard, "pushes": self.pushes}

    def arguments(self) -> tuple[int, float]:
        return self.first, 0.0

    def cost(self) -> int:
        return 2 * self.width

    def tiles(self, sms: int) -> list[Tile]:
        return cut(self.width, 256, sms)

    def reads(self, tile: Tile) -> Regions:
        return {}

    def run(self, tile: Tile, rows: list[Row], tensors: Tensors) -> None:
        span = slice(tile.begin, tile.end)
        scale = tensors["factor"].float() if "factor" in tensors else self.scale
        for row, output in zip(rows, tensors["output"], strict=True):
            entry = row.token - self.first
            is_held = not self.shard or 0 <= entry < self.shard
            output[span] = tensors["table"][entry, span].float() * scale if is_held else 0
