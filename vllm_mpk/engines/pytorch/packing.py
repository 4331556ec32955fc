"""Packed copies of a model's weights, which follow any write to those."""

import torch

from vllm_mpk.engines.copies import checksums, free_bytes, require_room_to_pack
from vllm_mpk.ir.graph import Graph
from vllm_mpk.runtime.packing import PackedWeights


class PackedCopies:
    def __init__(self) -> None:
        self._weights = PackedWeights()
        self._originals: list[torch.Tensor] = []
        self._checksums = checksums([])

    @torch.inference_mode(False)  # Calls in any mode refresh the copies.
    def pack(self, graph: Graph) -> Graph:
        """The graph takes the place of any earlier one."""
        self.refresh()
        needed = self._weights.bytes_needed(graph)
        require_room_to_pack(needed, free_bytes(graph.device), "pack_weights")
        graph = self._weights.pack(graph)
        self._originals = [x for name, x in graph.weights.items() if name.endswith(":original")]
        self._checksums = checksums(self._originals)
        return graph

    def refresh(self) -> None:
        """Reading the weights is far quicker than packing them again."""
        if not torch.equal(now := checksums(self._originals), self._checksums):
            self._weights.refresh()
            self._checksums = now
