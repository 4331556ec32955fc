"""Paged attention for decoding, with the QK norm, RoPE and the KV write folded in."""

import math
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import torch

from vllm_mpk import _C
from vllm_mpk.errors import UnsupportedError, refuse_used
from vllm_mpk.ir.builder import Builder
from vllm_mpk.ir.formats import to_fp8
from vllm_mpk.ir.graph import AttentionShape, Columns, Node
from vllm_mpk.ir.specs import AttentionSpec
from vllm_mpk.ir.values import Elements, shape_of
from vllm_mpk.ops.body import EngineTensor, Operator, Regions, Row, Tensors, Tile
from vllm_mpk.ops.norm import norm_fields, peel_norm, rms_norm
from vllm_mpk.ops.registry import Context, lowering, rule
from vllm_mpk.ops.rotary import peel_rope
from vllm_mpk.ops.splits import SplitBody, head_columns

HEAD_SIZES = (64, 96, 128, 256)


class Attend(Node):
    """Causal attention over the layer's KV cache, to which it appends the key and value."""

    query: Columns
    key: Columns
    value: Columns
    head_size: int
    spec: AttentionSpec

    @property
    def attention(self) -> AttentionShape:
        heads, kv_heads = self.query.size // self.head_size, self.key.size // self.head_size
        return AttentionShape(self.spec.layer, heads, kv_heads, self.head_size, self.spec.window)


def require_supported(spec: AttentionSpec) -> None:
    """This is the one list of the forms of attention that are refused, for every engine."""
    features = {
        "cross-attention": spec.is_cross_attention,
        "a mask of its own (only is_causal=True is known)": spec.has_mask,
        "attention that is not causal": not spec.is_causal,
        "chunked attention": spec.is_chunked,
        "an anchored window": spec.has_anchored_window,
        "ALiBi": spec.has_alibi,
        "attention sinks": spec.has_sinks,
        "a temperature on attention": spec.has_temperature,
        f"a cap by {spec.soft_cap_function}": spec.soft_cap_function != "tanh",
        "another layer's KV cache": spec.shares_kv,
        "dropout (call model.eval())": spec.has_dropout,
    }
    refuse_used(spec.name, {**features, **spec.engine_options})


def attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, spec: AttentionSpec
) -> torch.Tensor:
    """A trace calls this in place of a model's own, on [..., tokens, heads, head size]."""
    require_supported(spec)
    return _opaque(query, key, value, spec.layer, spec.scale, spec.window, spec.soft_cap)


@torch.library.custom_op("vllm_mpk::attention", mutates_args=())
def _opaque(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    layer: str,
    scale: float,
    window: int,
    soft_cap: float,
) -> torch.Tensor:
    raise RuntimeError("vllm_mpk::attention exists only in traces")


_opaque.register_fake(lambda query, *_: query.new_empty(query.shape))


@rule("vllm_mpk.attention")
def _attention(
    builder: Builder, q: Any, k: Any, v: Any, layer: str, scale: float, window: int, cap: float
) -> Elements:
    name = f"attention layer {layer}"
    spec = AttentionSpec(name=name, layer=layer, scale=scale, window=window, soft_cap=cap)
    return Elements.of(attend(builder, q, k, v, spec), shape_of(q))


def attend(builder: Builder, query: Any, key: Any, value: Any, spec: AttentionSpec) -> Attend:
    """An engine whose attention is opaque already calls this from its own rule."""
    require_supported(spec)
    q, k, v = (builder.token_major(x).columns for x in (query, key, value))
    if k.size != v.size:
        raise UnsupportedError(f"{spec.name} has keys and values of different sizes")
    return builder.add(Attend(q.size, q, k, v, shape_of(query)[-1], spec))


@lowering(Attend)
def _lower(node: Attend, context: Context) -> Operator:
    spec, size = node.spec, node.head_size
    (query, angles), (key, key_angles) = peel_rope(node.query, size), peel_rope(node.key, size)
    if angles is not key_angles:
        raise UnsupportedError(f"{spec.name} rotates queries and keys differently")
    (raw_query, query_norm), (raw_key, key_norm) = peel_norm(query, size), peel_norm(key, size)
    if query_norm and key_norm and norm_fields(query_norm) == norm_fields(key_norm):
        query, key = raw_query, raw_key
    else:
        query_norm = key_norm = None
    key_scale, value_scale = context.graph.kv_scales.get(spec.layer, (None, None))
    body = Attention(
        heads=node.width // size,
        group_size=node.query.size // node.key.size,
        head_size=size,
        window=spec.window,
        scale=spec.scale,
        soft_cap=float(spec.soft_cap),
        rotary_width=angles.width if angles else 0,
        **norm_fields(query_norm),
    )
    # An engine keeps layers with different windows in different blocks.
    has_own_blocks = context.graph.has_several_windows
    return body.on(
        query=query,
        key=key,
        value=node.value,
        query_norm=query_norm.weight if query_norm else None,
        key_norm=key_norm.weight if key_norm else None,
        rotary=angles.whole if angles else None,
        key_cache=EngineTensor(spec.layer, "keys"),
        value_cache=EngineTensor(spec.layer, "values"),
        key_scale=key_scale,
        value_scale=value_scale,
        block_table=EngineTensor(spec.layer, "block_table") if has_own_blocks else None,
    )


@dataclass(frozen=True, kw_only=True)
class Attention(SplitBody):
    """Attends over the paged KV cache. A tile is a range of query heads.

    With more than one split (flash-decoding), the output holds partial results, for `Merge`.
    With scales, the cache is FP8. The new token then sees its own key and value as later ones will.
    """

    scale: float
    soft_cap: float = 0.0
    rotary_width: int = 0
    norm_offset: float = 0.0
    epsilon: float = 0.0

    operands = (
        *("query", "key", "value", "query_norm", "key_norm", "rotary"),
        *("key_cache", "value_cache", "key_scale", "value_scale", "output", "block_table"),
    )
    polls = pooled = True
    strided = ("key_scale", "value_scale", "block_table")
    weight_dtypes = MappingProxyType({"key_scale": torch.float32, "value_scale": torch.float32})

    def __post_init__(self) -> None:
        if self.head_size not in HEAD_SIZES:
            raise UnsupportedError(f"head size {self.head_size} is not one of {HEAD_SIZES}")

    def tiles(self, sms: int) -> list[Tile]:
        return self.dealt_tiles(sms, _C.MAX_ROWS * self.max_splits)

    def reads(self, tile: Tile) -> Regions:
        first = tile.begin // self.group_size * self.head_size
        kv = range(first, first + self.head_size)
        query = head_columns(tile, self.head_size)
        return {"query": query, "key": kv, "value": kv, "rotary": range(self.rotary_width)}

    def weight_rows(self, tile: Tile) -> dict[str, range]:
        kv_head = tile.begin // self.group_size
        return dict.fromkeys(("key_scale", "value_scale"), range(kv_head, kv_head + 1))

    def writes(self, tile: Tile) -> Regions:
        per_head = self.head_size if self.max_splits == 1 else self.partials_per_head
        return {"output": head_columns(tile, per_head)}

    def ragged_items(self, rows: list[Row]) -> int:
        splits = [self.splits(row.past) for row in rows]
        spans = [len(first) for first, *_ in splits]
        return sum(map(len, splits)) if max(spans) > min(spans) + self.slice_positions else 0

    def run(self, tile: Tile, rows: list[Row], tensors: Tensors) -> None:
        splits = dict(enumerate(self.splits(row.past) for row in rows))
        longest_first = sorted(splits, key=lambda index: -len(splits[index][0]))
        items = [(index, *split) for index in longest_first for split in enumerate(splits[index])]
        for index, split, positions in items[tile.part :: tile.parts]:
            output, log_sum = self._attend(tile, index, rows[index], split, positions, tensors)
            heads = tensors["output"][index].view(self.heads, self.max_splits, -1)
            result = heads[tile.begin : tile.end, split]
            result[:, : self.head_size] = output
            if self.max_splits > 1:
                result[:, self.head_size] = log_sum / math.log(2)

    def _attend(
        self, tile: Tile, index: int, row: Row, split: int, positions: range, tensors: Tensors
    ) -> tuple[torch.Tensor, torch.Tensor]:
        kv_head = tile.begin // self.group_size
        query = self._heads("query", index, tensors)[tile.begin : tile.end]
        key_cache, value_cache = tensors["key_cache"], tensors["value_cache"]
        block_size = key_cache.shape[2]
        past = torch.arange(positions.start, positions.stop)
        blocks = tensors["block_table"][index].long() if "block_table" in tensors else row.blocks
        at = (blocks[past // block_size], kv_head, past % block_size)
        keys, values = key_cache[at].float(), value_cache[at].float()
        key_scale, value_scale = (
            tensors[name][kv_head] if name in tensors else 1
            for name in ("key_scale", "value_scale")
        )
        if split == 0:  # The new token belongs to the first split.
            key = self._heads("key", index, tensors)[kv_head]
            value = tensors["value"][index].view(-1, self.head_size)[kv_head]
            if "key_scale" in tensors:
                key, value = to_fp8(key.float() / key_scale), to_fp8(value.float() / value_scale)
            keys = torch.cat([keys, key[None].float()])
            values = torch.cat([values, value[None].float()])
            if row.slot >= 0 and tile.begin % self.group_size == 0:
                has_own = "block_table" in tensors
                block = int(blocks[row.past // block_size]) if has_own else row.slot // block_size
                slot = (block, kv_head, row.slot % block_size)
                key_cache[slot], value_cache[slot] = key, value
        scores = query.float() @ keys.T * (key_scale * self.scale)
        if self.soft_cap:
            scores = self.soft_cap * (scores / self.soft_cap).tanh()
        return scores.softmax(-1) @ values * value_scale, scores.logsumexp(-1)

    def _heads(self, name: str, index: int, tensors: Tensors) -> torch.Tensor:
        """Returns a row's queries or keys, after their norm and RoPE."""
        x = tensors[name][index].view(-1, self.head_size).float()
        if f"{name}_norm" in tensors:
            x = rms_norm(x, tensors[f"{name}_norm"], self.norm_offset, self.epsilon)
        if "rotary" in tensors:
            first, second = x[:, : self.rotary_width].chunk(2, -1)
            cos, sin = tensors["rotary"][index].chunk(2)
            rotated = first * cos - second * sin, second * cos + first * sin
            x = torch.cat([*rotated, x[:, self.rotary_width :]], -1)
        return x.to(tensors[name].dtype)
