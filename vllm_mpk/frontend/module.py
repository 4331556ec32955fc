"""Traces a decoder that is written in plain PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from vllm_mpk.errors import UnsupportedError, refuse_used
from vllm_mpk.frontend.trace import trace
from vllm_mpk.ir.graph import Graph, Rank
from vllm_mpk.ir.specs import AttentionSpec
from vllm_mpk.ops.attention import attention


def trace_module(module: nn.Module) -> Graph:
    """The module maps token ids and positions, as [rows, tokens], to logits.

    The graph names its attention layers "0", "1", and so on.
    """

    def forward(ids: torch.Tensor, positions: torch.Tensor) -> dict[str, torch.Tensor]:
        with _Tracing() as tracing:
            logits = module(ids[None], positions[None])
        if not (torch.is_tensor(logits) and tracing.keys_and_values and tracing.projected):
            raise UnsupportedError(
                f"{type(module).__name__} must call scaled_dot_product_attention, "
                "and return logits from a linear layer"
            )
        return {"hidden": tracing.projected[-1], "logits": logits}

    return trace(module, forward, {}, Rank())


class Attending(TorchFunctionMode):
    """Keeps the keys and values of each call to PyTorch's attention, by its layer's name."""

    def __init__(self) -> None:
        super().__init__()
        self.keys_and_values: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return self._substitutes().get(function, function)(*args, **(kwargs or {}))

    def _substitutes(self) -> dict[Callable[..., Any], Callable[..., Any]]:
        return {functional.scaled_dot_product_attention: self._keep}

    def _keep(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        layer = str(len(self.keys_and_values))
        self.keys_and_values[layer] = key, value
        return self._attend(layer, query, key, value, *args, **kwargs)

    def _attend(self, layer: str, *args: Any, **kwargs: Any) -> torch.Tensor:
        return functional.scaled_dot_product_attention(*args, **kwargs)


class _Tracing(Attending):
    def __init__(self) -> None:
        super().__init__()
        self.projected: list[torch.Tensor] = []

    def _substitutes(self) -> dict[Callable[..., Any], Callable[..., Any]]:
        norms = dict.fromkeys((functional.rms_norm, torch.rms_norm), _rms_norm)
        return {**super()._substitutes(), **norms, functional.linear: self._project}

    def _project(self, input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        self.projected.append(input)
        return functional.linear(input, *args, **kwargs)

    def _attend(self, layer: str, *args: Any, **kwargs: Any) -> torch.Tensor:
        return _opaque_attention(layer, *args, **kwargs)


def _opaque_attention(
    layer: str,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    spec = AttentionSpec(
        name=f"attention layer {layer}",
        layer=layer,
        scale=query.shape[-1] ** -0.5 if scale is None else scale,
        is_causal=is_causal,
        has_mask=attn_mask is not None,
        has_dropout=dropout_p > 0,
        engine_options={"other axes than [rows, heads, tokens, head size]": query.dim() != 4},
    )
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    return attention(query, key, value, spec).transpose(1, 2)


def _rms_norm(
    input: torch.Tensor,
    normalized_shape: Sequence[int],
    weight: torch.Tensor | None = None,
    eps: float | None = None,
) -> torch.Tensor:
    """PyTorch's own spelling differs by device and release."""
    features = {
        "no weight": weight is None,
        "PyTorch's default eps (give one)": eps is None,
        "several axes": len(normalized_shape) > 1,
    }
    refuse_used("an RMS norm", features)
    assert weight is not None and eps is not None
    return weight * (input * torch.rsqrt(input.pow(2).mean(-1, keepdim=True) + eps))
