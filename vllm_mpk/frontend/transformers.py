"""Traces a transformers causal LM, with attention as one opaque operator."""

from typing import Any

import torch
from transformers import AttentionInterface, PreTrainedModel

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.frontend.builder import Builder
from vllm_mpk.frontend.expressions import Elements
from vllm_mpk.frontend.graph import Graph
from vllm_mpk.frontend.trace import trace

_IMPLEMENTATION = "vllm_mpk_trace"


@torch.library.custom_op("vllm_mpk::attention", mutates_args=())
def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    layer: str,
    scale: float,
    window: int,
    soft_cap: float,
) -> torch.Tensor:
    raise RuntimeError("vllm_mpk::attention exists only in traces")


_attention.register_fake(lambda query, *_: query.new_empty(query.shape))


def _attention_forward(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    if options.get("s_aux") is not None:
        raise UnsupportedError(f"attention layer {module.layer_idx} has sinks")
    if not module.is_causal:
        raise UnsupportedError(f"attention layer {module.layer_idx} is not causal")
    window, cap = options.get("sliding_window") or 0, options.get("softcap") or 0.0
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    return _attention(query, key, value, str(module.layer_idx), scaling, window, cap), None


def _attention_rule(builder: Builder, query: Any, *args: Any) -> Elements:
    return Elements.of(builder.attend(query, *args), query.index.shape)


AttentionInterface.register(_IMPLEMENTATION, _attention_forward)


def trace_causal_lm(model: PreTrainedModel) -> Graph:
    """The graph names its attention layers "0", "1", and so on."""

    def forward(ids: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        hidden: list[torch.Tensor] = []
        head = model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, args: hidden.append(args[0])):
            output = model(input_ids=ids[None], position_ids=positions[None], use_cache=False)
        return hidden[0], output.logits

    implementation = model.config._attn_implementation
    model.config._attn_implementation = _IMPLEMENTATION
    try:
        return trace(model, forward, {"vllm_mpk.attention": _attention_rule})
    finally:
        model.config._attn_implementation = implementation
