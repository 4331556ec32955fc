"""vLLM's mixture-of-experts layers, spelled in PyTorch over the weights where vLLM left them."""

from collections.abc import Callable
from typing import Any

import torch

from vllm_mpk.engines.vllm.worker import quantized
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.specs import GateOrder, MoESpec
from vllm_mpk.ops.dequantize import Quantized
from vllm_mpk.ops.experts import choose_experts, run_experts

ORDERS = {  # Each back end leaves `w13_weight` in its own order.
    "TRITON": GateOrder(),
    "BATCHED_TRITON": GateOrder(),
    "CPU": GateOrder(),  # This is how the CPU stand-in leaves it.
    "FLASHINFER_CUTLASS": GateOrder(up_first=True),
    "FLASHINFER_CUTEDSL": GateOrder(up_first=True, block=32),
}
FP8_ORDERS = {  # The scales are in the same order.
    **dict.fromkeys(("TRITON", "BATCHED_TRITON", "DEEPGEMM", "VLLM_CUTLASS", "HPC"), GateOrder()),
    "FLASHINFER_CUTLASS": GateOrder(up_first=True),
}
_PLAIN_ROUTERS = ("FusedTopKRouter", "CPURouter")
_PLAIN = {
    "layer": ("MoERunner",),
    "weights": ("RoutedExperts", "TransformersRoutedExperts"),
}


def is_experts(layer: Any) -> bool:
    return hasattr(layer, "routed_experts")


def plain_forward(layer: Any, run_fp8: Callable[..., torch.Tensor] | None = None) -> Any:
    """Returns what computes `vllm.moe_forward`, or with a shared expert `vllm.moe_forward_shared`.

    `run_fp8` takes the arguments of `run_experts`, with quantised weights.
    """
    spec, experts = describe(layer), layer.routed_experts
    fp8 = quantized.expert_weights(layer)
    run: Callable[..., torch.Tensor] = (run_fp8 or _run_dequantized) if fp8 else run_experts
    gate_up, down = fp8 or (experts.w13_weight, experts.w2_weight)

    def forward(x: torch.Tensor, logits: torch.Tensor, shared_input: Any, *_: Any) -> Any:
        if layer.gate is not None:
            logits, _bias = layer.gate(x)
        weights, ids = choose_experts(logits, spec)
        routed, shared = run(x, ids, weights, gate_up, down, spec), layer.shared_experts
        return (shared._layer(shared_input), routed) if shared else routed

    return forward


def _run_dequantized(
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    gate_up: Quantized,
    down: Quantized,
    spec: MoESpec,
) -> torch.Tensor:
    matrices = gate_up.dequantized(x.dtype), down.dequantized(x.dtype)
    return run_experts(x, ids, weights, *matrices, spec)


def _gate_order(name: str, method: Any) -> GateOrder:
    """No tensor shows this order, so the back end must be a known one."""
    if type(method).__name__ == "UnquantizedFusedMoEMethod":
        backend, orders = method.unquantized_backend.name, ORDERS
    elif hasattr(method, "fp8_backend"):
        backend, orders = method.fp8_backend.name, FP8_ORDERS
    else:
        raise UnsupportedError(f"{name} has {type(method).__name__} as its method")
    if backend not in orders:
        raise UnsupportedError(
            f"the MoE back end {backend} has an unknown weight order (use --moe-backend triton)"
        )
    return orders[backend]


def describe(layer: Any) -> MoESpec:
    name, experts = layer.layer_name, layer.routed_experts
    for (role, known), part in zip(_PLAIN.items(), (layer, experts), strict=True):
        if type(part).__name__ not in known:
            raise UnsupportedError(f"{name} has {type(part).__name__} as its {role}")
    gate_order = _gate_order(name, experts.quant_method)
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
        gate_order=gate_order,
        activation=experts.activation.value,
        has_modified_gate=any(setting is not None for setting in swiglu),
        has_biases=layer.moe_config.has_bias,
        weighs_inputs=experts.apply_router_weight_on_input,
        engine_options={f"{router} as its router": router not in _PLAIN_ROUTERS},
    )
