"""The two kinds of model: how each is traced, and how its own forward pass gives a prompt's KV."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import DynamicCache, GenerationMixin, PreTrainedConfig, PreTrainedModel

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.frontend.model_objects import structural_copy
from vllm_mpk.frontend.module import Attending, trace_module
from vllm_mpk.frontend.transformers import (
    copy_to_trace,
    require_own_kernels,
    require_unquantized,
    trace_copy,
)
from vllm_mpk.ir.graph import Graph

# This maps each attention layer to its keys and values, as [rows, KV heads, tokens, head size].
KeysAndValues = dict[str, tuple[torch.Tensor, torch.Tensor]]


class Prefill(NamedTuple):
    logits: torch.Tensor
    kv: KeysAndValues


class CausalLm:
    """A transformers model, whose decode steps have other shapes than its prompts."""

    has_decode_steps = True

    def __init__(self, module: Any) -> None:
        if not module.can_generate() or module.config.is_encoder_decoder:
            raise UnsupportedError(f"{type(module).__name__} is not a causal LM")
        self.module = self.generative = module
        arguments = inspect.signature(type(module).forward).parameters
        self._cache_argument = "cache" if "cache" in arguments else "past_key_values"
        self._last_logits = {"logits_to_keep": 1} if "logits_to_keep" in arguments else {}

    def require_supported(self) -> None:
        require_unquantized(self.module.config)
        require_own_kernels(self.module.config)

    def copy_to_trace(self) -> nn.Module:
        return copy_to_trace(self.module)

    def trace(self, copy: nn.Module, rows: int) -> Graph:
        graph = trace_copy(copy, rows=rows)
        if graph.states:  # Only the KV of a prompt is handed over to the kernel.
            raise UnsupportedError("the model keeps recurrent state, which needs vLLM")
        return graph

    def prefill(self, module: nn.Module, ids: torch.Tensor, all_logits: bool = False) -> Prefill:
        cache = DynamicCache()  # The model's own cache would drop what has left a window.
        options = {self._cache_argument: cache, **({} if all_logits else self._last_logits)}
        logits = module(input_ids=ids, use_cache=True, **options).logits
        return Prefill(logits, {str(i): (x.keys, x.values) for i, x in enumerate(cache.layers)})


class OwnDecoder:
    """A plain module, which has no cache and always takes whole sequences."""

    has_decode_steps = False

    def __init__(self, module: nn.Module) -> None:
        self.module, self.generative = module, _Generative(module)

    def require_supported(self) -> None:
        """Everything about such a module shows in its trace."""

    def copy_to_trace(self) -> nn.Module:
        return structural_copy(self.module)

    def trace(self, copy: nn.Module, rows: int) -> Graph:
        return trace_module(copy)

    def prefill(self, module: nn.Module, ids: torch.Tensor, all_logits: bool = False) -> Prefill:
        with Attending() as attending:
            logits = module(ids, torch.arange(ids.shape[1], device=ids.device).expand_as(ids))
        return Prefill(logits, attending.keys_and_values)


Model = CausalLm | OwnDecoder


class _Generative(PreTrainedModel, GenerationMixin):
    """Lends transformers' `generate` to a module."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(PreTrainedConfig())
        self.module = module
        self.generation_config.use_cache = False

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None) -> None:
        raise RuntimeError("`generate` only reads this signature")
