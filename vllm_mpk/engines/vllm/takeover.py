"""Puts the megakernel in the place of the model runner's CUDA graph, for the steps routed to it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor

from vllm_mpk.engines.vllm.policy import Batch
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.runtime.decoder import Decoder, LayerCache
from vllm_mpk.runtime.executor import StepInputs


class Takeover:
    """The runner still prepares inputs and samples. Its graphs stay captured for other steps."""

    def __init__(self, runner: Any, decoder: Decoder) -> None:
        """Needs the runner's KV cache, and must come after its graphs are captured."""
        self._runner, self._decoder = runner, decoder
        self._batch: Batch | None = None
        self._logits: torch.Tensor | None = None
        self.launches = self.tokens = 0
        self.bind()

        graphs, state = runner.cudagraph_manager, runner.model_state
        self._divert(graphs, "dispatch", self._dispatch)
        self._divert(graphs, "run_fullgraph", self._launch)
        if runner.vllm_config.kv_transfer_config is None:  # only connectors would read it
            self._divert(state, "prepare_attn", lambda *args, **kwargs: None)
        self._stock_logits, state.compute_sample_logits = state.compute_sample_logits, self._head

    def bind(self) -> None:
        """Follow the runner's KV cache. Its views are rebuilt when it gets its final size."""
        runner = self._runner
        inputs, tables = runner.input_buffers, runner.block_tables
        if tables.num_kv_cache_groups != 1:
            raise UnsupportedError(
                f"the KV cache has {tables.num_kv_cache_groups} groups of layers"
            )
        # These views are in the scheduler's blocks, as the tables are. A layer's own may not be.
        caches = runner.kv_caches_by_layer
        if any(x.dim() != 4 or x.shape[2] != tables.block_sizes[0] for x in caches.values()):
            raise UnsupportedError("the attention back end cuts the KV cache into smaller blocks")
        self._decoder.bind(
            {name: LayerCache(*cache.chunk(2, -1)) for name, cache in caches.items()},
            StepInputs(
                inputs.input_ids,
                inputs.positions,
                inputs.seq_lens,
                tables.slot_mappings[0],
                tables.input_block_tables[0],
            ),
        )

    @contextmanager
    def step(self, batch: Batch) -> Iterator[None]:
        self._batch = batch
        try:
            yield
        finally:
            self._batch = None

    def _divert(self, owner: Any, name: str, ours: Callable[..., Any]) -> None:
        stock = getattr(owner, name)

        def method(*args: Any, **kwargs: Any) -> Any:
            return (stock if self._batch is None else ours)(*args, **kwargs)

        setattr(owner, name, method)

    def _dispatch(self, rows: int, *args: Any, **kwargs: Any) -> Any:
        """Claim a full graph for exactly this batch: the megakernel needs no padding."""
        return BatchExecutionDescriptor(CUDAGraphMode.FULL, rows, rows, uniform_token_count=1)

    def _launch(self, descriptor: Any) -> torch.Tensor:
        assert self._batch is not None
        self._logits, hidden = self._decoder.step(descriptor.num_reqs, self._batch.longest)
        self.launches += 1
        self.tokens += descriptor.num_reqs
        return hidden

    def _head(self, hidden: torch.Tensor) -> torch.Tensor:
        """Sampling follows its step at once, and a decode step samples every row, in order."""
        logits, self._logits = self._logits, None
        return self._stock_logits(hidden) if logits is None else logits
