"""Finds a projection's FP8 weight among an engine's live tensors. vLLM and SGLang name them alike.

Every kernel that they run on Hopper with FP8 activations leaves one of these layouts:

| Scales              | Values                                     | Scales' shape              |
|---------------------|--------------------------------------------|----------------------------|
| Per tensor          | A [K, N] view of rows, maybe padded to 16  | [] or [1]                  |
| Per channel         | The same                                   | [N], [N, 1] or [1, N]      |
| Blocks              | [N, K], where N may be padded to 128       | [N / 128, K / 128]         |
| Experts, per tensor | [experts, N, K]                            | [experts]                  |
| Experts, otherwise  | The same                                   | As above, for each expert  |

The weight-only kernels, Marlin and Humming, repack the values into integers.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ops.dequantize import Quantized

_PLAIN_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# Stock needs the last two only to round its activations, which the megakernel does not do.
_KNOWN_TENSORS = {"weight", "bias", "weight_scale", "weight_scale_inv"}
_KNOWN_TENSORS |= {"input_scale", "input_scale_ub"}


class PlainProjection(NamedTuple):
    """Takes the place of a layer's `quant_method`, and leaves the activations unrounded."""

    weight: Quantized

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return nn.functional.linear(x, self.weight.dequantized(x.dtype), bias)


def is_plain(layer: Any, weight: str = "weight") -> bool:
    return getattr(getattr(layer, weight, None), "dtype", None) in _PLAIN_DTYPES


def fp8_projection(
    name: str, layer: Any, inputs: int, block: Sequence[int] | None, remedy: str
) -> Quantized:
    """`remedy` is the setting by which the engine leaves the values as they are."""
    values, scales = values_and_scales(name, layer, "weight", remedy)
    require_no_transform(name, layer)
    _require_known_tensors(name, layer)
    rows = values if block else values.t()  # `recognize` checks the strides, which tell a square.
    outputs = sum(layer.logical_widths)
    if not (0 <= len(rows) - outputs < 128 and 0 <= rows.shape[1] - inputs < 16):
        raise UnsupportedError(
            f"{name} has a weight of shape {list(values.shape)}, "
            f"for {inputs} inputs and {outputs} outputs"
        )
    if not block and scales.shape in ((len(rows),), (len(rows), 1), (1, len(rows))):
        scales = scales.view(-1, 1)[:outputs]
    return Quantized.recognize(name, rows[:outputs, :inputs], scales, tuple(block or ()))


def values_and_scales(
    name: str, layer: Any, weight: str, remedy: str
) -> tuple[torch.Tensor, torch.Tensor]:
    values, scales = getattr(layer, weight, None), getattr(layer, f"{weight}_scale_inv", None)
    if scales is None:  # Both kinds multiply the values, despite the name.
        scales = getattr(layer, f"{weight}_scale", None)
    if values is None or scales is None:
        method = type(layer.quant_method).__name__
        raise UnsupportedError(f"{name} is quantized by {method}, not to scaled FP8 values")
    if values.dtype == torch.int32:
        raise UnsupportedError(f"{name} is repacked, as for Marlin or Humming (use {remedy})")
    return values.detach(), scales.detach()


def require_no_transform(name: str, layer: Any) -> None:
    """A rotation of the inputs or outputs wraps the layer's method."""
    if hasattr(layer.quant_method, "quant_method"):
        method = type(layer.quant_method).__name__
        raise UnsupportedError(f"{name} has a transform around its quantized weight ({method})")


def _require_known_tensors(name: str, layer: Any) -> None:
    members = vars(layer) | layer._parameters | layer._buffers | layer._modules
    held = {key for key, x in members.items() if isinstance(x, torch.Tensor | nn.Module)}
    if unknown := sorted(held - _KNOWN_TENSORS):
        raise UnsupportedError(f"{name} has {', '.join(unknown)} beside its FP8 values and scales")
