"""Traces the model that SGLang has loaded, in the plain form that it has for any device."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.model_executor.model_runner_components.attention_backend_setup import (
    configure_aux_hidden_state_capture,
)
from sglang.srt.runtime_context import get_forward, get_schedule
from torch.nn.functional import linear

from vllm_mpk.engines.fp8_layers import PlainProjection
from vllm_mpk.engines.sglang import experts, quantized, support
from vllm_mpk.engines.sglang.synthetic_steps import step_batch
from vllm_mpk.errors import UnsupportedError, refuse_used
from vllm_mpk.frontend.trace import trace
from vllm_mpk.frontend.trace_patches import TracePatches
from vllm_mpk.ir.formats import FP8
from vllm_mpk.ir.graph import Graph, Rank
from vllm_mpk.ir.specs import AttentionSpec
from vllm_mpk.ir.values import TOKENS
from vllm_mpk.ops.attention import attention, require_supported
from vllm_mpk.serving.settings import ServingSettings

# Attention modules set these where a kernel fuses their norms with RoPE.
_FUSIONS = ("use_jit_qk_norm_rope", "use_table_qk_norm_rope", "use_fused_qk_norm_rope")


def trace_model(runner: Any, settings: ServingSettings) -> Graph:
    """The graph names its attention layers by their ids."""
    model, config = runner.model, runner.model_config
    if cause := next(support.model_causes(config, runner.kv_cache_dtype), None):
        raise UnsupportedError(cause)
    if type(model).__name__.startswith("Transformers"):
        raise UnsupportedError("SGLang's transformers back end is not supported")
    zeros = torch.zeros(TOKENS, dtype=torch.int64)
    batch = step_batch(runner, zeros[:, None], zeros, zeros, zeros[:, None])

    def forward(ids: torch.Tensor, positions: torch.Tensor) -> dict[str, torch.Tensor]:
        return model.forward(ids, positions, batch)

    with runner.model_context(), get_forward().scoped(forward_batch=batch):
        _ask_for_aux_states(model, runner.spec_aux_config)
        with _plain_forms(model, config.dtype):
            graph = trace(model, forward, {}, Rank())
    if runner.kv_cache_dtype == FP8:
        graph = graph.with_fp8_kv(quantized.kv_scales(model))
    queries, requests = support.queries(), get_schedule().max_running_requests
    rows = requests * queries if requests else graph.max_rows
    graph = replace(graph, takes_wide_steps=settings.wide)
    return replace(graph, max_queries=queries, max_rows=rows, max_context=config.context_len)


def _ask_for_aux_states(model: torch.nn.Module, config: Any) -> None:
    """An EAGLE-3 drafter reads them. SGLang asks only once it has sized its KV pool."""
    configure_aux_hidden_state_capture(
        model=model,
        eagle_use_aux_hidden_state=config.eagle_use_aux_hidden_state,
        eagle_aux_hidden_state_layer_ids=config.eagle_aux_hidden_state_layer_ids,
        dflash_use_aux_hidden_state=False,
        dflash_target_layer_ids=None,
        is_dspark=False,
    )


@contextmanager
def _plain_forms(model: torch.nn.Module, dtype: torch.dtype) -> Iterator[None]:
    with TracePatches() as patches:
        patches.replace_attribute(UnquantizedLinearMethod, "apply", _project)
        for layer, weight in quantized.projections(model):
            patches.replace_attribute(layer, "quant_method", PlainProjection(weight))
        for name, source in list(sys.modules.items()):
            if name.startswith("sglang.srt.") and vars(source).get("_is_cuda"):
                patches.replace_attribute(source, "_is_cuda", False)  # It picks fused kernels.
        for name, module in model.named_modules():
            patches.use_native(module)
            # On a GPU this table is in float32. The kernel reads a copy, rounded as transformers'.
            if (table := module._buffers.get("cos_sin_cache")) is not None:
                patches.replace(module._buffers, "cos_sin_cache", table.to(dtype))
            if gemm := vars(module).get("dual_gemm"):  # On Blackwell it fuses the gate.
                patches.replace_attribute(gemm, "mode", None)
            for fusion in vars(module).keys() & _FUSIONS:
                patches.replace_attribute(module, fusion, False)
            for kind, forward in _FORWARDS.items():
                if isinstance(module, kind):
                    if type(module) is not kind:
                        raise UnsupportedError(
                            f"unknown operator: {type(module).__name__} ({name})"
                        )
                    patches.replace_attribute(module, "forward", partial(forward, name, module))
        yield


def _project(_: Any, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    return linear(x, layer.weight, bias)


def _attend(
    name: str,
    layer: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    forward_batch: Any,
    save_kv_cache: bool = True,
    positions: torch.Tensor | None = None,
    **options: Any,
) -> torch.Tensor:
    spec = AttentionSpec(
        name=name,
        layer=str(layer.layer_id),
        scale=layer.scaling,
        window=layer.sliding_window_size + 1,  # SGLang leaves out the token, and has -1 for all.
        soft_cap=float(layer.logit_cap or 0),
        soft_cap_function=layer.logit_capping_method,
        is_causal=layer.attn_type == AttentionType.DECODER,
        is_cross_attention=layer.is_cross_attention,
        is_chunked=layer.use_irope,
        has_anchored_window=layer.window_anchor_at_start,
        has_temperature=layer.xai_temperature_len > 0,
        shares_kv=not save_kv_cache or key is None,
        engine_options={
            f"{layer.pos_encoding_mode} positions": layer.pos_encoding_mode != "NONE",
            **{option: x is not None for option, x in options.items()},
        },
    )
    require_supported(spec)  # A layer that shares its KV has no key to rotate.
    if positions is not None:
        query, key = layer.rotary_emb(positions, query, key)
    query, key, value = (x.view(TOKENS, -1, layer.head_dim) for x in (query, key, value))
    return attention(query, key, value, spec).flatten(1)


def _head(
    name: str,
    processor: Any,
    ids: torch.Tensor,
    hidden: torch.Tensor,
    head: Any,
    forward_batch: Any,
    aux_hidden_states: Any = None,
) -> dict[str, torch.Tensor]:
    features = {
        "a masked vocabulary": processor.valid_vocab_size is not None,
        "a trie for beams": processor.beam_trie_output_head is not None,
        "auxiliary hidden states in one tensor": torch.is_tensor(aux_hidden_states),
    }
    refuse_used(name, features)
    logits = linear(hidden, head.weight)[:, : processor.vocab_size] * (processor.logit_scale or 1.0)
    if cap := processor.final_logit_softcapping:
        logits = torch.tanh(logits / cap) * cap
    auxiliary = {f"aux_{index}": x for index, x in enumerate(aux_hidden_states or ())}
    return {"hidden": hidden, "logits": logits, **auxiliary}


_FORWARDS: dict[type, Any] = {RadixAttention: _attend, LogitsProcessor: _head, **experts.FORWARDS}
