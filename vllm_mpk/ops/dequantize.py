"""Quantised weights. An adapter spells a layer over `Quantized.dequantized`, as if it were plain.

Nothing is dequantised in a trace. The operator makes no node, only a weight that has a format, and
the projection or the experts that take it read its values and scales in place.
"""

from dataclasses import dataclass
from typing import Any, Self

import torch

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.builder import Builder
from vllm_mpk.ir.formats import FP8, FP8_BLOCKS, FP8_FORMATS, FP8_ROWS, Fp8
from vllm_mpk.ir.graph import Weight
from vllm_mpk.ir.values import Matrix, matrix
from vllm_mpk.ops.registry import rule


@dataclass(frozen=True, eq=False)
class Quantized:
    """Views of an engine's live tensors. They must be made before a trace begins."""

    name: str
    values: torch.Tensor  # [outputs, inputs], or [experts, outputs, inputs]
    scales: torch.Tensor
    format: Fp8

    @classmethod
    def recognize(
        cls,
        name: str,
        values: torch.Tensor,
        scales: torch.Tensor,
        block: tuple[int, ...] | None = None,
    ) -> Self:
        """Finds the format, or declines the tensors by name.

        Without a `block`, the scales must broadcast to one for each output.
        """
        if values.dtype != FP8:
            raise UnsupportedError(f"{name} is quantized to {values.dtype}, not to {FP8}")
        if scales.dtype != torch.float32:
            raise UnsupportedError(f"{name} has scales of {scales.dtype}, not of torch.float32")
        if values.dim() not in (2, 3) or values.stride(-1) != 1:
            raise UnsupportedError(
                f"{name} has shape {list(values.shape)} and strides {list(values.stride())}, "
                "which are not contiguous rows"
            )
        if block and tuple(block) != (FP8_BLOCKS.block_outputs, FP8_BLOCKS.block_inputs):
            size = " x ".join(map(str, block))
            raise UnsupportedError(f"{name} has scales for blocks of {size}, not of 128 x 128")
        format = FP8_BLOCKS if block else FP8_ROWS
        shape = (*values.shape[:-2], *format.scales_shape(*values.shape[-2:]))
        if not (scales.shape == shape or (not block and _broadcasts(scales, shape))):
            raise UnsupportedError(
                f"{name} has scales of shape {list(scales.shape)}, not {list(shape)}"
            )
        return cls(name, _plain_view(values), _plain_view(scales).expand(shape), format)

    @classmethod
    def of(cls, name: str, weight: torch.Tensor, format: Fp8) -> Self:
        """Quantises a weight. Its rows are padded to 16 bytes, as a TMA copy needs."""
        values, scales = format.quantize(weight.detach())
        *outer, inputs = values.shape
        padded = values.new_zeros(*outer, inputs + -inputs % 16)[..., :inputs]
        return cls(name, padded.copy_(values), scales, format)

    def dequantized(self, dtype: torch.dtype) -> torch.Tensor:
        return _dequantize(self.values, self.scales, self.name, self.format.name, dtype)


def _broadcasts(x: torch.Tensor, shape: tuple[int, ...]) -> bool:
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    return x.dim() <= len(shape) and all(size in (1, wanted) for size, wanted in pairs)


def _plain_view(x: torch.Tensor) -> torch.Tensor:
    """Engines subclass their parameters, and a trace must not run those classes' code."""
    return x.detach().as_subclass(torch.Tensor)


@torch.library.custom_op("vllm_mpk::dequantize", mutates_args=())
def _dequantize(
    values: torch.Tensor, scales: torch.Tensor, name: str, format: str, dtype: torch.dtype
) -> torch.Tensor:
    return FP8_FORMATS[format].widen(values, scales).to(dtype).contiguous()


@_dequantize.register_fake
def _shape_only(
    values: torch.Tensor, scales: torch.Tensor, name: str, format: str, dtype: torch.dtype
) -> torch.Tensor:
    return values.new_empty(values.shape, dtype=dtype)


@rule("vllm_mpk.dequantize")
def _with_format(
    builder: Builder, values: Any, scales: Any, name: str, format: str, dtype: torch.dtype
) -> Matrix:
    stored, factors = (builder.weights[matrix(x, transposed=False).name] for x in (values, scales))
    weight = Weight(f"{name}:{format}", 0, len(stored), FP8_FORMATS[format])
    if builder.weights.setdefault(weight.name, stored) is not stored:
        raise UnsupportedError(f"two quantized weights are named {name}")
    builder.weights[weight.scales_name] = factors
    return Matrix(weight)
