"""Runs the start-up check's probes through vLLM's own kernel for each quantised layer."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context

from vllm_mpk import _C
from vllm_mpk.engines.vllm.worker import repacked
from vllm_mpk.ir.formats import FP8, PLAIN, Fp8
from vllm_mpk.ir.graph import Graph
from vllm_mpk.ir.packed import PACKED
from vllm_mpk.ops.experts import Mixture
from vllm_mpk.ops.linear import Project
from vllm_mpk.runtime.probes import module_of, probe_experts, probe_kv, probe_projection

_UNROUNDED = (PLAIN, PACKED)


@torch.inference_mode()
def probe_layers(runner: Any, graph: Graph) -> float:
    """Returns the worst error. No rank needs another for this."""
    config = runner.vllm_config
    # vLLM's workspace for experts is fixed by now, and holds no more tokens than a step has.
    max_rows = min(_C.MAX_ROWS, runner.max_num_tokens)
    with (
        set_current_vllm_config(config),
        set_forward_context(None, config, num_tokens=max_rows),
        torch.compiler.set_stance("force_eager"),  # Or vLLM would compile its rounding anew.
    ):
        worst = max(_errors(runner, graph, max_rows), default=0.0)
    torch.cuda.empty_cache()  # vLLM did not count on the dequantised weights' memory.
    return worst


def _errors(runner: Any, graph: Graph, max_rows: int) -> Iterator[float]:
    modules = dict(runner.get_model().named_modules())
    layers = runner.compilation_config.static_forward_context
    weights = {module_of(x.weight): x.weight for x in graph.nodes if isinstance(x, Project)}
    for name, weight in weights.items():
        if weight.format not in _UNROUNDED:
            project = partial(modules[name].quant_method.apply, modules[name], bias=None)
            kind = "input_scale" if isinstance(weight.format, Fp8) else "input_global_scale"
            scale = getattr(modules[name], kind, None)
            yield probe_projection(graph, weight, project, scale)
    for node in graph.nodes:
        if isinstance(node, Mixture) and node.weight.format not in _UNROUNDED:
            experts = layers[module_of(node.weight).removesuffix(".w2_weight")].routed_experts
            # A kernel for repacked weights ignores the scales that are left for its activations.
            is_scaled = isinstance(node.weight.format, Fp8) and not repacked.of(experts)
            scaled = experts if is_scaled else None
            first, second = (getattr(scaled, f"{x}_input_scale", None) for x in ("w13", "w2"))
            yield probe_experts(graph, node, partial(_mix, experts), (first, second), max_rows)
    for attention in graph.attentions:
        if attention.layer in graph.kv_scales:
            yield probe_kv(graph, attention, partial(_store, layers[attention.layer]))


def _mix(experts: Any, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    if experts.quant_method.is_monolithic:  # It routes by itself, so it gets a sure choice.
        logits = x.new_zeros(len(x), experts.global_num_experts).scatter_(
            1, ids, 32 * weights.to(x)
        )
        return experts.forward_monolithic(x, logits)
    dtype = experts.quant_method.topk_indices_dtype or torch.int32
    return experts.forward_modular(x, weights, ids.to(dtype))


def _store(layer: Any, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """It writes to the first slot of block 1, which no request holds yet."""
    cache = layer.kv_cache
    slots = torch.full((1,), cache.shape[2], dtype=torch.int64, device=cache.device)
    layer.impl.do_kv_cache_update(layer, keys[None], values[None], cache, slots)
    return torch.stack(cache[1, :, 0].view(FP8).float().chunk(2, -1))
