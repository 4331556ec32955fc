"""Chooses an attention kernel that stock can run over an FP8 KV cache."""

from importlib.util import find_spec
from typing import Any


def fp8_attention_options() -> dict[str, Any]:
    """vLLM would take FlashAttention 4 for such a cache, even where its CuTe DSL is missing."""
    return {} if find_spec("cutlass") else {"attention_config": {"flash_attn_version": 3}}
