"""Finds the layers whose KV cache is FP8, and the live tensors that hold their scales.

vLLM's back ends divide by these tensors when they write, and multiply by them when they read. A
reload or a wake-up writes into the same memory, as vLLM's own CUDA graphs need.
"""

from collections.abc import Mapping
from typing import Any

import torch

from vllm_mpk.engines.vllm.support import FP8_KV_DTYPES, kv_dtype_causes
from vllm_mpk.errors import UnsupportedError


def fp8_kv_scales(
    layers: Mapping[str, Any], model_dtype: torch.dtype
) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """A checkpoint or a list of skipped layers may give an attention layer a dtype of its own."""
    for layer in layers.values():
        if cause := next(kv_dtype_causes(layer.kv_cache_dtype, model_dtype), None):
            raise UnsupportedError(cause)
    scales = {
        name: (layer._k_scale, layer._v_scale)
        for name, layer in layers.items()
        if layer.kv_cache_dtype in FP8_KV_DTYPES
    }
    if 0 < len(scales) < len(layers) and any(x.sliding_window for x in layers.values()):
        raise UnsupportedError(
            "with a sliding window, --kv-cache-dtype-skip-layers gives the KV cache blocks of "
            "several sizes"
        )
    return scales
