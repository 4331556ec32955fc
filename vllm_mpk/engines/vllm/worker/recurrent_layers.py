"""vLLM's layers with recurrent state, spelled as their projections around one operator."""

from functools import partial
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.short_conv import ShortConv

from vllm_mpk.engines.vllm.worker.fused_kernels import plain_kernels
from vllm_mpk.frontend.trace_patches import TracePatches
from vllm_mpk.ir.specs import DeltaNetSpec, ShortConvSpec
from vllm_mpk.ops.delta_net import delta_net
from vllm_mpk.ops.short_conv import short_conv

LAYERS = (QwenGatedDeltaNetAttention, ShortConv)  # A subclass may keep another state.


def use_plain_forms(model: nn.Module, patches: TracePatches) -> None:
    for owner, name, kernel in plain_kernels():
        patches.replace_attribute(owner, name, kernel)
    for module in model.modules():
        if type(module) is QwenGatedDeltaNetAttention:
            for name in ("forward", "forward_cuda"):  # Qwen3.5 calls the second itself.
                patches.replace_attribute(module, name, partial(_gated_delta_net, module))
        elif type(module) is ShortConv:
            patches.replace_attribute(module, "forward", partial(_short_conv, module))
        elif hasattr(module, "use_fused_qk_norm_rope_gate"):
            patches.replace_attribute(module, "use_fused_qk_norm_rope_gate", False)


def _gated_delta_net(
    layer: Any, hidden_states: torch.Tensor, qkvz_input: None = None
) -> torch.Tensor:
    (qkvz, _), (ba, _) = layer.in_proj_qkvz(hidden_states), layer.in_proj_ba(hidden_states)
    key_heads, key_size = layer.num_k_heads // layer.tp_size, layer.head_k_dim
    heads, value_size = layer.num_v_heads // layer.tp_size, layer.head_v_dim
    if layer.gqa_interleaved_layout:
        q, k, v, z, b, a = layer.fix_query_key_value_ordering(qkvz, ba)
    else:
        q, k, v, z = qkvz.split([key_heads * key_size] * 2 + [heads * value_size] * 2, -1)
        q, k = (x.unflatten(-1, (key_heads, key_size)) for x in (q, k))
        v, z = (x.unflatten(-1, (heads, value_size)) for x in (v, z))
        b, a = layer.split_ba(ba)
    conv_dtype, state_dtype = layer.get_state_dtype()
    spec = DeltaNetSpec(
        name=layer.prefix,
        layer=layer.prefix,
        epsilon=layer.norm.eps,
        conv_dtype=conv_dtype,
        state_dtype=state_dtype,
        activation=layer.activation,
        gate_activation=layer.norm.activation,
        has_conv_bias=layer.conv1d.bias is not None,
    )
    weights = layer.conv1d.weight, layer.A_log, layer.dt_bias, layer.norm.weight
    return layer.out_proj(delta_net(q, k, v, z, b, a, *weights, spec).flatten(-2))[0]


def _short_conv(layer: Any, hidden_states: torch.Tensor, output: torch.Tensor) -> None:
    input_gate, output_gate, x = layer.in_proj(hidden_states)[0].chunk(3, -1)
    (conv_dtype,) = layer.get_state_dtype()
    spec = ShortConvSpec(name=layer.prefix, layer=layer.prefix, conv_dtype=conv_dtype)
    mixed = short_conv(input_gate, x, output_gate, layer.conv.weight, layer.conv.bias, spec)
    output.copy_(layer.out_proj(mixed)[0])
