"""Attention as one opaque operator, which a trace calls in place of a model's own."""

from typing import Any

import torch

from vllm_mpk.frontend.builder import Builder
from vllm_mpk.frontend.expressions import Elements


@torch.library.custom_op("vllm_mpk::attention", mutates_args=())
def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    layer: str,
    scale: float,
    window: int,
    soft_cap: float,
) -> torch.Tensor:
    """Over [..., tokens, heads, head size]. See `graph.Attend`."""
    raise RuntimeError("vllm_mpk::attention exists only in traces")


attention.register_fake(lambda query, *_: query.new_empty(query.shape))


def _rule(builder: Builder, query: Any, *args: Any) -> Elements:
    return Elements.of(builder.attend(query, *args), query.index.shape)


ATTENTION_RULES = {"vllm_mpk.attention": _rule}
