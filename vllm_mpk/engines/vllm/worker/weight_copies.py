"""The copies of weights that a worker holds for the megakernel, and how they follow updates.

Copies of repacked weights are made as vLLM loads, so they sleep and wake with its own. Packed
copies are made later, in a pool of their own. Sleep discards that, and they are packed again.
"""

import time
from logging import Logger
from typing import Any

from vllm_mpk.engines.copies import free_bytes, require_room_to_pack
from vllm_mpk.engines.vllm import patches
from vllm_mpk.engines.vllm.settings import PACK_FLAG
from vllm_mpk.engines.vllm.worker.repacking import RepackedLayers
from vllm_mpk.errors import UnsupportedError, describe_bytes
from vllm_mpk.ir.graph import Graph
from vllm_mpk.runtime.packing import PackedWeights


class WeightCopies:
    def __init__(self, logger: Logger) -> None:
        self._logger = logger
        self.repacked, self._packed = RepackedLayers(), PackedWeights()
        self.pool_tags: list[str] = []
        self._packing_seconds = 0.0
        self._is_packing_stale = False

    @property
    def sizes(self) -> dict[str, int]:
        """Returns the bytes of each kind of copy that there is."""
        sizes = {**self.repacked.sizes, "packed": self._packed.bytes}
        return {kind: size for kind, size in sizes.items() if size}

    def require_room(self, graph: Graph, worker: Any) -> None:
        """Copies of repacked weights may have fitted, and yet have taken the KV cache's place."""
        if (size := self.repacked.copied_bytes) and _spare_bytes(worker, graph) < 0:
            raise UnsupportedError(
                f"a copy of {describe_bytes(size)}, of the weights that cannot be read in "
                "place, leaves no room for the KV cache"
            )

    def pack(self, graph: Graph, worker: Any) -> Graph:
        """Call it before vLLM sizes its KV cache."""
        started, runner, before = time.monotonic(), worker.model_runner, self._packed.bytes
        require_room_to_pack(
            self._packed.bytes_needed(graph), _spare_bytes(worker, graph), PACK_FLAG
        )
        if not self.pool_tags:
            for model in filter(None, (runner.get_model(), worker.get_draft_model())):
                patches.before_loading_weights(model, self.mark_stale)
        self.pool_tags.append(f"mpk_{len(self.pool_tags)}")  # vLLM 0.26 keeps one pool for a tag.
        with worker._maybe_get_memory_pool_context(self.pool_tags[-1]):
            graph = self._packed.pack(graph)
        runner.model_memory_usage += self._packed.bytes - before
        self._packing_seconds += time.monotonic() - started
        return graph

    def release(self) -> None:
        self.repacked.release_all_but(None)
        self._packed = PackedWeights()

    def mark_stale(self) -> None:
        self._is_packing_stale = True

    def follow_update(self) -> str | None:
        """Returns why the copies no longer hold the model's weights, if they do not."""
        self.refresh_packed()
        if self.repacked.are_current():
            return None
        return "weights were updated in their kernel's layout, which our copy cannot follow"

    def refresh_packed(self) -> None:
        """The weights must be awake."""
        if self._is_packing_stale:
            self._packed.refresh()
            self._is_packing_stale = False

    def log(self) -> None:
        for kind, words in {"four_bit": "4 bits", "fp8": "repacked FP8"}.items():
            if layers := self.repacked.of_kind(kind):
                copied, size = sum(x.is_copied for x in layers), self.repacked.sizes[kind]
                self._logger.info(
                    "Of %d layers in %s, %d are read in place, and %d from a copy of %s.",
                    *(len(layers), words, len(layers) - copied, copied, describe_bytes(size)),
                )
        if self.pool_tags:
            self._logger.info(
                "Packed the weights into a copy of %s, in %.1f s. %d matrices pack badly, and are "
                "read as they are.",
                describe_bytes(self._packed.bytes),
                *(self._packing_seconds, len(self._packed.left_plain)),
            )


def _spare_bytes(worker: Any, graph: Graph) -> int:
    """The KV cache must keep the size that it was given, or else hold one whole request."""
    free, model = free_bytes(worker.device), worker.model_config
    if given := worker.cache_config.kv_cache_memory_bytes:
        return free - given
    budget = worker.requested_memory - worker.model_runner.model_memory_usage
    is_fitted = model.original_max_model_len == -1  # vLLM then shortens the context to fit.
    return min(free, budget) - (0 if is_fitted else graph.kv_bytes(model.max_model_len))
