"""How a GEMM's weights are stored. Projections, experts and the LM head share these formats.

A format is one policy here, and its twin of the same name in csrc/gemm/formats.cuh. Activations
stay 16-bit in every format, and scales multiply the fp32 partial sums.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch

FP8 = torch.float8_e4m3fn
FP8_MAX = torch.finfo(FP8).max


@dataclass(frozen=True)
class WeightFormat(ABC):
    """A matrix is [..., outputs, inputs]. Its scales, if it has any, are [..., rows, columns]."""

    name: str  # The CUDA twin, stored tunings and refusals know the format by this.

    dtype: ClassVar[torch.dtype | None] = None  # The values have this, or else the model's dtype.

    @abstractmethod
    def scale_rows(self, outputs: range) -> range:
        """Returns the rows of the scales that these outputs need. It is empty without scales."""

    @abstractmethod
    def bytes(self, outputs: int, inputs: int, model_dtype: torch.dtype = torch.bfloat16) -> int:
        """A GEMM with such a matrix reads this much."""

    @abstractmethod
    def widen(
        self, values: torch.Tensor, scales: torch.Tensor | None, first: int = 0
    ) -> torch.Tensor:
        """Returns float32 weights. `values` may be a matrix's outputs from `first` on."""

    def can_start_at(self, output: int) -> bool:
        """Says whether a matrix may be cut before this output, which no scale may straddle."""
        return True


@dataclass(frozen=True)
class Plain(WeightFormat):
    """The weights have the model's dtype."""

    def scale_rows(self, outputs: range) -> range:
        return range(0)

    def bytes(self, outputs: int, inputs: int, model_dtype: torch.dtype = torch.bfloat16) -> int:
        return outputs * inputs * model_dtype.itemsize

    def widen(
        self, values: torch.Tensor, scales: torch.Tensor | None, first: int = 0
    ) -> torch.Tensor:
        return values.float()


@dataclass(frozen=True)
class Fp8(WeightFormat):
    """A weight is an e4m3 value times the float32 scale of its block."""

    block_outputs: int
    block_inputs: int | None  # It is None if a block spans all inputs.

    dtype = FP8

    def scale_rows(self, outputs: range) -> range:
        return range(outputs.start // self.block_outputs, -(-outputs.stop // self.block_outputs))

    def scales_shape(self, outputs: int, inputs: int) -> tuple[int, int]:
        return -(-outputs // self.block_outputs), -(-inputs // (self.block_inputs or inputs))

    def bytes(self, outputs: int, inputs: int, model_dtype: torch.dtype = torch.bfloat16) -> int:
        rows, columns = self.scales_shape(outputs, inputs)
        return outputs * inputs + 4 * rows * columns

    def widen(
        self, values: torch.Tensor, scales: torch.Tensor | None, first: int = 0
    ) -> torch.Tensor:
        assert scales is not None
        return values.float() * self._spread(scales, first, *values.shape[-2:])

    def can_start_at(self, output: int) -> bool:
        return output % self.block_outputs == 0

    def quantize(self, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns values and scales, such that each block's largest value is FP8's largest."""
        outputs, inputs = weight.shape[-2:]
        rows, columns = self.scales_shape(outputs, inputs)
        padding = 0, -inputs % (self.block_inputs or inputs), 0, -outputs % self.block_outputs
        blocks = torch.nn.functional.pad(weight.abs(), padding)
        largest = blocks.unflatten(-1, (columns, -1)).unflatten(-3, (rows, -1)).amax((-3, -1))
        scales = (largest.float() / FP8_MAX).clamp(min=torch.finfo(torch.float32).tiny)
        return to_fp8(weight / self._spread(scales, 0, outputs, inputs)), scales

    def _spread(self, scales: torch.Tensor, first: int, outputs: int, inputs: int) -> torch.Tensor:
        """The result broadcasts to each weight's own scale."""
        rows = torch.arange(first, first + outputs, device=scales.device) // self.block_outputs
        by_output = scales[..., rows, :]
        if self.block_inputs is None:
            return by_output
        return by_output.repeat_interleave(self.block_inputs, -1)[..., :inputs]


def to_fp8(x: torch.Tensor) -> torch.Tensor:
    """Rounds to the nearest value, and saturates, as the GPU's conversion does."""
    return x.clamp(-FP8_MAX, FP8_MAX).to(FP8)


PLAIN = Plain("Plain")
FP8_ROWS = Fp8("Fp8Rows", 1, None)  # One scale for a whole tensor is this with a stride of 0.
FP8_BLOCKS = Fp8("Fp8Blocks", 128, 128)

FP8_FORMATS = {x.name: x for x in (FP8_ROWS, FP8_BLOCKS)}
