"""SGLang's routers and experts, spelled in PyTorch over the weights where SGLang left them."""

from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import TopK

from vllm_mpk.engines.fp8_layers import is_plain
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.specs import MoESpec
from vllm_mpk.ops.experts import choose_experts, run_experts

Choices = tuple[torch.Tensor, torch.Tensor]  # These are the weights and the ids.


def _choose(name: str, router: Any, x: torch.Tensor, logits: torch.Tensor) -> Choices:
    config = router.topk_config
    spec = MoESpec(
        name=name,
        top_k=config.top_k,
        scoring=config.scoring_func,
        renormalize=config.renormalize,
        score_factor=_factor(config),
        has_custom_routing=config.custom_routing_function is not None,
        routes_shared_expert=bool(config.num_shared_topk_slots),
        engine_options={
            "a bias on its scores": config.correction_bias is not None,
            "groups of experts": config.use_grouped_topk,
        },
    )
    return choose_experts(logits, spec)


def _mix(name: str, layer: Any, x: torch.Tensor, choices: Choices) -> torch.Tensor:
    if not is_plain(layer, "w13_weight"):
        raise UnsupportedError(f"{name} has quantized experts, which are not supported in SGLang")
    config, backend = layer.moe_runner_config, layer.runner_backend.value
    swiglu = config.gemm1_alpha, config.gemm1_beta, config.gemm1_clamp_limit, config.swiglu_limit
    spec = MoESpec(
        name=name,
        score_factor=_factor(config),
        activation=config.activation,
        is_gated=config.is_gated,
        has_modified_gate=any(setting is not None for setting in swiglu),
        weighs_inputs=config.apply_router_weight_on_input,
        engine_options={
            f"the MoE back end {backend} (use --moe-runner-backend triton)": backend != "triton",
            "biases": layer.with_bias,
            "interleaved weights": layer.quant_method.w13_swiglu_interleaved,
        },
    )
    weights, ids = choices
    return run_experts(x, ids, weights, layer.w13_weight, layer.w2_weight, spec)


def _factor(config: Any) -> float:
    return 1.0 if config.routed_scaling_factor is None else config.routed_scaling_factor


FORWARDS: dict[type, Any] = {TopK: _choose, FusedMoE: _mix}
