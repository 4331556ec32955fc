"""Traces the model that SGLang has loaded, in the plain form that it has for any device."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.runtime_context import get_forward
from torch.nn.functional import linear

from vllm_mpk.engines.sglang import experts, support
from vllm_mpk.engines.sglang.synthetic_steps import decode_batch
from vllm_mpk.errors import UnsupportedError, refuse_used
from vllm_mpk.frontend.trace import trace
from vllm_mpk.frontend.trace_patches import TracePatches
from vllm_mpk.ir.graph import Graph, Rank
from vllm_mpk.ir.specs import AttentionSpec
from vllm_mpk.ir.values import TOKENS
from vllm_mpk.ops.attention import attention, require_supported

# Attention modules set these where a kernel fuses their norms with RoPE.
_FUSIONS = ("use_jit_qk_norm_rope", "use_table_qk_norm_rope", "use_fused_qk_norm_rope")


def trace_model(runner: Any) -> Graph:
    """The graph names its attention layers by their ids."""
    support.require_supported_runner(runner)
    batch = decode_batch(runner, *torch.zeros(4, TOKENS, dtype=torch.int64))

    def forward(ids: torch.Tensor, positions: torch.Tensor) -> dict[str, torch.Tensor]:
        return runner.model.forward(ids, positions, batch)

    with (
        runner.model_context(),
        get_forward().scoped(forward_batch=batch),
        _plain_forms(runner.model, runner.dtype),
    ):
        return trace(runner.model, forward, {}, Rank())


@contextmanager
def _plain_forms(model: torch.nn.Module, dtype: torch.dtype) -> Iterator[None]:
    with TracePatches() as patches:
        patches.replace_attribute(UnquantizedLinearMethod, "apply", _project)
        for name, source in list(sys.modules.items()):
            if name.startswith("sglang.srt.") and vars(source).get("_is_cuda"):
                patches.replace_attribute(source, "_is_cuda", False)  # It picks fused kernels.
        for name, module in model.named_modules():
            patches.use_native(module)
            # On a GPU this table is in float32. The kernel reads a copy, rounded as transformers'.
            if (table := module._buffers.get("cos_sin_cache")) is not None:
                patches.replace(module._buffers, "cos_sin_cache", table.to(dtype))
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
        "hidden states from several layers": aux_hidden_states is not None,
    }
    refuse_used(name, features)
    logits = linear(hidden, head.weight)[:, : processor.vocab_size] * (processor.logit_scale or 1.0)
    if cap := processor.final_logit_softcapping:
        logits = torch.tanh(logits / cap) * cap
    return {"hidden": hidden, "logits": logits}


_FORWARDS: dict[type, Any] = {RadixAttention: _attend, LogitsProcessor: _head, **experts.FORWARDS}
