"""What the bodies that stream matrices share: projections and experts. See csrc/gemm."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

import torch

from vllm_mpk.ir.formats import PLAIN, WeightFormat
from vllm_mpk.ops.body import Body

# A gated GEMM has the second matrix too. Both have one format, which may give each its scales.
SCALES_OF = {"weight": "scales", "up_weight": "up_scales"}
MATRIX_OPERANDS = (*SCALES_OF, *SCALES_OF.values())


@dataclass(frozen=True)
class Gemm(Body):
    """Each format has its own copy of the twin's code, so a model pays only for those it has."""

    format: WeightFormat = field(default=PLAIN, kw_only=True)

    polls = generic = can_push = True
    strided = tuple(SCALES_OF.values())

    @property
    def weight_dtypes(self) -> Mapping[str, torch.dtype]:
        values = dict.fromkeys(SCALES_OF, self.format.dtype) if self.format.dtype else {}
        return values | dict.fromkeys(SCALES_OF.values(), torch.float32)

    def code_key(self) -> Hashable:
        return self.format

    def generated_code(self) -> list[str]:
        return [f"using Format = mpk::{self.format.name};"]
