"""What the bodies that stream matrices share: projections and experts. See csrc/gemm."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar

import torch

from vllm_mpk.ir.formats import PLAIN, Parts, WeightFormat
from vllm_mpk.ops.body import Body, Tensors

# A gated GEMM has a second matrix, in the same format. Each part of each is an operand.
PREFIXES = ("", "up_")


def of_both(by_part: Mapping[str, range]) -> dict[str, range]:
    return {prefix + part: rows for part, rows in by_part.items() for prefix in PREFIXES}


@dataclass(frozen=True)
class Gemm(Body):
    """Each format has its own copy of the twin's code, so a model pays only for those it has."""

    format: WeightFormat = field(default=PLAIN, kw_only=True)

    polls = generic = can_push = True
    strided: ClassVar[tuple[str, ...]] = ("scales", "up_scales", "zeros", "up_zeros")

    @property
    def matrix_operands(self) -> tuple[str, ...]:
        """The twin of a format with one part finds that its scales are absent."""
        parts = self.format.parts if len(self.format.parts) > 1 else ("weight", "scales")
        return tuple(prefix + part for part in parts for prefix in PREFIXES)

    @property
    def weight_dtypes(self) -> Mapping[str, torch.dtype]:
        dtypes = self.format.part_dtypes.items()
        return {prefix + part: dtype for part, dtype in dtypes for prefix in PREFIXES}

    def parts(self, tensors: Tensors, prefix: str) -> Parts:
        return {part: tensors[prefix + part] for part in self.format.parts}

    def stage_bytes(self) -> int:
        return self.format.stage_bytes

    def code_key(self) -> Hashable:
        return self.format

    def generated_code(self) -> list[str]:
        return [f"using Format = mpk::{self.format.twin};"]
