"""Paged attention for decoding, with the QK norm, RoPE and the KV write folded in."""

import math
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, ClassVar

import torch

from vllm_mpk import _C
from vllm_mpk.errors import UnsupportedError, refuse_used
from vllm_mpk.ir.builder import Builder
from vllm_mpk.ir.formats import to_fp8
from vllm_mpk.ir.graph import AttentionShape, Columns, Node, Weight
from vllm_mpk.ir.specs import AttentionSpec
from vllm_mpk.ir.values import Elements, shape_of, vector
from vllm_mpk.ops.body import EngineTensor, Operator, Regions, Row, Tensors, Tile, ceil_div
from vllm_mpk.ops.gather import peel_gather
from vllm_mpk.ops.norm import (
    find_unweighted_norm,
    norm_fields,
    peel_norm,
    peel_unweighted_norm,
    rms_norm,
)
from vllm_mpk.ops.position_scale import peel_position_scale, position_scale
from vllm_mpk.ops.registry import Context, lowering, rule
from vllm_mpk.ops.rotary import peel_rope
from vllm_mpk.ops.splits import SplitBody, head_columns
from vllm_mpk.targets.target import ATTENTION_OUTPUTS, SCRATCH_BYTES, SMALL_SCRATCH_BYTES

HEAD_SIZES = (64, 96, 128, 256, 512)
BLOCK_QUERIES = 8  # One MMA takes this many queries.


class Attend(Node):
    """Causal attention over the layer's KV cache, to which it appends the key and value."""

    query: Columns
    key: Columns
    value: Columns
    head_size: int
    spec: AttentionSpec
    sinks: Weight | None  # They have moved here from the spec, since a node holds no tensor.
    appends: bool  # Otherwise an earlier layer has, which was given the same cache, key and value.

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
    forms = spec.scale, spec.window, spec.soft_cap, spec.sees_later_queries
    return _opaque(query, key, value, spec.sinks, spec.layer, *forms)


@torch.library.custom_op("vllm_mpk::attention", mutates_args=())
def _opaque(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    sinks: torch.Tensor | None,
    layer: str,
    scale: float,
    window: int,
    soft_cap: float,
    sees_later_queries: bool,
) -> torch.Tensor:
    raise RuntimeError("vllm_mpk::attention exists only in traces")


_opaque.register_fake(lambda query, *_: query.new_empty(query.shape))


@rule("vllm_mpk.attention")
def _attention(
    builder: Builder, q: Any, k: Any, v: Any, sinks: Any, layer: str, *forms: Any
) -> Elements:
    names = "scale", "window", "soft_cap", "sees_later_queries"
    fields = dict(zip(names, forms, strict=True))
    if sinks is not None:
        fields["sinks"] = builder.weights[vector(sinks).name]
    spec = AttentionSpec(name=f"attention layer {layer}", layer=layer, **fields)
    return Elements.of(attend(builder, q, k, v, spec), shape_of(q))


def attend(builder: Builder, query: Any, key: Any, value: Any, spec: AttentionSpec) -> Attend:
    """An engine whose attention is opaque already calls this from its own rule."""
    require_supported(spec)
    value = find_unweighted_norm(builder, value) or value
    q, k, v = (builder.token_major(x).columns for x in (query, key, value))
    if k.size != v.size:
        raise UnsupportedError(f"{spec.name} has keys and values of different sizes")
    head_size, sinks = shape_of(query)[-1], None
    owner = builder.shared.setdefault((Attend, spec.layer, k, v), spec)
    if owner is not spec and (owner.window != spec.window or spec.sinks is not None):
        raise UnsupportedError(f"{spec.name} shares a KV cache, but has another window or sinks")
    if spec.sinks is not None:
        sinks = Weight(f"{spec.layer}:sinks", 0, q.size // head_size)
        if spec.sinks.shape != (sinks.size,):
            raise UnsupportedError(
                f"{spec.name} has sinks of shape {list(spec.sinks.shape)} for {sinks.size} heads"
            )
        builder.weights[sinks.name] = spec.sinks.detach().as_subclass(torch.Tensor)
    fields = head_size, replace(spec, sinks=None), sinks, owner is spec
    return builder.add(Attend(q.size, q, k, v, *fields))


@lowering(Attend)
def _lower(node: Attend, context: Context) -> Operator:
    spec, size = node.spec, node.head_size
    query, position_beta, position_period = peel_position_scale(node.query)
    query, angles, is_interleaved = peel_rope(query, size)
    key, *key_rope = peel_rope(node.key, size)
    if key_rope != [angles, is_interleaved]:
        raise UnsupportedError(f"{spec.name} rotates queries and keys differently")
    (raw_query, query_norm), (raw_key, key_norm) = peel_norm(query, size), peel_norm(key, size)
    if query_norm and key_norm and norm_fields(query_norm) == norm_fields(key_norm):
        query, key = raw_query, raw_key
    else:
        query_norm = key_norm = None
    query, query_pitch = peel_gather(query, size)
    value, value_epsilon = peel_unweighted_norm(node.value, size)
    key_scale, value_scale = context.graph.kv_scales.get(spec.layer, (None, None))
    body = Attention(
        heads=node.width // size,
        group_size=node.query.size // node.key.size,
        head_size=size,
        window=spec.window,
        scale=spec.scale,
        query_pitch=query_pitch,
        soft_cap=float(spec.soft_cap),
        rotary_width=angles.width if angles else 0,
        is_interleaved=is_interleaved,
        position_beta=position_beta,
        position_period=position_period,
        max_queries=1 if context.graph.prefills else context.graph.max_queries,
        sees_later_queries=spec.sees_later_queries,
        has_sinks=node.sinks is not None,
        appends=node.appends,
        norms_values=value_epsilon is not None,
        value_epsilon=value_epsilon or 0.0,
        has_own_block_size=context.graph.has_own_block_sizes,
        max_outputs=context.target.attention_outputs,
        **norm_fields(query_norm),
    )
    has_own_blocks = context.graph.has_own_block_tables
    return body.on(
        query=query,
        key=key,
        value=value,
        query_norm=query_norm.weight if query_norm else None,
        key_norm=key_norm.weight if key_norm else None,
        rotary=angles.whole if angles else None,
        key_cache=EngineTensor(spec.layer, "keys"),
        value_cache=EngineTensor(spec.layer, "values"),
        key_scale=key_scale,
        value_scale=value_scale,
        block_table=EngineTensor(spec.layer, "block_table") if has_own_blocks else None,
        **({"sinks": node.sinks} if node.sinks else {}),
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
    is_interleaved: bool = False
    position_beta: float = 0.0  # Unless this is 0, queries are scaled by their position.
    position_period: int = 0
    norm_offset: float = 0.0
    epsilon: float = 0.0
    max_queries: int = 1
    sees_later_queries: bool = False
    has_sinks: bool = False
    query_pitch: int = 0  # The queries of two heads are this far apart, or side by side if it is 0.
    gate_pitch: int = 0  # Unless this is 0, the sigmoid of a gate multiplies each result.
    appends: bool = True
    norms_values: bool = False  # That RMS norm has no weight.
    value_epsilon: float = 0.0
    has_own_block_size: bool = False  # Its table then has a third axis, with that stride.
    max_outputs: int = ATTENTION_OUTPUTS  # A warp's registers hold so many.

    follows_store: ClassVar[bool] = False  # The cache already holds the step's keys and values.
    polls = pooled = True
    strided = ("key_scale", "value_scale", "block_table", "sinks")
    weight_dtypes = MappingProxyType({"key_scale": torch.float32, "value_scale": torch.float32})

    def __post_init__(self) -> None:
        if self.head_size not in HEAD_SIZES:
            raise UnsupportedError(f"head size {self.head_size} is not one of {HEAD_SIZES}")
        if self.max_queries > _C.MAX_ROWS or not self.epilogue_queries:
            raise UnsupportedError(
                f"{self.max_queries} tokens a request are too many for head size {self.head_size}"
            )

    @property
    def operands(self) -> tuple[str, ...]:
        """Every task pays for the widest body's slots, so only a model with sinks has theirs."""
        return (
            *("query", "key", "value", "query_norm", "key_norm", "rotary"),
            *("key_cache", "value_cache", "key_scale", "value_scale", "output", "block_table"),
            *(("sinks",) if self.has_sinks else ()),
            *(("gate",) if self.gate_pitch else ()),
        )

    def constants(self) -> dict[str, float]:
        derived = ("tile_heads", "group_rows", "epilogue_queries", "follows_store")
        return {**super().constants(), **{name: getattr(self, name) for name in derived}}

    @property
    def group_rows(self) -> int:
        """This many of a request's rows can share one read of its KV."""
        queries = max(self.max_outputs // (128 * ceil_div(self.head_size, 128)), BLOCK_QUERIES)
        return min(self.max_queries, queries // self.tile_heads)

    @property
    def epilogue_queries(self) -> int:
        """The epilogue takes as many as fit in the scratch space of csrc/attention/append.cuh."""
        size = self.head_size
        queries = BLOCK_QUERIES * ceil_div(self.group_rows * self.tile_heads, BLOCK_QUERIES)
        rest = queries * (2 * (size + 8) + 4) + self.max_queries * (4 * size + 16)
        room = (SCRATCH_BYTES - rest) // (_C.WORKER_WARPS * 4 * (size + 4))
        return next((count for count in (8, 4, 2, 1) if count <= room), 0)

    def fits_small_scratch(self) -> bool:
        """In csrc/attention/decode.cuh, each warp has a softmax for each head, and a query."""
        warp_bytes = self.tile_heads * 4 * (self.head_size + 4) + 2 * (self.head_size + 8)
        return _C.WORKER_WARPS * warp_bytes <= SMALL_SCRATCH_BYTES

    def tiles(self, sms: int) -> list[Tile]:
        return self.dealt_tiles(sms, _C.MAX_ROWS * self.max_splits)

    def reads(self, tile: Tile) -> Regions:
        first = tile.begin // self.group_size * self.head_size
        kv = range(first, first + self.head_size)
        query, gate = (
            range(tile.begin * pitch, (tile.end - 1) * pitch + self.head_size)
            for pitch in (self.query_pitch or self.head_size, self.gate_pitch)
        )
        rotary = range(self.rotary_width)
        return {"query": query, "key": kv, "value": kv, "rotary": rotary, "gate": gate}

    def weight_rows(self, tile: Tile) -> dict[str, range]:
        kv_head = tile.begin // self.group_size
        scales = dict.fromkeys(("key_scale", "value_scale"), range(kv_head, kv_head + 1))
        return {**scales, "sinks": range(tile.begin, tile.end)}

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
            row = rows[index]
            seen = (
                [*positions, row.past] if split == 0 else [*positions]
            )  # Its own is in the first.
            if self.sees_later_queries and split == len(splits[index]) - 1:
                seen += range(row.past + 1, row.past + 1 + row.later)
            output, log_sum = self._attend(tile, index, row, seen, tensors)
            if split == 0 and self.has_sinks:  # A sink counts once, however many splits there are.
                with_sink = log_sum.logaddexp(tensors["sinks"][tile.begin : tile.end].float())
                output, log_sum = output * (log_sum - with_sink).exp()[:, None], with_sink
            if self.appends and split == 0 and row.slot >= 0 and tile.begin % self.group_size == 0:
                self.append(tile.begin // self.group_size, index, row, tensors)
            if self.gate_pitch:  # The merge is linear, so each split may be gated on its own.
                gates = tensors["gate"][index].unfold(0, self.head_size, self.gate_pitch)
                output = output * gates[tile.begin : tile.end].float().sigmoid()
            heads = tensors["output"][index].view(self.heads, self.max_splits, -1)
            result = heads[tile.begin : tile.end, split]
            result[:, : self.head_size] = output
            if self.max_splits > 1:
                result[:, self.head_size] = log_sum / math.log(2)

    def cached_length(self, row: Row) -> int:
        """The row reads so many positions from the cache, and the rest from the activations."""
        return row.past - row.earlier

    def _attend(
        self, tile: Tile, index: int, row: Row, seen: list[int], tensors: Tensors
    ) -> tuple[torch.Tensor, torch.Tensor]:
        kv_head, cached = tile.begin // self.group_size, self.cached_length(row)
        query = self._heads("query", index, tensors)[tile.begin : tile.end]
        if self.position_beta:
            query = query * position_scale(row.position, self.position_beta, self.position_period)
        block_size = tensors["key_cache"].shape[2]
        past = torch.tensor([x for x in seen if x < cached], dtype=torch.long)
        at = (_blocks(row, tensors)[past // block_size], kv_head, past % block_size)
        new = [self._new_kv(kv_head, index + x - row.past, tensors) for x in seen if x >= cached]
        keys, values = (
            torch.cat([tensors[name][at].float(), *(pair[half][None].float() for pair in new)])
            for half, name in enumerate(("key_cache", "value_cache"))
        )
        key_scale, value_scale = (
            tensors[name][kv_head] if name in tensors else 1
            for name in ("key_scale", "value_scale")
        )
        scores = query.float() @ keys.T * (key_scale * self.scale)
        if self.soft_cap:
            scores = self.soft_cap * (scores / self.soft_cap).tanh()
        return scores.softmax(-1) @ values * value_scale, scores.logsumexp(-1)

    def _new_kv(self, kv_head: int, index: int, tensors: Tensors) -> list[torch.Tensor]:
        """Returns a row's key and value, as the cache stores them."""
        value = tensors["value"][index].view(-1, self.head_size)[kv_head]
        if self.norms_values:
            value = torch.rms_norm(value.float(), value.shape, eps=self.value_epsilon).to(value)
        pair = {"key_scale": self._heads("key", index, tensors)[kv_head], "value_scale": value}
        return [
            to_fp8(x.float() / tensors[scale][kv_head]) if scale in tensors else x
            for scale, x in pair.items()
        ]

    def append(self, kv_head: int, index: int, row: Row, tensors: Tensors) -> None:
        keys, values = tensors["key_cache"], tensors["value_cache"]
        block, offset = divmod(row.slot, block_size := keys.shape[2])
        if "block_table" in tensors:
            page, offset = divmod(row.past, block_size)
            block = int(_blocks(row, tensors)[page])
        slot = block, kv_head, offset
        keys[slot], values[slot] = self._new_kv(kv_head, index, tensors)

    def _heads(self, name: str, index: int, tensors: Tensors) -> torch.Tensor:
        """Returns a row's queries or keys, after their norm and RoPE."""
        pitch = self.query_pitch if name == "query" else 0
        x = tensors[name][index].unfold(0, self.head_size, pitch or self.head_size).float()
        if f"{name}_norm" in tensors:
            x = rms_norm(x, tensors[f"{name}_norm"], self.norm_offset, self.epsilon)
        if "rotary" in tensors:
            shape, axis = ((-1, 2), 2) if self.is_interleaved else ((2, -1), 1)
            first, second = x[:, : self.rotary_width].unflatten(1, shape).unbind(axis)
            cos, sin = tensors["rotary"][index].chunk(2)
            rotated = first * cos - second * sin, second * cos + first * sin
            x = torch.cat([torch.stack(rotated, axis).flatten(1), x[:, self.rotary_width :]], -1)
        return x.to(tensors[name].dtype)


def _blocks(row: Row, tensors: Tensors) -> torch.Tensor:
    if "block_table" not in tensors:
        return row.blocks
    return tensors["block_table"][row.request].flatten().long()
