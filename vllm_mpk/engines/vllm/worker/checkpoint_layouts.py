"""Reads a layer's 4-bit weights as its checkpoint has them, before vLLM repacks them.

N counts outputs, K inputs and G groups of inputs. Experts have one more axis in front, and `w13_`
or `w2_` before each name. Lower bits come first, but for AWQ's order within a word.

| Form               | Values                           | Scales                | Zero points    |
|--------------------|----------------------------------|-----------------------|----------------|
| GPTQ               | qweight, int32 [K/8, N]          | scales [G, N]         | Always 8       |
| AWQ                | qweight, int32 [K, N/8]          | scales [G, N]         | [G, N/8]       |
| Either, for Triton | qweight, uint8 [N, K/2]          | scales [N, G]         | [N/2, G], or 8 |
| compressed-tensors | weight_packed, int32 [N, K/8]    | weight_scale [N, G]   | [N/8, G], or 8 |
| NVFP4              | weight(_packed), uint8 [N, K/2]  | The same, in e4m3     | None           |
| MXFP4              | The same                         | The same, in e8m0     | None           |

Older releases of vLLM transpose all of compressed-tensors' integer experts.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import torch

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.formats import FP8

_ROLES = (
    ("qweight", "weight_packed", "weight"),
    ("scales", "weight_scale"),
    ("qzeros", "weight_zero_point"),
)
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # These hold a word's eight outputs.
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_SYMMETRIC_ZERO, _EXPONENT_BIAS = 8, 127

Tensors = Mapping[str, torch.Tensor]


class Stored(NamedTuple):
    """One matrix, or one for each expert. The tensors share no memory with the layer's."""

    kind: Literal["int4", "nvfp4", "mxfp4"]
    values: torch.Tensor  # uint8 [..., N, K / 2]
    scales: torch.Tensor  # [..., N, G]
    zeros: torch.Tensor | None = None  # uint8 [..., N, G]
    global_scale: torch.Tensor | None = None  # float32 [...]

    def dequantized(self, outputs: slice = slice(None)) -> torch.Tensor:
        scales = self.scales[..., outputs, :, None].float()
        codes = nibbles(self.values[..., outputs, :]).unflatten(-1, (scales.shape[-2], -1))
        if self.kind == "int4":
            zeros = _SYMMETRIC_ZERO if self.zeros is None else self.zeros[..., outputs, :, None]
            return ((codes.float() - zeros) * scales).flatten(-2)
        if self.global_scale is None:
            scales = (scales - _EXPONENT_BIAS).exp2()
        else:
            scales = scales * self.global_scale[..., None, None, None]
        table = scales.new_tensor([*_E2M1, *(-x for x in _E2M1)])
        return (table[codes.int()] * scales).flatten(-2)


def roles(tensors: Tensors) -> tuple[torch.Tensor | None, ...]:
    """Returns the values, if those have several weights to an element, the scales and the zeros."""
    values, scales, zeros = (
        next((tensors[x] for x in names if x in tensors), None) for names in _ROLES
    )
    is_packed = values is not None and values.dtype in (torch.int32, torch.uint8)
    return values if is_packed else None, scales, zeros


def read(tensors: Tensors, inputs: int) -> Stored:
    """The names have no prefix. An UnsupportedError's message is to follow the layer's name."""
    values, scales, zeros = roles(tensors)
    if values is None or scales is None:
        raise UnsupportedError("has no 4-bit values with scales")
    if scales.dtype == torch.uint8:
        stored = Stored("mxfp4", _own(values), _own(scales))
    elif scales.dtype == FP8:
        stored = Stored("nvfp4", _own(values), _own(scales), None, _global_scale(tensors, values))
    elif values.shape[-1] == scales.shape[-1]:  # The outputs are last.
        # vLLM loads only symmetric GPTQ, and ignores its zero points.
        zeros = None if zeros is None or "qweight" in tensors else nibbles(zeros).mT
        stored = Stored("int4", _own(values.mT).view(torch.uint8), _own(scales.mT), zeros)
    elif "qweight" in tensors and values.dtype == torch.int32 and zeros is not None:
        stored = _awq(values, scales, zeros)
    else:
        zeros = None if zeros is None else nibbles(zeros.mT).mT
        stored = Stored("int4", _own(values).view(torch.uint8), _own(scales), zeros)
    *outputs, groups = stored.scales.shape
    has_zeros_for_each = stored.zeros is None or stored.zeros.shape == stored.scales.shape
    if stored.values.shape != (*outputs, inputs / 2) or inputs % groups or not has_zeros_for_each:
        raise UnsupportedError(
            f"has values of shape {list(values.shape)} and scales of shape "
            f"{list(scales.shape)}, which are not 4-bit weights for {inputs} inputs"
        )
    return stored


def nibbles(packed: torch.Tensor) -> torch.Tensor:
    """Gives each four bits along the last axis a byte of their own."""
    pairs = _own(packed).view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def _own(x: torch.Tensor) -> torch.Tensor:
    return x.new_empty(x.shape).copy_(x)


def _awq(values: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor) -> Stored:
    def by_output(words: torch.Tensor) -> torch.Tensor:
        return nibbles(words).unflatten(-1, (-1, 8))[..., _AWQ_NIBBLES].flatten(-2).mT

    pairs = by_output(values[..., 0::2, :]) | by_output(values[..., 1::2, :]) << 4
    return Stored("int4", _own(pairs), _own(scales.mT), by_output(zeros))


def _global_scale(tensors: Tensors, values: torch.Tensor) -> torch.Tensor:
    """vLLM gives joined matrices one global scale: the largest stored, or an expert's gate's.

    compressed-tensors stores its inverse.
    """
    each = tensors.get("weight_scale_2", tensors.get("weight_global_scale"))
    if each is None:
        raise UnsupportedError("has scales in FP8, but no global scale")
    shared = each.max() if values.dim() == 2 else each.view(len(values), -1)[:, 0]
    return _own(shared) if "weight_scale_2" in tensors else 1 / shared
