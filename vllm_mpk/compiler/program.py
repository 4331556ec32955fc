"""A compiled program, and the reading of its bytes."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from vllm_mpk import _C
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.compiler.verify.accesses import decode
from vllm_mpk.compiler.verify.exchanges import Exchange, find_exchanges
from vllm_mpk.compiler.verify.hazards import check_hazards
from vllm_mpk.ir.graph import Rank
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
    """Only programs that passed the verifiers exist: of deadlock, and of races.

    Those of several ranks must also pass `check_together`.
    """

    code: bytes
    variants: tuple[Variant, ...]  # what a task's `body` indexes
    externals: tuple[str, ...]  # what an operand's `external` indexes
    logits: Result
    hidden: Result
    residual: Result
    dtype: torch.dtype
    tuning: Tuning
    rank: Rank
    exchanges: list[Exchange] = field(init=False)  # for `check_together`

    def __post_init__(self) -> None:
        _C.verify(self.code)
        accesses = decode(self.sections, self.variants)
        check_hazards(self, accesses)
        object.__setattr__(self, "exchanges", find_exchanges(self, accesses))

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
    def results(self) -> tuple[Result, Result, Result]:
        return self.logits, self.hidden, self.residual

    @property
    def size(self) -> dict[str, int]:
        return {name: self.count(name) for name in ("operators", "tasks", "events", "sms")}

    def count(self, name: str) -> int:
        """A field of the header."""
        return int(self.sections.header[0][name])
