"""SGLang's routers and experts, spelled in PyTorch over the weights where SGLang left them."""

from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import TopK

from vllm_mpk.errors import refuse_used
from vllm_mpk.frontend.experts import GateOrder, run_experts
from vllm_mpk.frontend.trace_patches import route

Choices = tuple[torch.Tensor, torch.Tensor]  # weights and ids


def _choose(name: str, router: Any, x: torch.Tensor, logits: torch.Tensor) -> Choices:
    config = router.topk_config
    features = {
        f"{config.scoring_func} scores": config.scoring_func not in ("softmax", "sigmoid"),
        "groups of experts": config.use_grouped_topk,
        "its own routing function": config.custom_routing_function is not None,
        "a bias on its scores": config.correction_bias is not None,
        "a factor on its scores": config.routed_scaling_factor not in (None, 1),
        "a shared expert among the routed ones": config.num_shared_topk_slots,
    }
    refuse_used(name, features)
    return route(logits, config.top_k, config.scoring_func, config.renormalize)


def _mix(name: str, layer: Any, x: torch.Tensor, choices: Choices) -> torch.Tensor:
    config, backend = layer.moe_runner_config, layer.runner_backend.value
    swiglu = config.gemm1_alpha, config.gemm1_beta, config.gemm1_clamp_limit, config.swiglu_limit
    features = {
        f"the MoE back end {backend} (use --moe-runner-backend triton)": backend != "triton",
        "interleaved weights": layer.quant_method.w13_swiglu_interleaved,
        "biases": layer.with_bias,
        "no gate": not config.is_gated,
        f"the activation {config.activation}": config.activation != "silu",
        "a modified SwiGLU": any(setting is not None for setting in swiglu),
        "scores on the experts' inputs": config.apply_router_weight_on_input,
        "a factor on its scores": config.routed_scaling_factor not in (None, 1),
    }
    refuse_used(name, features)
    weights, ids = choices
    return run_experts(x, ids, weights, layer.w13_weight, layer.w2_weight, *GateOrder())


FORWARDS: dict[type, Any] = {TopK: _choose, FusedMoE: _mix}
