"""Writes keys and values to a layer's KV cache, and attends to nothing.

A DFlash drafter makes its context in this way, from the target's hidden states. A step with prompt
tokens stores them before it attends.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from vllm_mpk import _C
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.builder import Builder
from vllm_mpk.ir.graph import Columns, Node
from vllm_mpk.ir.values import shape_of
from vllm_mpk.ops.attention import Attention
from vllm_mpk.ops.body import Body, EngineTensor, Operator, Regions, Row, Tensors, Tile
from vllm_mpk.ops.concat import peel_join
from vllm_mpk.ops.norm import norm_fields, peel_norm
from vllm_mpk.ops.registry import Context, lowering, rule
from vllm_mpk.ops.rotary import peel_rope


class Store(Node):
    """It has no columns. Only a later pass can attend to what it stores."""

    key: Columns
    value: Columns
    head_size: int
    layer: str

    has_effect = True


@torch.library.custom_op("vllm_mpk::store_kv", mutates_args=())
def store_kv(key: torch.Tensor, value: torch.Tensor, layer: str) -> None:
    """A trace calls this on [tokens, heads, head size], to store them at the tokens' positions."""
    raise RuntimeError("vllm_mpk::store_kv exists only in traces")


store_kv.register_fake(lambda key, value, layer: None)


@rule("vllm_mpk.store_kv")
def _store(builder: Builder, key: Any, value: Any, layer: str) -> None:
    keys, values = (peel_join(builder.token_major(x).columns) for x in (key, value))
    if keys.size != values.size:
        raise UnsupportedError(f"{layer} has keys and values of different sizes")
    builder.add(Store(0, keys, values, shape_of(key)[-1], layer))


@lowering(Store)
def _lower(node: Store, context: Context) -> Operator:
    key, angles, is_interleaved = peel_rope(node.key, node.head_size)
    key, norm = peel_norm(key, node.head_size)
    key_scale, value_scale = context.graph.kv_scales.get(node.layer, (None, None))
    like = Attention(
        heads=key.size // node.head_size,
        group_size=1,
        head_size=node.head_size,
        scale=1.0,
        rotary_width=angles.width if angles else 0,
        is_interleaved=is_interleaved,
        has_own_block_size=context.graph.has_own_block_sizes,
        **norm_fields(norm),
    )
    return StoreKv(like).on(
        key=peel_join(key),
        value=node.value,
        key_norm=norm.weight if norm else None,
        rotary=angles.whole if angles else None,
        key_cache=EngineTensor(node.layer, "keys"),
        value_cache=EngineTensor(node.layer, "values"),
        key_scale=key_scale,
        value_scale=value_scale,
        block_table=EngineTensor(node.layer, "block_table"),
    )


@dataclass(frozen=True)
class StoreKv(Body):
    """Stores the same bits as the attention `like` would. A tile is one KV head."""

    like: Attention
    # Attention then waits for its output, and a tile's parts share the rows to shorten that wait.
    precedes_attention: bool = False

    polls = has_parts = takes_wide_steps = True
    strided = Attention.strided

    @property
    def operands(self) -> tuple[str, ...]:
        return (
            *("key", "value", "key_norm", "rotary"),
            *("key_cache", "value_cache", "key_scale", "value_scale", "block_table"),
            *(("output",) if self.precedes_attention else ()),
        )

    @property
    def weight_dtypes(self) -> Mapping[str, torch.dtype]:
        return self.like.weight_dtypes

    def constants(self) -> dict[str, float]:
        return {**self.like.constants(), "precedes_attention": self.precedes_attention}

    def tiles(self, sms: int) -> list[Tile]:
        heads = self.like.heads
        parts = max(1, sms // heads) if self.precedes_attention else 1
        return [Tile(head, head + 1, part, parts) for part in range(parts) for head in range(heads)]

    def reads(self, tile: Tile) -> Regions:
        return self.like.reads(tile)

    def weight_rows(self, tile: Tile) -> dict[str, range]:
        return self.like.weight_rows(tile)

    def run(self, tile: Tile, rows: list[Row], tensors: Tensors) -> None:
        for index, row in enumerate(rows):
            if row.slot >= 0 and index // _C.WORKER_WARPS % tile.parts == tile.part:
                self.like.append(tile.begin, index, row, tensors)
