"""The paged KV cache of `generate`. Calls share it, and it grows as their tokens come."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from vllm_mpk.engines.pytorch.models import KeysAndValues
from vllm_mpk.ir.graph import Graph
from vllm_mpk.runtime.decoder import LayerCache
from vllm_mpk.runtime.executor import StepInputs

BLOCK_SIZE = 64
NULL_BLOCK = 0  # It pads block tables, and takes the KV of a prompt's padding.

BlockTable = NDArray[np.int32]


def blocks_for(positions: int) -> int:
    return -(-positions // BLOCK_SIZE)


class PagedCache:
    def __init__(self, graph: Graph) -> None:
        self._dtype, self._device = graph.dtype, graph.device
        self._shapes = {x.layer: (x.kv_heads, BLOCK_SIZE, x.head_size) for x in graph.attentions}
        self.layers: dict[str, LayerCache] = {}
        self.inputs = StepInputs.empty(1, graph.device)
        self.size = 1  # It counts blocks, and the null block is among them.
        self.free: list[int] = []

    @torch.inference_mode(False)  # A later call may be outside that mode.
    def grow(self, blocks: int) -> None:
        """Adds free blocks. It moves one layer at a time, so two whole caches never coexist.

        If memory runs out, some layers are larger than they need be, and nothing is lost.
        """
        size = self.size + blocks
        for name, shape in self._shapes.items():
            new = torch.empty((2, size, *shape), dtype=self._dtype, device=self._device)
            if name in self.layers:
                new[0, : self.size] = self.layers[name].keys[: self.size]
                new[1, : self.size] = self.layers[name].values[: self.size]
            self.layers[name] = LayerCache(new[0], new[1])
        self.inputs = StepInputs.empty(size, self._device)
        self.free += range(self.size, size)
        self.size = size

    def write(self, table: BlockTable, kv: KeysAndValues) -> None:
        """Stores the KV of each row's first positions. A single row of KV serves every row."""
        positions = torch.arange(next(iter(kv.values()))[0].shape[2])
        blocks = torch.from_numpy(table)[:, positions // BLOCK_SIZE].to(self._device, torch.int64)
        offsets = (positions % BLOCK_SIZE).to(self._device)
        for name, halves in kv.items():
            for cached, half in zip(self.layers[name][:2], halves, strict=True):
                cached[blocks, :, offsets] = half.transpose(1, 2).to(self._dtype)

    def stage(self, table: BlockTable, tokens: Sequence[int], pasts: Sequence[int]) -> None:
        """Makes these rows the next step's, each with its token and the length of its past."""
        positions = np.array(pasts)
        blocks = table[np.arange(len(table)), positions // BLOCK_SIZE].astype(np.int64)
        slots = blocks * BLOCK_SIZE + positions % BLOCK_SIZE
        columns = np.array(tokens), positions, positions + 1, slots, table
        for tensor, column in zip(self.inputs[:5], columns, strict=True):
            corner = tuple(map(slice, column.shape))
            tensor[corner].copy_(torch.from_numpy(column), non_blocking=True)
