"""The model runner's KV cache and input buffers, as the decoder takes them."""

from itertools import chain
from typing import Any

import torch

from vllm_mpk.engines.vllm.support import backend_causes
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.graph import Graph
from vllm_mpk.runtime.decoder import LayerCache
from vllm_mpk.runtime.executor import StepInputs
from vllm_mpk.runtime.state import LayerState

KV_LAYOUTS = ("LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC", "NHD")  # These are tested.


def step_inputs(runner: Any, graph: Graph) -> StepInputs:
    """A drafter's layers may have KV groups of their own, so the first layer picks the group."""
    inputs, tables = runner.input_buffers, runner.block_tables
    group = _groups(runner)[graph.attentions[0].layer]
    # In decode, each axis of M-RoPE has the token's index plus the request's offset.
    mrope = runner.model_state.rope_state if runner.model_config.uses_mrope else None
    return StepInputs(
        inputs.input_ids,
        mrope.positions[0] if mrope else inputs.positions,
        inputs.seq_lens,
        tables.slot_mappings[group],
        tables.input_block_tables[group],
        inputs.query_start_loc if graph.max_queries > 1 else None,
    )


def received(runner: Any) -> dict[str, Any]:
    """Returns the tensors in which the runner puts what the previous pipeline stage sent."""
    return {} if runner.is_first_pp_rank else runner.intermediate_tensors.tensors


def history(runner: Any) -> dict[str, Any]:
    """An n-gram round reads and extends the runner's own record of each request's tokens."""
    return {"history": runner.req_states.all_token_ids.gpu}


def layer_caches(runner: Any, graph: Graph) -> dict[str, LayerCache]:
    """Returns the caches of the graph's layers, which may leave a drafter's out."""
    every_cache, tables, groups = _kv_caches(runner), runner.block_tables, _groups(runner)
    caches = {x.layer: every_cache[x.layer] for x in graph.attentions}
    _require_tested(runner, set(caches))
    sizes = set(attention_block_sizes(runner, graph).values())
    if len(sizes) > 1 and not graph.has_own_block_sizes:
        raise UnsupportedError(f"the KV cache has blocks of several sizes: {sorted(sizes)}")
    if any(x.dim() != 4 or x.shape[2] != tables.block_sizes[groups[y]] for y, x in caches.items()):
        raise UnsupportedError("the attention back end cuts the KV cache into smaller blocks")
    # vLLM keeps FP8 values as bytes.
    caches = caches | {x: caches[x].view(graph.kv_dtype(x)) for x in graph.kv_scales}
    return {
        name: LayerCache._make([*cache.chunk(2, -1), tables.input_block_tables[groups[name]]])
        for name, cache in caches.items()
    }


def layer_states(runner: Any, graph: Graph) -> dict[str, LayerState]:
    layers, groups = runner.compilation_config.static_forward_context, _groups(runner)
    tables, ours = runner.block_tables.input_block_tables, runner.model_state
    return {
        x.layer: ours.layer_state(layers[x.layer], groups[x.layer], tables[groups[x.layer]])
        for x in graph.states
    }


@torch.inference_mode()
def clear_pool(runner: Any) -> None:
    for cache in _kv_caches(runner).values():
        cache.zero_()


def attention_block_sizes(runner: Any, graph: Graph) -> dict[int, int]:
    """Returns them by KV group. The other groups' blocks hold recurrent state."""
    groups, sizes = _groups(runner), runner.block_tables.block_sizes
    others = {groups[x.layer] for x in graph.states}
    return {group: size for group, size in enumerate(sizes) if group not in others}


def _groups(runner: Any) -> dict[str, int]:
    """Returns each layer's KV group."""
    groups = runner.kv_cache_config.kv_cache_groups
    return {name: index for index, group in enumerate(groups) for name in group.layer_names}


def _require_tested(runner: Any, layers: set[str]) -> None:
    groups = (x for x in chain(*runner.attn_groups) if layers.intersection(x.layer_names))
    for name in {group.backend.get_name() for group in groups}:
        if cause := next(backend_causes(name), None):
            raise UnsupportedError(cause)
    layout = _kv_layout(runner.vllm_config)
    if layout not in KV_LAYOUTS and runner.device.type != "cpu":  # cpu.py sets its own.
        raise UnsupportedError(f"the KV cache layout {layout} is untested")


def _kv_caches(runner: Any) -> dict[str, Any]:
    """Since 0.34 a layer's own view may be in smaller blocks than the scheduler's."""
    if hasattr(runner, "kv_caches_by_layer"):
        return runner.kv_caches_by_layer
    layers = runner.compilation_config.static_forward_context
    return {name: layer.kv_cache for name, layer in layers.items() if hasattr(layer, "kv_cache")}


def _kv_layout(config: Any) -> str:
    if hasattr(config.cache_config, "get_resolved_kv_cache_layout"):
        return config.cache_config.get_resolved_kv_cache_layout().name
    from vllm.config import set_current_vllm_config
    from vllm.v1.attention.backends.utils import get_kv_cache_layout

    with set_current_vllm_config(config):
        return get_kv_cache_layout()
