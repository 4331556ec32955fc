"""Traces the model that SGLang has loaded, in the spelling that it has for any device."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.runtime_context import get_forward
from torch.nn.functional import linear

from vllm_mpk.engines.sglang import experts, support
from vllm_mpk.engines.sglang.scratch import decode_batch
from vllm_mpk.errors import UnsupportedError, refuse_used
from vllm_mpk.frontend.attention import ATTENTION_RULES, attention
from vllm_mpk.frontend.expressions import TOKENS
from vllm_mpk.frontend.trace import trace
from vllm_mpk.frontend.trace_patches import TracePatches
from vllm_mpk.ir.graph import Graph, Rank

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
        _plain_spelling(runner.model, runner.dtype),
    ):
        return trace(runner.model, forward, ATTENTION_RULES, Rank())


@contextmanager
def _plain_spelling(model: torch.nn.Module, dtype: torch.dtype) -> Iterator[None]:
    with TracePatches() as spelling:
        spelling.enter_context(patch.object(UnquantizedLinearMethod, "apply", _project))
        for name, source in list(sys.modules.items()):
            if name.startswith("sglang.srt.") and vars(source).get("_is_cuda"):
                spelling.replace(vars(source), "_is_cuda", False)  # it picks fused kernels
        for name, module in model.named_modules():
            spelling.use_native(module)
            # On a GPU this table is in float32. The kernel reads a copy, rounded as transformers'.
            if (table := module._buffers.get("cos_sin_cache")) is not None:
                spelling.replace(module._buffers, "cos_sin_cache", table.to(dtype))
            for fusion in vars(module).keys() & _FUSIONS:
                spelling.replace(vars(module), fusion, False)
            for kind, forward in _FORWARDS.items():
                if isinstance(module, kind):
                    if type(module) is not kind:
                        raise UnsupportedError(
                            f"unknown operator: {type(module).__name__} ({name})"
                        )
                    spelling.replace(vars(module), "forward", partial(forward, name, module))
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
    features = {
        "another layer's KV cache": not save_kv_cache or key is None,
        "attention that is not causal": layer.attn_type != AttentionType.DECODER,
        "cross-attention": layer.is_cross_attention,
        "chunked attention": layer.use_irope,
        "an anchored window": layer.window_anchor_at_start,
        "a temperature on attention": layer.xai_temperature_len > 0,
        f"{layer.pos_encoding_mode} positions": layer.pos_encoding_mode != "NONE",
        f"a cap by {layer.logit_capping_method}": layer.logit_capping_method != "tanh",
    }
    refuse_used(name, features | {option: x is not None for option, x in options.items()})
    if positions is not None:
        query, key = layer.rotary_emb(positions, query, key)
    heads = (x.view(TOKENS, -1, layer.head_dim) for x in (query, key, value))
    window = layer.sliding_window_size + 1  # SGLang leaves out the token itself, and has -1 for all
    cap = float(layer.logit_cap or 0)
    return attention(*heads, str(layer.layer_id), layer.scaling, window, cap).flatten(1)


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
