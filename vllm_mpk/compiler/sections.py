"""The layout of an encoded program, which the encoder writes and the verifiers read."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vllm_mpk import _C
from vllm_mpk.ops.body import Body


class Variant(NamedTuple):
    """A body with the operands that it has. Each is compiled once, for all layers."""

    body: Body
    operands: frozenset[str]


class Result(NamedTuple):
    """The caller reads columns [start, start + size) of this buffer."""

    buffer: int
    start: int
    size: int


def operator_dtype(slots: int) -> np.dtype[np.void]:
    """Every operator of a program has as many slots as the body with the most operands."""
    return np.dtype([("operands", _C.OPERAND, (slots,))])


class Sections(NamedTuple):
    """The arrays of csrc/program.h, in their order. Only a `Program` can be run."""

    header: NDArray[np.void]
    buffers: NDArray[np.void]
    operators: NDArray[np.void]
    tasks: NDArray[np.void]
    queue_starts: NDArray[np.uint32]
    signals: NDArray[np.uint32]

    @staticmethod
    def from_bytes(code: bytes) -> "Sections":
        """The arrays are read-only views of `code`."""
        offset = 0

        def take(dtype: Any, count: int) -> NDArray[Any]:
            nonlocal offset
            section = np.frombuffer(code, dtype, count, offset)
            offset += section.nbytes
            return section

        header = take(_C.HEADER, 1)
        counts = header[0]
        return Sections(
            header,
            take(_C.BUFFER, counts["buffers"]),
            take(operator_dtype(counts["operand_slots"]), counts["operators"]),
            take(_C.TASK, counts["tasks"]),
            take(np.uint32, counts["sms"] + 1),
            take(np.uint32, counts["signals"]),
        )

    def to_bytes(self) -> bytes:
        return b"".join(section.tobytes() for section in self)
