"""Traces a transformers causal LM, with attention and experts as opaque operators."""

from typing import Any

import torch
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel
from transformers.integrations import moe

from vllm_mpk.errors import UnsupportedError, refuse_used
from vllm_mpk.frontend.attention import ATTENTION_RULES, attention
from vllm_mpk.frontend.experts import GateOrder, run_experts
from vllm_mpk.frontend.trace import trace
from vllm_mpk.ir.graph import Graph, Rank

_IMPLEMENTATION = "vllm_mpk_trace"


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
    return attention(query, key, value, str(module.layer_idx), scaling, window, cap), None


def _experts_forward(
    module: Any, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    activation = type(getattr(module, "act_fn", None)).__name__
    features = {
        "biases": module.has_bias,
        "a gate of its own": type(module)._apply_gate is not moe._default_apply_gate,
        "no gate": not module.has_gate,
        "a norm after each expert": getattr(module, "has_post_expert_norm", False),
        "transposed or interleaved weights": module.is_transposed or not module.is_concatenated,
        f"the activation {activation}": activation not in ("SiLU", "SiLUActivation"),
    }
    refuse_used(type(module).__name__, features)
    return run_experts(x, ids, weights, module.gate_up_proj, module.down_proj, *GateOrder())


AttentionInterface.register(_IMPLEMENTATION, _attention_forward)
moe.ExpertsInterface.register(_IMPLEMENTATION, _experts_forward)


def require_unquantized(config: PreTrainedConfig) -> None:
    if getattr(config, "quantization_config", None):
        raise UnsupportedError("the model uses quantization")


def trace_causal_lm(model: PreTrainedModel, rank: Rank | None = None) -> Graph:
    """The graph names its attention layers "0", "1", and so on."""

    def forward(ids: torch.Tensor, positions: torch.Tensor) -> dict[str, torch.Tensor]:
        hidden: list[torch.Tensor] = []
        head = model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, args: hidden.append(args[0])):
            output = model(input_ids=ids[None], position_ids=positions[None], use_cache=False)
        return {"hidden": hidden[0], "logits": output.logits}

    config = model.config
    usual = config._attn_implementation, config._experts_implementation
    config._attn_implementation = config._experts_implementation = _IMPLEMENTATION
    try:
        return trace(model, forward, ATTENTION_RULES, rank or Rank())
    finally:
        config._attn_implementation, config._experts_implementation = usual
