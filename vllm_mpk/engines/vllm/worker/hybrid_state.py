"""The model state of a hybrid model: which pages hold each request's recurrent state.

vLLM keeps a layer's state in blocks of the KV cache's pool, one for a request and one for each
draft. With prefix caching, it moves the state on before a step that enters a new block of tokens.
"""

from typing import Any

import torch
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState

from vllm_mpk.engines.vllm.worker.model_state import MpkModelState
from vllm_mpk.runtime.executor import Burst
from vllm_mpk.runtime.state import LayerState


class MpkHybridModelState(MpkModelState, MambaHybridModelState):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._accepted = torch.ones_like(self.num_accepted_tokens_gpu)  # It is in batch order.

    def layer_state(self, layer: Any, group: int, table: torch.Tensor) -> LayerState:
        """`table` is the block table of the layer's KV group."""
        conv, *recurrent = layer.kv_cache
        if self.prefix_caching:
            context = self._mamba_ctx
            table = context.aligned_state_indices[context.mamba_group_ids.index(group)]
        return LayerState(
            conv if is_conv_state_dim_first() else conv.mT,
            recurrent[0] if recurrent else None,
            table,
            self._accepted if self.num_speculative_tokens else None,
        )

    def preprocess_state(self, input_batch: Any, *args: Any, **kwargs: Any) -> None:
        super().preprocess_state(input_batch, *args, **kwargs)
        if self.is_launching:
            self.locate_states(input_batch)

    def locate_states(self, batch: Any) -> None:
        """Fills the kernel's inputs, which stock would do as it builds its attention metadata."""
        if self.prefix_caching:
            self._mamba_ctx.compute_aligned_state_indices(batch.seq_lens, batch.num_reqs)
        if self.num_speculative_tokens:
            in_batch_order = self._accepted[: batch.num_reqs]
            torch.index_select(
                self.num_accepted_tokens_gpu, 0, batch.idx_mapping, out=in_batch_order
            )

    def postprocess_state(self, idx_mapping: torch.Tensor, num_sampled: Any, *args: Any) -> None:
        """vLLM takes a step's count of tokens for the draft slot that holds the live state."""
        burst, self.last_burst = self.last_burst, None
        if isinstance(burst, Burst):  # It has one slot, and never leaves its block.
            return
        if burst is not None and burst.accepted.shape[1] > 1:
            last_round = (burst.accepted[:, 1:] >= 0).sum(1, keepdim=True)
            num_sampled = burst.accepted.gather(1, last_round).view(-1) + 1
        super().postprocess_state(idx_mapping, num_sampled, *args)
