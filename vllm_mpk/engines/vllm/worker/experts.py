"""vLLM's mixture-of-experts layers, spelled in PyTorch over the weights where vLLM left them."""

from collections.abc import Callable
from typing import Any

import torch
import vllm.ir

from vllm_mpk.engines.vllm.worker import quantized, repacked
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.specs import GateOrder, MoESpec, SwiGlu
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
# Experts with the activation `swigluoai` load with alternating gates and ups. Other back ends
# reorder them, or ignore their biases.
CLAMPED_ORDERS = dict.fromkeys(("TRITON", "CPU"), GateOrder(block=1))
_CLAMPED_SWIGLU = SwiGlu(alpha=1.702, beta=1.0, limit=7.0)  # vLLM's kernels have these built in.
_PLAIN_ROUTERS = ("FusedTopKRouter", "CPURouter")
_BIASED_ROUTERS = ("GroupedTopKRouter", "FusedTopKBiasRouter")
_PLAIN = {
    "layer": ("MoERunner",),
    "weights": ("RoutedExperts", "TransformersRoutedExperts", "GptOssRoutedExperts"),
}


def is_experts(layer: Any) -> bool:
    return hasattr(layer, "routed_experts")


def is_scaling_router(module: Any) -> bool:
    """It renormalises a softmax's top k, and then multiplies each by its expert's factor."""
    return type(module).__name__ == "Gemma4Router"


def plain_router(router: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    """Spells such a router's logits so that one projection takes in its norm and both scales."""

    def forward(x: torch.Tensor) -> torch.Tensor:
        normed = vllm.ir.ops.rms_norm(x, router.scale, router.norm.variance_epsilon)
        return router.proj(normed * router.hidden_size**-0.5)[0]

    return forward


def plain_forward(layer: Any) -> Any:
    """Returns what computes `vllm.moe_forward`, or `moe_forward_shared` with a shared expert."""
    describe(layer)  # Its refusals come first, since they name the remedy.
    experts, matrices = layer.routed_experts, quantized.expert_weights(layer)

    def run(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, spec: MoESpec) -> Any:
        if matrices:
            gate_up, down = (matrix.dequantized(x.dtype) for matrix in matrices)
        else:
            gate_up, down = experts.w13_weight, experts.w2_weight
        biases = own_biases(layer)
        if biases and (followed := repacked.of(experts)):
            biases = list(followed.biases.values())
        return run_experts(x, ids, weights, gate_up, down, spec, biases)

    return routed_forward(layer, run)


def own_biases(layer: Any) -> list[torch.Tensor]:
    experts = layer.routed_experts
    return [experts.w13_bias, experts.w2_bias] if layer.moe_config.has_bias else []


def routed_forward(layer: Any, run: Callable[..., torch.Tensor]) -> Any:
    """`run` takes the inputs, the chosen experts, their weights and the layer's `MoESpec`."""
    spec = describe(layer)

    def forward(x: torch.Tensor, logits: torch.Tensor, shared_input: Any, *_: Any) -> Any:
        if layer.gate is not None:
            logits, _bias = layer.gate(x)
        weights, ids = choose_experts(logits, spec)
        routed, shared = run(x, ids, weights, spec), layer.shared_experts
        if spec.score_factor != 1:
            routed = routed * spec.score_factor
        return (shared._layer(shared_input), routed) if shared else routed

    return forward


def _gate_order(name: str, method: Any, is_clamped: bool) -> GateOrder:
    """No tensor shows this order, so the back end must be a known one."""
    if type(method).__name__ == "UnquantizedFusedMoEMethod":
        backend, orders = method.unquantized_backend.name, CLAMPED_ORDERS if is_clamped else ORDERS
    elif hasattr(method, "fp8_backend") and not is_clamped:
        backend, orders = method.fp8_backend.name, FP8_ORDERS
    else:
        raise UnsupportedError(f"{name} has {type(method).__name__} as its method")
    if backend not in orders:
        raise UnsupportedError(
            f"the MoE back end {backend} has an unknown weight order (use --moe-backend triton)"
        )
    return orders[backend]


def _expert_factors(routing_function: Any) -> torch.Tensor | None:
    router: Any = getattr(routing_function, "__self__", None)
    is_its_own = is_scaling_router(router) and routing_function == router.routing_function
    return router.per_expert_scale if is_its_own else None


def describe(layer: Any) -> MoESpec:
    name, experts = layer.layer_name, layer.routed_experts
    for (role, known), part in zip(_PLAIN.items(), (layer, experts), strict=True):
        if type(part).__name__ not in known:
            raise UnsupportedError(f"{name} has {type(part).__name__} as its {role}")
    is_clamped = repacked.has_alternating_rows(experts)
    gate_order = GateOrder()  # A copy of the experts has this one.
    if not repacked.of(experts):
        gate_order = _gate_order(name, experts.quant_method, is_clamped)
    swiglu = experts.swiglu_limit, experts.swiglu_alpha, experts.swiglu_beta
    # Only the known routers are sure to have these settings. The experts keep a copy of them.
    router, bias = type(layer.router).__name__, experts.e_score_correction_bias
    is_known = router in _PLAIN_ROUTERS or (router in _BIASED_ROUTERS and bias is not None)
    settings = layer.router if is_known else experts
    factors = _expert_factors(experts.custom_routing_function)
    is_scaling, is_gelu = factors is not None, experts.activation.value == "gelu_tanh"
    by_token = (getattr(layer.router, x, None) for x in ("_hash_indices_table", "bias_vl"))
    return MoESpec(
        name=name,
        top_k=settings.top_k,
        scoring="softmax" if is_scaling else settings.scoring_func,
        renormalize=is_scaling or settings.renormalize,
        score_factor=experts.routed_scaling_factor,
        score_bias=bias,
        expert_factors=factors,
        groups=experts.num_expert_group if experts.use_grouped_topk else 1,
        top_groups=experts.topk_group if experts.use_grouped_topk else 1,
        has_custom_routing=experts.custom_routing_function is not None and not is_scaling,
        routes_shared_expert=layer._fse_fuse_gate
        or bool(getattr(layer.router, "num_fused_shared_experts", 0)),
        gate_order=gate_order,
        activation="silu" if is_clamped or is_gelu else experts.activation.value,
        swiglu=_CLAMPED_SWIGLU if is_clamped else SwiGlu(is_gelu=is_gelu),
        has_modified_gate=any(setting is not None for setting in swiglu),
        weighs_inputs=experts.apply_router_weight_on_input,
        engine_options={
            f"{router} as its router": not (is_known or is_scaling),
            "routing by token id": any(table is not None for table in by_token),
            "biases without a clamped SwiGLU": layer.moe_config.has_bias and not is_clamped,
        },
    )
