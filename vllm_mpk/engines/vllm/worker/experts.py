"""vLLM's mixture-of-experts layers, spelled in PyTorch over the weights where vLLM left them."""

from typing import Any

import torch

from vllm_mpk.errors import UnsupportedError, refuse_used
from vllm_mpk.frontend.experts import GateOrder, run_experts
from vllm_mpk.frontend.trace_patches import route

ORDERS = {  # of `w13_weight`, by back end
    "TRITON": GateOrder(),
    "BATCHED_TRITON": GateOrder(),
    "CPU": GateOrder(),  # as cpu.py leaves it
    "FLASHINFER_CUTLASS": GateOrder(up_first=True),
    "FLASHINFER_CUTEDSL": GateOrder(up_first=True, block=32),
}
_PLAIN_ROUTERS = ("FusedTopKRouter", "CPURouter")
_PLAIN = {
    "layer": ("MoERunner",),
    "weights": ("RoutedExperts", "TransformersRoutedExperts"),
    "method": ("UnquantizedFusedMoEMethod",),
}


def is_experts(layer: Any) -> bool:
    return hasattr(layer, "routed_experts")


def forward(
    layer: Any, x: torch.Tensor, logits: torch.Tensor, shared_input: torch.Tensor | None, *_: Any
) -> Any:
    """What `vllm.moe_forward` computes, or with a shared expert `vllm.moe_forward_shared`."""
    _require_plain(layer)
    experts, router = layer.routed_experts, layer.router
    if layer.gate is not None:
        logits, _bias = layer.gate(x)
    weights, ids = route(logits, router.top_k, router.scoring_func, router.renormalize)
    order = ORDERS[experts.quant_method.unquantized_backend.name]
    routed = run_experts(x, ids, weights, experts.w13_weight, experts.w2_weight, *order)
    return (layer.shared_experts._layer(shared_input), routed) if layer.shared_experts else routed


def _require_plain(layer: Any) -> None:
    name, experts = layer.layer_name, layer.routed_experts
    parts = layer, experts, experts.quant_method
    for (role, known), part in zip(_PLAIN.items(), parts, strict=True):
        if type(part).__name__ not in known:
            raise UnsupportedError(f"{name} has {type(part).__name__} as its {role}")
    if (backend := experts.quant_method.unquantized_backend.name) not in ORDERS:
        raise UnsupportedError(
            f"the MoE back end {backend} has an unknown weight order (use --moe-backend triton)"
        )
    swiglu = experts.swiglu_limit, experts.swiglu_alpha, experts.swiglu_beta
    features = {
        f"{experts.scoring_func} scores": experts.scoring_func not in ("softmax", "sigmoid"),
        "groups of experts": experts.use_grouped_topk
        and max(experts.num_expert_group, experts.topk_group) > 1,
        "its own routing function": experts.custom_routing_function is not None,
        "a bias on its scores": experts.e_score_correction_bias is not None,
        "a factor on its scores": experts.routed_scaling_factor != 1,
        "scores on the experts' inputs": experts.apply_router_weight_on_input,
        "biases": layer.moe_config.has_bias,
        f"the activation {experts.activation.value}": experts.activation.value != "silu",
        "a modified SwiGLU": any(setting is not None for setting in swiglu),
        "a shared expert among the routed ones": layer._fse_fuse_gate,
    }
    refuse_used(name, features)
    # Last, since vLLM picks the class by those features, which say more than its name.
    if (router := type(layer.router).__name__) not in _PLAIN_ROUTERS:
        raise UnsupportedError(f"{name} has {router} as its router")
