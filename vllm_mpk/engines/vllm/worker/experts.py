"""vLLM's mixture-of-experts layers, spelled in PyTorch over the weights where vLLM left them."""

from typing import Any

import torch

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.specs import GateOrder, MoESpec
from vllm_mpk.ops.experts import choose_experts, run_experts

ORDERS = {  # Each back end leaves `w13_weight` in its own order.
    "TRITON": GateOrder(),
    "BATCHED_TRITON": GateOrder(),
    "CPU": GateOrder(),  # This is how the CPU stand-in leaves it.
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
    """Computes `vllm.moe_forward`, or with a shared expert `vllm.moe_forward_shared`."""
    spec, experts = _describe(layer), layer.routed_experts
    if layer.gate is not None:
        logits, _bias = layer.gate(x)
    weights, ids = choose_experts(logits, spec)
    routed = run_experts(x, ids, weights, experts.w13_weight, experts.w2_weight, spec)
    return (layer.shared_experts._layer(shared_input), routed) if layer.shared_experts else routed


def _describe(layer: Any) -> MoESpec:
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
    # Only the plain routers are sure to have these settings. The experts keep a copy of them.
    router = type(layer.router).__name__
    settings = layer.router if router in _PLAIN_ROUTERS else experts
    return MoESpec(
        name=name,
        top_k=settings.top_k,
        scoring=settings.scoring_func,
        renormalize=settings.renormalize,
        score_factor=experts.routed_scaling_factor,
        has_score_bias=experts.e_score_correction_bias is not None,
        has_groups=experts.use_grouped_topk
        and max(experts.num_expert_group, experts.topk_group) > 1,
        has_custom_routing=experts.custom_routing_function is not None,
        routes_shared_expert=layer._fse_fuse_gate,
        gate_order=ORDERS[backend],
        activation=experts.activation.value,
        has_modified_gate=any(setting is not None for setting in swiglu),
        has_biases=layer.moe_config.has_bias,
        weighs_inputs=experts.apply_router_weight_on_input,
        engine_options={f"{router} as its router": router not in _PLAIN_ROUTERS},
    )
