"""Traces a transformers causal LM, with attention and experts as opaque operators."""

from typing import Any

import torch
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel
from transformers.integrations import moe
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.frontend.model_objects import structural_copy
from vllm_mpk.frontend.state_layers import make_state_opaque
from vllm_mpk.frontend.trace import trace
from vllm_mpk.ir.graph import Graph, Rank
from vllm_mpk.ir.specs import AttentionSpec, GateOrder, MoESpec, SwiGlu
from vllm_mpk.ops.attention import attention
from vllm_mpk.ops.experts import require_supported, run_experts

_IMPLEMENTATION = "vllm_mpk_trace"
_SILU = ("SiLU", "SiLUActivation")
_OWNER = "vllm_mpk_layer"
_CLAMPED = "vllm_mpk_clamped_swiglu"


def _attention_forward(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    window = options.get("sliding_window") or 0
    spec = AttentionSpec(
        name=f"attention layer {module.layer_idx}",
        # A layer that shares an earlier one's KV cache is given that one's very tensors.
        layer=vars(key).setdefault(_OWNER, str(module.layer_idx)),
        scale=scaling,
        window=window,
        soft_cap=options.get("softcap") or 0.0,
        is_causal=module.is_causal and options.get("is_causal") is not False,
        sinks=options.get("s_aux"),
        has_dropout=bool(options.get("dropout")),
        has_mask=attention_mask is not None,
        engine_options={
            "another window than the config gives its mask": _has_other_window(module, window)
        },
    )
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    return attention(query, key, value, spec), None


def _has_other_window(module: Any, window: int) -> bool:
    """A layer may keep the window that it was built with, while its mask follows the config."""
    if not hasattr(module, "sliding_window"):
        return False
    kinds = getattr(module.config, "layer_types", None)
    slides = not kinds or kinds[module.layer_idx] == "sliding_attention"
    return window != ((slides and getattr(module.config, "sliding_window", window)) or 0)


def _experts_forward(
    module: Any, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    activation = type(getattr(module, "act_fn", None)).__name__
    clamped = getattr(module, _CLAMPED, None)
    is_gelu = activation == "GELUTanh"
    has_own_gate = type(module)._apply_gate is not moe._default_apply_gate
    spec = MoESpec(
        name=type(module).__name__,
        gate_order=GateOrder(block=0 if module.is_concatenated else 1),
        swiglu=clamped or SwiGlu(is_gelu=is_gelu),
        activation="silu" if clamped or is_gelu or activation in _SILU else activation,
        is_gated=module.has_gate,
        is_transposed=module.is_transposed,
        has_modified_gate=has_own_gate and not clamped,
        has_output_norm=getattr(module, "has_post_expert_norm", False),
        engine_options={"interleaved weights": not (module.is_concatenated or clamped)},
    )
    require_supported(spec)  # Other forms name their weights differently.
    biases = (module.gate_up_proj_bias, module.down_proj_bias) if module.has_bias else ()
    return run_experts(x, ids, weights, module.gate_up_proj, module.down_proj, spec, biases)


def _clamped_swiglu(module: Any) -> SwiGlu | None:
    """Returns the form that the experts' settings suggest, if their gate does compute that."""
    alpha, limit = (getattr(module, name, None) for name in ("alpha", "limit"))
    if not (alpha and limit):
        return None
    swiglu = SwiGlu(float(alpha), 1.0, float(limit))
    values = torch.linspace(-2 * limit, 2 * limit, 33, device="cpu")
    pairs = torch.cartesian_prod(values, values)
    both = pairs.T if module.is_concatenated else pairs
    found = module._apply_gate(both.reshape(1, -1)).flatten()
    return swiglu if torch.allclose(found, swiglu(*pairs.T), atol=1e-5) else None


AttentionInterface.register(_IMPLEMENTATION, _attention_forward)
moe.ExpertsInterface.register(_IMPLEMENTATION, _experts_forward)


def require_unquantized(config: PreTrainedConfig) -> None:
    if getattr(config, "quantization_config", None):
        raise UnsupportedError("the model uses quantization")


def require_own_kernels(config: PreTrainedConfig) -> None:
    """The trace replaces these functions, which is right only if it knows what they compute."""
    for kind, name, functions in (
        ("attention", config._attn_implementation, ALL_ATTENTION_FUNCTIONS),
        ("experts", config._experts_implementation, moe.ALL_EXPERTS_FUNCTIONS),
    ):
        home = getattr(functions.get(name), "__module__", "transformers")
        if name in functions and home.partition(".")[0] != "transformers":
            raise UnsupportedError(f"the {kind} implementation {name} is not transformers' own")


def trace_causal_lm(model: PreTrainedModel, rank: Rank | None = None) -> Graph:
    """The graph names each layer by its index, as "0". The model is left untouched."""
    return trace_copy(copy_to_trace(model), rank)


def copy_to_trace(model: PreTrainedModel) -> PreTrainedModel:
    """Returns a structural copy whose attention, experts and state are opaque operators."""
    require_own_kernels(model.config)
    copy = structural_copy(model)
    copy.config._attn_implementation = copy.config._experts_implementation = _IMPLEMENTATION
    for module in copy.modules():
        if hasattr(module, "_apply_gate"):  # A trace has no values to try it on.
            setattr(module, _CLAMPED, _clamped_swiglu(module))
    make_state_opaque(copy)
    return copy


def trace_copy(copy: PreTrainedModel, rank: Rank | None = None, rows: int = 1) -> Graph:
    """The traced tokens are cut into this many rows."""

    def forward(ids: torch.Tensor, positions: torch.Tensor) -> dict[str, torch.Tensor]:
        hidden: list[torch.Tensor] = []
        ids, positions = ids.view(rows, -1), positions.view(rows, -1)
        head = copy.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, args: hidden.append(args[0])):
            output = copy(input_ids=ids, position_ids=positions, use_cache=False)
        return {"hidden": hidden[0], "logits": output.logits}

    return trace(copy, forward, {}, rank or Rank())
