"""Stands in for the operators that make a DFlash drafter's context KV. Importing this adds them."""

from typing import Any

import torch
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.models import qwen3_dflash

from vllm_mpk.ops.norm import rms_norm


def _rms_norm(result: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, epsilon: float) -> None:
    """A weight of two axes has a row for each index of the input's first axis."""
    if weight.dim() == 2:
        weight = weight.view(len(weight), *[1] * (x.dim() - 2), -1)
    result.copy_(rms_norm(x, weight, 0.0, epsilon))


def _rotary_embedding(
    positions: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor | None,
    head_size: int,
    table: torch.Tensor,
    is_neox: bool,
) -> None:
    cos, sin = table[positions].float()[:, None].chunk(2, -1)
    for x in (query,) if key is None else (query, key):
        heads = x.view(len(positions), -1, head_size)[..., : table.shape[1]]
        first, second = heads.chunk(2, -1) if is_neox else (heads[..., ::2], heads[..., 1::2])
        first[:], second[:] = first * cos - second * sin, second * cos + first * sin


def _are_plain(projections: list[Any]) -> bool:
    return all(isinstance(x.quant_method, UnquantizedLinearMethod) for x in projections)


# No weight is repacked here, so the drafter can join its layers' as on a GPU, and give that graph.
qwen3_dflash._reads_raw_weights = _are_plain

_operators = torch.library.Library("_C", "FRAGMENT")
for _function, _arguments in {
    _rms_norm: "Tensor(a!) result, Tensor input, Tensor? weight, float epsilon",
    _rotary_embedding: "Tensor positions, Tensor(a!) query, Tensor(b!)? key, int head_size, "
    "Tensor cos_sin_cache, bool is_neox",
}.items():
    if not hasattr(torch.ops._C, _name := _function.__name__[1:]):
        _operators.define(f"{_name}({_arguments}) -> ()")
        _operators.impl(_name, _function, "CPU")
