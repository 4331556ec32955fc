"""Attention for steps with prompt tokens, which the `prefill` pass puts in `Attention`'s place."""

from dataclasses import dataclass, fields, replace

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ops.attention import Attention
from vllm_mpk.ops.body import Regions, Row, Tile

GROUP_ROWS = (32, 16, 8, 4, 2)


@dataclass(frozen=True, kw_only=True)
class PrefillAttention(Attention):
    """Reads a row's whole past from the cache, once `StoreKv` has put the step's own keys there.

    That past may include what another request stores in this very step, since an engine shares a
    prefix's blocks as soon as it has scheduled them. `max_queries` limits only a group's rows.
    """

    polls = False  # The loader waits for the store, and can wait only for a counted event.
    follows_store = True

    @staticmethod
    def like(body: Attention) -> "PrefillAttention":
        """Makes the groups as large as the registers and the scratch space allow."""
        settings = {x.name: getattr(body, x.name) for x in fields(body)}
        lone = PrefillAttention(**{**settings, "appends": False})
        for rows in GROUP_ROWS:
            try:
                if (grouped := replace(lone, max_queries=rows)).group_rows == rows:
                    return grouped
            except UnsupportedError:
                continue
        return lone

    @property
    def operands(self) -> tuple[str, ...]:
        return *super().operands, "stored"

    def reads(self, tile: Tile) -> Regions:
        kv_head = tile.begin // self.group_size
        return {**super().reads(tile), "stored": range(kv_head, kv_head + 1)}

    def cached_length(self, row: Row) -> int:
        return row.past
