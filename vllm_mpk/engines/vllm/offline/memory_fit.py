"""Whether a server's weights, the plugin's copies and a KV cache fit a card."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from vllm_mpk.engines.findings import Memory, kv_cache_bytes
from vllm_mpk.engines.vllm.settings import PACK_FLAG
from vllm_mpk.errors import describe_bytes
from vllm_mpk.ir.graph import Graph
from vllm_mpk.targets.gpus import Gpu


@dataclass(frozen=True)
class MemoryFit(Memory):
    repacked_copy_bytes: int
    packed_copy_bytes: int
    request_bytes: int  # The KV cache must hold this: one request of the greatest length.
    given_cache_bytes: int  # This is --kv-cache-memory-bytes, or 0.

    remedy_for_weights = "raise --tensor-parallel-size, or use smaller weights"

    @classmethod
    def of(
        cls, config: Any, gpu: Gpu, graph: Graph, weights: int, repacked: int, packed: int
    ) -> "MemoryFit":
        cache, model = config.cache_config, config.model_config
        given = cache.kv_cache_memory_bytes or 0
        share = (not given and cache.gpu_memory_utilization) or 1.0
        is_fitted = model.original_max_model_len == -1  # vLLM then shortens the context to fit.
        request = kv_cache_bytes(graph, 1 if is_fitted else model.max_model_len)
        usable = int(share * gpu.memory_bytes)
        return cls(usable, weights, kv_cache_bytes(graph, 1), repacked, packed, request, given)

    @property
    def copied_bytes(self) -> int:
        return self.repacked_copy_bytes + self.packed_copy_bytes

    @property
    def cache_bytes(self) -> int:
        return max(0, min(self.left_bytes, self.given_cache_bytes or self.left_bytes))

    @property
    def spare_bytes(self) -> int:
        return self.left_bytes - max(self.request_bytes, self.given_cache_bytes)

    def causes(self) -> Iterator[str]:
        left = describe_bytes(max(0, self.left_bytes))
        if too_heavy := [*super().causes()]:
            yield from too_heavy
        elif self.spare_bytes < 0 <= self.spare_bytes + self.copied_bytes:
            is_packing = self.spare_bytes + self.packed_copy_bytes >= 0
            remedy = f"drop {PACK_FLAG}" if is_packing else "raise --tensor-parallel-size"
            yield (
                f"the plugin's copy of the weights takes {describe_bytes(self.copied_bytes)}, "
                f"which leaves too little for the KV cache ({remedy})"
            )
        elif self.given_cache_bytes > max(0, self.left_bytes):
            yield (
                f"the weights leave {left}, which is less than the KV cache was given "
                "(lower --kv-cache-memory-bytes)"
            )
        elif self.request_bytes > self.cache_bytes:
            yield (
                f"the longest request needs {describe_bytes(self.request_bytes)} of KV cache, "
                f"which gets at most {describe_bytes(self.cache_bytes)} (lower --max-model-len)"
            )
