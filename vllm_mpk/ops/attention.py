import math
from dataclasses import dataclass

import torch

from vllm_mpk import _C
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ops.body import Regions, Row, Tensors, Tile, rms_norm
from vllm_mpk.ops.splits import SplitBody, head_columns

HEAD_SIZES = (64, 96, 128, 256)


@dataclass(frozen=True, kw_only=True)
class Attention(SplitBody):
    """Paged attention with its QK norm, RoPE and KV write. A tile is a range of query heads.

    With more than one split the output holds partial results, for `Merge`.
    """

    scale: float
    soft_cap: float = 0.0
    rotary_width: int = 0
    norm_offset: float = 0.0
    epsilon: float = 0.0

    operands = (
        *("query", "key", "value", "query_norm", "key_norm", "rotary"),
        *("key_cache", "value_cache", "output", "block_table"),
    )
    polls = pooled = True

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

    def writes(self, tile: Tile) -> Regions:
        per_head = self.head_size if self.max_splits == 1 else self.partials_per_head
        return {"output": head_columns(tile, per_head)}

    def ragged_items(self, rows: list[Row]) -> int:
        splits = [self.splits(row.past) for row in rows]
        spans = [len(first) for first, *_ in splits]
        return sum(map(len, splits)) if max(spans) > min(spans) + self.stage_positions else 0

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
        keys, values = key_cache[at], value_cache[at]
        if split == 0:  # the new token belongs to the first split
            key = self._heads("key", index, tensors)[kv_head]
            value = tensors["value"][index].view(-1, self.head_size)[kv_head]
            keys, values = torch.cat([keys, key[None]]), torch.cat([values, value[None]])
            if row.slot >= 0 and tile.begin % self.group_size == 0:
                has_own = "block_table" in tensors
                block = int(blocks[row.past // block_size]) if has_own else row.slot // block_size
                slot = (block, kv_head, row.slot % block_size)
                key_cache[slot], value_cache[slot] = key, value
        scores = query.float() @ keys.float().T * self.scale
        if self.soft_cap:
            scores = self.soft_cap * (scores / self.soft_cap).tanh()
        return scores.softmax(-1) @ values.float(), scores.logsumexp(-1)

    def _heads(self, name: str, index: int, tensors: Tensors) -> torch.Tensor:
        """A row's queries or keys after their norm and RoPE."""
        x = tensors[name][index].view(-1, self.head_size).float()
        if f"{name}_norm" in tensors:
            x = rms_norm(x, tensors[f"{name}_norm"], self.norm_offset, self.epsilon)
        if "rotary" in tensors:
            first, second = x[:, : self.rotary_width].chunk(2, -1)
            cos, sin = tensors["rotary"][index].chunk(2)
            turned = first * cos - second * sin, second * cos + first * sin
            x = torch.cat([*turned, x[:, self.rotary_width :]], -1)
        return x.to(tensors[name].dtype)
