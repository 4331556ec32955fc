"""The two kinds of model: how each is traced, and how its own forward pass gives a prompt's KV."""

import inspect
from typing import Any

import torch
from torch import nn
from transformers import DynamicCache, GenerationMixin, PreTrainedConfig, PreTrainedModel

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.frontend.model_state import structural_copy
from vllm_mpk.frontend.module import Attending, trace_module
from vllm_mpk.frontend.transformers import require_unquantized, trace_causal_lm
from vllm_mpk.ir.graph import Graph

# By attention layer, its keys and its values as [rows, KV heads, tokens, head size].
KeysAndValues = dict[str, tuple[torch.Tensor, torch.Tensor]]


class CausalLm:
    def __init__(self, model: Any) -> None:
        if not model.can_generate() or model.config.is_encoder_decoder:
            raise UnsupportedError(f"{type(model).__name__} is not a causal LM")
        require_unquantized(model.config)
        self.generative = model
        is_renamed = "cache" in inspect.signature(model.forward).parameters
        self._cache_argument = "cache" if is_renamed else "past_key_values"

    def trace(self) -> Graph:
        return trace_causal_lm(self.generative)

    def prefill(self, ids: torch.Tensor) -> KeysAndValues:
        cache = DynamicCache()  # the model's own would drop what has left a window
        self.generative.base_model(input_ids=ids, use_cache=True, **{self._cache_argument: cache})
        return {str(index): (x.keys, x.values) for index, x in enumerate(cache.layers)}


class OwnDecoder:
    def __init__(self, module: nn.Module) -> None:
        self._module, self.generative = module, _Generative(module)

    def trace(self) -> Graph:
        return trace_module(structural_copy(self._module))

    def prefill(self, ids: torch.Tensor) -> KeysAndValues:
        with Attending() as attending:
            self._module(ids, torch.arange(ids.shape[1], device=ids.device).expand_as(ids))
        return attending.keys_and_values


class _Generative(PreTrainedModel, GenerationMixin):
    """Lends transformers' `generate` to a module."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(PreTrainedConfig())
        self.module = module
        self.generation_config.use_cache = False

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None) -> None:
        raise RuntimeError("`generate` only reads this signature")
