"""vLLM's mixture-of-experts layers, spelled in PyTorch over the weights where vLLM left them."""

from collections.abc import Callable
from typing import Any

import torch

from vllm_mpk.engines.vllm.worker import four_bit, quantized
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


def plain_forward(layer: Any) -> Any:
    """Returns what computes `vllm.moe_forward`, or `moe_forward_shared` with a shared expert."""
    describe(layer)  # Its refusals come first, since they name the remedy.
    experts, matrices = layer.routed_experts, quantized.expert_weights(layer)

    def run(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, spec: MoESpec) -> Any:
        if not matrices:
            return run_experts(x, ids, weights, experts.w13_weight, experts.w2_weight, spec)
        gate_up, down = (matrix.dequantized(x.dtype) for matrix in matrices)
        return run_experts(x, ids, weights, gate_up, down, spec)

    return routed_forward(layer, run)


def routed_forward(layer: Any, run: Callable[..., torch.Tensor]) -> Any:
    """`run` takes the inputs, the chosen experts, their weights and the layer's `MoESpec`."""
    spec = describe(layer)

    def forward(x: torch.Tensor, logits: torch.Tensor, shared_input: Any, *_: Any) -> Any:
        if layer.gate is not None:
            logits, _bias = layer.gate(x)
        weights, ids = choose_experts(logits, spec)
        routed, shared = run(x, ids, weights, spec), layer.shared_experts
        return (shared._layer(shared_input), routed) if shared else routed

    return forward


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
    # A copy of 4-bit experts has the order in which vLLM loads them.
    gate_order = GateOrder() if four_bit.of(experts) else _gate_order(name, experts.quant_method)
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
