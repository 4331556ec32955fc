"""A compiled program, and the reading of its bytes."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from vllm_mpk import _C
from vllm_mpk.compiler.hazards import check_hazards
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.ops.body import Body


class Variant(NamedTuple):
    """A body with the operands that it has. Each is compiled once, for all layers."""

    body: Body
    operands: frozenset[str]


class Result(NamedTuple):
    buffer: int
    start: int
    size: int


class Sections(NamedTuple):
    """The arrays of csrc/program.h, in their order."""

    header: NDArray[np.void]
    buffers: NDArray[np.void]
    operators: NDArray[np.void]
    tasks: NDArray[np.void]
    queue_starts: NDArray[np.uint32]
    signals: NDArray[np.uint32]

    def to_bytes(self) -> bytes:
        return b"".join(section.tobytes() for section in self)


@dataclass(frozen=True)
class Program:
    """Only programs that passed the verifiers exist: of deadlock, and of races."""

    code: bytes
    variants: tuple[Variant, ...]  # what a task's `body` indexes
    externals: tuple[str, ...]  # what an operand's `external` indexes
    hidden: Result
    logits: Result
    dtype: torch.dtype
    tuning: Tuning

    def __post_init__(self) -> None:
        _C.verify(self.code)
        check_hazards(self)

    @cached_property
    def sections(self) -> Sections:
        offset = 0

        def take(dtype: Any, count: int) -> NDArray[Any]:
            nonlocal offset
            section = np.frombuffer(self.code, dtype, count, offset)
            offset += section.nbytes
            return section

        header = take(_C.HEADER, 1)
        counts = header[0]
        return Sections(
            header,
            take(_C.BUFFER, counts["buffers"]),
            take(_C.OPERATOR, counts["operators"]),
            take(_C.TASK, counts["tasks"]),
            take(np.uint32, counts["sms"] + 1),
            take(np.uint32, counts["signals"]),
        )

    @property
    def size(self) -> dict[str, int]:
        return {field: self.count(field) for field in ("operators", "tasks", "events", "sms")}

    def count(self, field: str) -> int:
        """A field of the header."""
        return int(self.sections.header[0][field])
