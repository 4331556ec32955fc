"""Traces the model that vLLM has loaded, with rules for vLLM's own operators."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import vllm.ir
from torch import nn
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention.attention import Attention
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.rotary_embedding import MRotaryEmbedding, RotaryEmbedding

from vllm_mpk.engines.fp8_layers import PlainProjection
from vllm_mpk.engines.vllm.support import adjusts_logits, has_wider_head, takes_wide_steps
from vllm_mpk.engines.vllm.worker import experts, quantized, ranks, repacked
from vllm_mpk.engines.vllm.worker.id_masks import with_id_masks
from vllm_mpk.engines.vllm.worker.kv_scales import fp8_kv_scales
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.frontend.trace import Forward, trace
from vllm_mpk.frontend.trace_patches import TracePatches
from vllm_mpk.ir.builder import Builder
from vllm_mpk.ir.graph import Graph
from vllm_mpk.ir.specs import AttentionSpec
from vllm_mpk.ir.values import (
    TOKENS,
    Elements,
    Empty,
    StepInput,
    describe,
    matrix,
    require_input,
    shape_of,
)
from vllm_mpk.ops.attention import attend, require_supported
from vllm_mpk.ops.elementwise import add
from vllm_mpk.ops.linear import project
from vllm_mpk.ops.norm import normalize, normalize_unweighted
from vllm_mpk.ops.registry import Rule
from vllm_mpk.ops.rotary import position_angles, rotate


def trace_model(model: Any, config: Any) -> Graph:
    """The graph names its attention layers as vLLM does, and has none of a drafter's."""
    if config.speculative_config and getattr(model, "_has_oov_mm_tokens", False):
        # An n-gram's drafts come from the prompt, and the kernel would look them up.
        raise UnsupportedError("speculation is not supported with media tokens past the vocabulary")
    if getattr(model, "_suppress_token_ids", None):
        raise UnsupportedError("the generation config's suppress_tokens are not supported")
    layers = attention_layers(config)
    own = {name: x for name, x in layers.items() if not getattr(x, "is_draft_layer", False)}
    graph = trace_in_vllm(model, target_forward(model, config), config, describe_layers(own))
    adjusts = adjusts_logits(config) and graph.logits.size == config.model_config.get_vocab_size()
    return replace(graph, max_queries=1 + config.num_speculative_tokens, adjusts_logits=adjusts)


def attention_layers(config: Any) -> dict[str, Any]:
    context = config.compilation_config.static_forward_context
    layers = {name: layer for name, layer in context.items() if not experts.is_experts(layer)}
    if not config.model_config.is_hybrid:
        return layers
    from vllm_mpk.engines.vllm.worker.recurrent_layers import LAYERS

    return {name: layer for name, layer in layers.items() if type(layer) not in LAYERS}


def describe_layers(layers: Mapping[str, Any]) -> dict[str, AttentionSpec]:
    return {name: _describe_attention(name, layers) for name in layers}


def target_forward(model: Any, config: Any) -> Forward:
    """The auxiliary hidden states that a drafter asks for are the results aux_0, aux_1, etc."""
    receive = ranks.receiver(model, config.model_config.dtype)

    def forward(ids: torch.Tensor, positions: torch.Tensor) -> dict[str, torch.Tensor]:
        received = receive(positions)
        output = model(
            input_ids=None if received else ids,
            positions=positions,
            intermediate_tensors=received,
            inputs_embeds=None,
        )
        output, auxiliary = output if isinstance(output, tuple) else (output, ())
        if not torch.is_tensor(output):
            return ranks.as_results(output)
        results = {"hidden": output, **{f"aux_{i}": x for i, x in enumerate(auxiliary)}}
        if has_wider_head(config):
            return results
        return {**results, "logits": model.compute_logits(output)}

    return forward


def trace_in_vllm(
    model: nn.Module,
    forward: Forward,
    config: Any,
    specs: Mapping[str, AttentionSpec],
    further_rules: Mapping[str, Rule] | None = None,
) -> Graph:
    """`model` holds every module that `forward` runs, and `specs` describes their attention."""
    for spec in specs.values():
        require_supported(spec)
    layers = attention_layers(config)
    caches = {spec.layer: layers[spec.layer] for spec in specs.values()}
    kv_scales = fp8_kv_scales(caches, config.model_config.dtype)
    rules = with_id_masks({**_RULES, **(further_rules or {})}, config.model_config.get_vocab_size())
    rules["vllm.unified_attention_with_output"] = functools.partial(_attention, specs, {})
    with (
        set_current_vllm_config(config),
        set_forward_context(None, config, num_tokens=TOKENS, slot_mapping={}, skip_compiled=True),
        vllm.ir.enable_torch_wrap(True),
        _plain_forms(model, config.model_config),
    ):
        graph = trace(model, forward, rules, ranks.own_rank()).with_fp8_kv(kv_scales)
    rows = config.scheduler_config.max_num_seqs * (1 + config.num_speculative_tokens)
    graph = replace(graph, takes_wide_steps=takes_wide_steps(config))
    return replace(graph, max_rows=rows, max_context=config.model_config.max_model_len)


@contextmanager
def _plain_forms(model: nn.Module, settings: Any) -> Iterator[None]:
    """Takes LoRA's wrappers off, and has quantised layers and custom operators use PyTorch."""
    dtype = settings.dtype
    with TracePatches() as patches:
        if settings.is_hybrid:  # Older releases lack these layers.
            from vllm_mpk.engines.vllm.worker.recurrent_layers import use_plain_forms

            use_plain_forms(model, patches)
        for owner, name, method in ranks.plain_collectives():
            patches.replace_attribute(owner, name, method)
        for layer, weight in quantized.projections(model):
            patches.replace_attribute(layer, "quant_method", PlainProjection(weight))
            # By this, the model would fuse the rounding of the layer's input into its producer.
            patches.replace_attribute(layer, "_input_quant_key", None)
            if (followed := repacked.of(layer)) and followed.biases:
                patches.replace(layer._parameters, "bias", followed.biases[""])
        for module in list(model.modules()):
            for name, child in module._modules.items():
                if hasattr(child, "base_layer"):
                    patches.replace(module._modules, name, getattr(child, "base_layer"))  # noqa: B009
            if hasattr(module, "forward_native"):
                patches.use_native(module)
            if type(module) is MRotaryEmbedding:  # In decode its axes agree, so it is plain RoPE.
                plain_rope = functools.partial(RotaryEmbedding.forward_native, module)
                patches.replace_attribute(module, "_forward_method", plain_rope)
            if isinstance(module, Attention):  # Only stock rounds its queries to FP8.
                patches.replace_attribute(module, "query_quant", None)
            if "_aux_hidden_states" in vars(module):  # Its hooks would leave fake tensors there.
                patches.replace_attribute(module, "_aux_hidden_states", [])
            table = module._buffers.get("cos_sin_cache")
            if isinstance(module, RotaryEmbedding) and table is not None and table.dtype != dtype:
                # Stock rounds this table as it runs, and may then drop it. So we keep a copy.
                patches.replace(module._buffers, "cos_sin_cache", table.to(dtype))
            if isinstance(module, GateLinear):
                patches.replace_attribute(module, "forward", super(GateLinear, module).forward)
            if experts.is_scaling_router(module):
                patches.replace_attribute(module, "forward", experts.plain_router(module))
            if experts.is_experts(module):
                patches.replace_attribute(module, "_forward_entry", experts.plain_forward(module))
        yield


def _describe_attention(name: str, layers: Mapping[str, Any]) -> AttentionSpec:
    """A layer may share the KV cache of another of these, whose keys the trace then gives it."""
    if type(layer := layers[name]) is not Attention:
        raise UnsupportedError(f"unknown operator: {type(layer).__name__} ({name})")
    impl = getattr(layer.impl, "general_impl", layer.impl)  # A composite lacks some settings.
    return AttentionSpec(
        name=name,
        layer=layer.kv_sharing_target_layer_name or name,
        scale=impl.scale,
        window=layer.sliding_window or 0,
        soft_cap=getattr(impl, "logits_soft_cap", None) or 0.0,
        is_causal=layer.attn_type == "decoder",
        is_cross_attention=layer.attn_type == "encoder_decoder",
        has_alibi=getattr(impl, "alibi_slopes", None) is not None,
        sinks=impl.sinks if layer.has_sink else None,
        shares_kv=layer.kv_sharing_target_layer_name not in (None, *layers),
    )


def _attention(
    specs: Mapping[str, AttentionSpec],
    latest_kv: dict[str, tuple[Any, Any]],
    builder: Builder,
    query: Any,
    key: Any,
    value: Any,
    output: Elements,
    layer_name: Any,
    output_scale: None = None,
    output_block_scale: None = None,
    kv_cache_dummy_dep: None = None,
    unquantized_query: None = None,
) -> None:
    name = getattr(layer_name, "value", layer_name)
    if not isinstance(output.source, Empty) or output_scale is not None:
        raise UnsupportedError(f"unknown operator: {name} with a fused output")
    if (owner := specs[name].layer) == name:
        latest_kv[name] = key, value
    elif owner not in latest_kv:
        raise UnsupportedError(f"{name} uses the KV cache of a layer that has not run before it")
    output.source.content = attend(builder, query, *latest_kv[owner], specs[name])


def _rms_norm(
    builder: Builder, x: Any, weight: Any, epsilon: float, variance_size: int | None = None
) -> Elements:
    if variance_size is not None:
        raise UnsupportedError("unknown operator: an RMS norm over part of its input")
    if weight is None:
        return normalize_unweighted(builder, x, epsilon)
    return normalize(builder, x, weight, epsilon)


def _fused_add_rms_norm(builder: Builder, x: Any, residual: Any, *norm: Any) -> Any:
    total = add(builder, residual, x)
    return _rms_norm(builder, total, *norm), total


def _rotated(
    builder: Builder, positions: Any, x: Any, size: int, table: Any, is_neox: bool
) -> Elements:
    require_input(positions, StepInput.POSITIONS)
    angles = position_angles(builder, matrix(table, transposed=False))
    if not builder.activation(x).is_token_major:
        raise UnsupportedError("unknown operator: RoPE of permuted columns")
    return rotate(builder, x, angles, size, not is_neox)


def _rotary_embedding(
    builder: Builder, positions: Any, query: Any, key: Any, size: int, table: Any, is_neox: bool
) -> list[Elements]:
    return [_rotated(builder, positions, x, size, table, is_neox) for x in (query, key)]


def _copy(builder: Builder, output: Any, value: Any) -> Any:
    """A layer may hand its result over in a tensor that its caller made."""
    is_fresh = isinstance(output, Elements) and isinstance(output.source, Empty) and not output.node
    if not is_fresh or shape_of(output) != shape_of(value):
        raise UnsupportedError(f"unknown operator: a copy that overwrites {describe(output)}")
    return value


_RULES: dict[str, Rule] = {
    "aten.empty_like": lambda builder, x, **layout: Elements.of(Empty(), shape_of(x)),
    "aten.copy": _copy,
    "vllm_ir.rms_norm": _rms_norm,
    "vllm_ir.fused_add_rms_norm": _fused_add_rms_norm,
    "vllm_ir.rotary_embedding": _rotary_embedding,
    "vllm_ir.rotary_embedding_query_only": _rotated,
    "vllm.cuda_skinny_unquantized_gemm": lambda builder, x, weight: project(
        builder, x, weight.flipped()
    ),
    # Attention layers pass it the key and value that they attend to, and Attend stores those.
    "vllm.unified_kv_cache_update": lambda builder, key, value, layer_name: None,
}
