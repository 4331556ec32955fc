"""How a GEMM's weights are stored. Projections, experts and the LM head share these formats.

A format is one policy here or in a file beside this one, and its twin in csrc/gemm. Activations
stay 16-bit in every format, and scales multiply the fp32 partial sums.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch

from vllm_mpk.targets.target import STAGE_BYTES

FP8 = torch.float8_e4m3fn
FP8_MAX = torch.finfo(FP8).max

Parts = Mapping[str, torch.Tensor]  # A matrix is stored in these: "weight", and others by format.


@dataclass(frozen=True)
class WeightFormat(ABC):
    """A matrix is [..., outputs, inputs]. The rows of each of its parts follow its outputs."""

    name: str  # Stored tunings and refusals know the format by this.

    dtype: ClassVar[torch.dtype | None] = None  # The values have this, or else the model's dtype.
    granule: ClassVar[int] = 1  # The values of so many outputs are stored together.
    wide_rows: ClassVar[int] = 0  # Its twin in csrc/gemm/wide takes so many rows, if it has one.

    @abstractmethod
    def rows(self, outputs: range) -> dict[str, range]:
        """Returns the rows of each part that these outputs need."""

    @abstractmethod
    def bytes(self, outputs: int, inputs: int, model_dtype: torch.dtype = torch.bfloat16) -> int:
        """A GEMM with such a matrix reads this much."""

    @abstractmethod
    def read(self, parts: Parts, outputs: range, inputs: int) -> torch.Tensor:
        """Returns these outputs of a whole matrix, in float32. This is the format's reference."""

    def quantize(self, weight: torch.Tensor) -> dict[str, torch.Tensor]:
        """Rounds a weight to the nearest that the format holds, and returns its parts."""
        raise TypeError(f"{self.name} is not a quantized format")

    @property
    def parts(self) -> tuple[str, ...]:
        return tuple(self.rows(range(0)))

    @property
    def part_dtypes(self) -> dict[str, torch.dtype]:
        """The parts that this leaves out have the model's dtype."""
        return {"weight": self.dtype} if self.dtype else {}

    @property
    def twin(self) -> str:
        """Names the CUDA type."""
        return self.name

    @property
    def stage_bytes(self) -> int:
        """A ring stage must hold this much."""
        return STAGE_BYTES

    def suits(self, model_dtype: torch.dtype) -> bool:
        return True

    def can_start_at(self, output: int) -> bool:
        """Says whether a matrix may be cut before this output, which no row of a part straddles."""
        return output % self.granule == 0


@dataclass(frozen=True)
class Plain(WeightFormat):
    """The weights have the model's dtype."""

    wide_rows = 128

    def rows(self, outputs: range) -> dict[str, range]:
        return {"weight": outputs}

    def bytes(self, outputs: int, inputs: int, model_dtype: torch.dtype = torch.bfloat16) -> int:
        return outputs * inputs * model_dtype.itemsize

    def read(self, parts: Parts, outputs: range, inputs: int) -> torch.Tensor:
        return parts["weight"][..., outputs.start : outputs.stop, :].float()


@dataclass(frozen=True)
class Fp8(WeightFormat):
    """A weight is an e4m3 value times the float32 scale of its block."""

    block_outputs: int
    block_inputs: int | None  # It is None if a block spans all inputs.

    dtype = FP8
    wide_rows = 64  # The registers hold no more sums beside the widened weights.

    @property
    def part_dtypes(self) -> dict[str, torch.dtype]:
        return {"weight": FP8, "scales": torch.float32}

    def rows(self, outputs: range) -> dict[str, range]:
        first, end = outputs.start // self.block_outputs, -(-outputs.stop // self.block_outputs)
        return {"weight": outputs, "scales": range(first, end)}

    def scales_shape(self, outputs: int, inputs: int) -> tuple[int, int]:
        return -(-outputs // self.block_outputs), -(-inputs // (self.block_inputs or inputs))

    def bytes(self, outputs: int, inputs: int, model_dtype: torch.dtype = torch.bfloat16) -> int:
        rows, columns = self.scales_shape(outputs, inputs)
        return outputs * inputs + 4 * rows * columns

    def read(self, parts: Parts, outputs: range, inputs: int) -> torch.Tensor:
        values = parts["weight"][..., outputs.start : outputs.stop, :]
        return self.widen(values, parts["scales"], outputs.start)

    def widen(self, values: torch.Tensor, scales: torch.Tensor, first: int = 0) -> torch.Tensor:
        """Returns float32 weights. `values` may be a matrix's outputs from `first` on."""
        return values.float() * self._spread(scales, first, *values.shape[-2:])

    def can_start_at(self, output: int) -> bool:
        return output % self.block_outputs == 0

    def quantize(self, weight: torch.Tensor) -> dict[str, torch.Tensor]:
        """Each block's largest value becomes FP8's largest. Rows are padded to 16 bytes for TMA."""
        outputs, inputs = weight.shape[-2:]
        rows, columns = self.scales_shape(outputs, inputs)
        padding = 0, -inputs % (self.block_inputs or inputs), 0, -outputs % self.block_outputs
        blocks = torch.nn.functional.pad(weight.abs(), padding)
        largest = blocks.unflatten(-1, (columns, -1)).unflatten(-3, (rows, -1)).amax((-3, -1))
        scales = (largest.float() / FP8_MAX).clamp(min=torch.finfo(torch.float32).tiny)
        values = weight.new_zeros(*weight.shape[:-1], inputs + -inputs % 16, dtype=FP8)[
            ..., :inputs
        ]
        values.copy_(to_fp8(weight / self._spread(scales, 0, outputs, inputs)))
        return {"weight": values, "scales": scales}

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
