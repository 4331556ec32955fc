"""Spells transformers' layers with recurrent state as their projections and one opaque operator.

transformers has no interface for these as it has for attention, so they are known by class.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.specs import DeltaNetSpec, ShortConvSpec
from vllm_mpk.ops.delta_net import delta_net
from vllm_mpk.ops.short_conv import short_conv


def _flat_delta_net(module: Any, hidden_states: torch.Tensor, **_: Any) -> torch.Tensor:
    sizes = [module.key_dim, module.key_dim, module.value_dim]
    query, key, value = module.in_proj_qkv(hidden_states).split(sizes, -1)
    gate, beta, decay = (getattr(module, f"in_proj_{x}")(hidden_states) for x in "zba")
    keys = (x.unflatten(-1, (-1, module.head_k_dim)) for x in (query, key))
    values = (x.unflatten(-1, (-1, module.head_v_dim)) for x in (value, gate))
    return _delta_net(module, *keys, *values, beta, decay)


def _interleaved_delta_net(module: Any, hidden_states: torch.Tensor, **_: Any) -> torch.Tensor:
    projected = module.in_proj_qkvz(hidden_states), module.in_proj_ba(hidden_states)
    return _delta_net(module, *module.fix_query_key_value_ordering(*projected))


def _delta_net(module: Any, *inputs: torch.Tensor) -> torch.Tensor:
    """The config may name the dtype that engines keep the recurrent state in."""
    state_dtype = getattr(module, _STATE_DTYPE)
    spec = DeltaNetSpec(
        name=f"linear attention layer {module.layer_idx}",
        layer=str(module.layer_idx),
        epsilon=module.norm.variance_epsilon,
        activation=module.activation,
        gate_activation=getattr(module.norm, "activation", "silu"),
        has_conv_bias=module.conv1d.bias is not None,
        state_dtype=state_dtype and getattr(torch, state_dtype),
    )
    query, key, value, gate, beta, decay = inputs
    weights = module.conv1d.weight, module.A_log, module.dt_bias, module.norm.weight
    heads = delta_net(query, key, value, gate, beta, decay, *weights, spec)
    return module.out_proj(heads.flatten(-2))


def _short_conv(module: Any, hidden_states: torch.Tensor, **_: Any) -> torch.Tensor:
    before, after, x = module.in_proj(hidden_states).chunk(3, -1)
    spec = ShortConvSpec(name=f"convolution layer {module.layer_idx}", layer=str(module.layer_idx))
    return module.out_proj(short_conv(before, x, after, module.conv.weight, module.conv.bias, spec))


def _first_axis(module: Any, waves: torch.Tensor) -> torch.Tensor:
    """M-RoPE picks each frequency from one of three axes, whose positions are equal in text."""
    return torch.cat([waves[0], waves[0]], -1)


_STATE_DTYPE = "vllm_mpk_state_dtype"
_METHODS: dict[str, tuple[str, Callable[..., torch.Tensor]]] = {
    "Qwen3_5GatedDeltaNet": ("forward", _flat_delta_net),
    "Qwen3_5MoeGatedDeltaNet": ("forward", _flat_delta_net),
    "Qwen3NextGatedDeltaNet": ("forward", _interleaved_delta_net),
    "Lfm2ShortConv": ("forward", _short_conv),
    "Lfm2MoeShortConv": ("forward", _short_conv),
    "Qwen3_5TextRotaryEmbedding": ("recomposition_frequencies", _first_axis),
    "Qwen3_5MoeTextRotaryEmbedding": ("recomposition_frequencies", _first_axis),
}


def make_state_opaque(copy: Any) -> None:
    """Changes the modules of a model's structural copy."""
    for module in copy.modules():
        if (kind := type(module).__name__) in _METHODS:
            name, method = _METHODS[kind]
            if name in vars(module):
                raise UnsupportedError(f"a {kind} has a {name} of its own")
            setattr(module, name, partial(method, module))
            setattr(module, _STATE_DTYPE, getattr(copy.config, "mamba_ssm_dtype", None))
