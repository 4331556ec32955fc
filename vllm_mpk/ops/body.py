"""What the compiler and the executors need to know of an operator."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from dataclasses import asdict, dataclass, field
from typing import ClassVar, NamedTuple

import torch

from vllm_mpk.ops.sampling import Sampling

Tensors = Mapping[str, torch.Tensor]  # by operand name; absent operands are left out
Regions = dict[str, range]  # columns of activations, by operand name


class Tile(NamedTuple):
    """Outputs [begin, end), and one of `parts` shares of their run-time work."""

    begin: int
    end: int
    part: int = 0
    parts: int = 1


class Row(NamedTuple):
    """One request of the batch. An idle row reads as token 0 with no past and slot -1."""

    token: int
    position: int
    past: int
    slot: int
    blocks: torch.Tensor
    sampling: Sampling | None  # None if the step ends at the logits
    sampled: list[int]


@dataclass(frozen=True)
class Body(ABC):
    """An operator, less its operands.

    The CUDA twin sees the field `head_size` as the constant `Op::kHeadSize`, and the slot of the
    operand `input` as `Op::input`.
    """

    pushes: bool = field(default=False, kw_only=True)  # its output goes to every rank

    operands: ClassVar[tuple[str, ...]]
    float32_weights: ClassVar[tuple[str, ...]] = ()  # the others have the model's dtype
    polls: ClassVar[bool] = False  # the CUDA twin waits for each activation that it reads
    awaits_all_rows: ClassVar[tuple[str, ...]] = ()  # of these, before it writes any row
    reads_late: ClassVar[tuple[str, ...]] = ()  # it may write before it has read all of these
    reads_early: ClassVar[tuple[str, ...]] = ()  # before its SM's earlier tasks have finished
    takes_all_sms: ClassVar[bool] = False  # its cost is known only at run time
    by_columns: ClassVar[bool] = False  # it writes a column once it has read that column alone
    can_push: ClassVar[bool] = False  # the CUDA twin obeys `pushes`
    follows_all: ClassVar[bool] = False  # it starts after every earlier operator, on every SM
    generic: ClassVar[bool] = False  # the CUDA twin sees at run time which operands it has
    has_parts: ClassVar[bool] = False  # it writes only the rows or items of its part of a tile
    pooled: ClassVar[bool] = False  # the parts of a tile may claim its items as they fall free

    @classmethod
    def stem(cls) -> str:
        """The name of the operator's Python file, and of its CUDA file in csrc/ops."""
        return cls.__module__.rpartition(".")[2]

    def code_key(self) -> Hashable:
        """Generic bodies of one kind share code if they agree in this."""
        return None

    def constants(self) -> dict[str, float]:
        """What the CUDA twin is compiled for. Generic bodies share the least of each value."""
        return asdict(self)

    def options(self) -> dict[str, float | None]:
        """What may differ between generic bodies that share code. None means that any will do.

        The twin sees `scale` as `Op::scale(body)`, which is a constant if all agree.
        """
        return {}

    def arguments(self) -> tuple[int, float]:
        """What the CUDA twin reads at run time."""
        return 0, 0.0

    def cost(self) -> int:
        """Weight elements streamed. Operators that run side by side share the SMs by cost."""
        return 0

    @abstractmethod
    def tiles(self, sms: int) -> list[Tile]:
        """Cut the operator for this many SMs."""

    @abstractmethod
    def reads(self, tile: Tile) -> Regions: ...

    def writes(self, tile: Tile) -> Regions:
        return {"output": range(tile.begin, tile.end)}

    def ragged_items(self, rows: list[Row]) -> int:
        """How many items a tile has, if they are too unequal to be shared evenly. Otherwise 0."""
        return 0

    def experts_counted(self, tile: Tile, rows: list[Row], tensors: Tensors) -> int:
        """What the tile adds to the count of experts that were read."""
        return 0

    @abstractmethod
    def run(self, tile: Tile, rows: list[Row], tensors: Tensors) -> None:
        """Compute the tile in PyTorch. Activations have one row for each of `rows`."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def cut(size: int, granule: int, sms: int) -> list[Tile]:
    """At most `sms` tiles of nearly equal size that start on multiples of `granule`."""
    granules = ceil_div(size, granule)
    count = min(sms, granules)
    each, heavy = divmod(granules, count)  # the heavy ones come last: the first SMs start latest
    edges = [min(size, (i * each + max(0, i - count + heavy)) * granule) for i in range(count + 1)]
    return [Tile(edges[i], edges[i + 1]) for i in range(count)]


def scale_and_cap(x: torch.Tensor, scale: float, soft_cap: float) -> torch.Tensor:
    return soft_cap * (x * scale).tanh() if soft_cap else x * scale


def rms_norm(x: torch.Tensor, weight: torch.Tensor, offset: float, epsilon: float) -> torch.Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * (offset + weight.float())
