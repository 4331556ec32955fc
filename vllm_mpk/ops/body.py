"""What the compiler, the verifiers and the executors need to know of an operator's tasks."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from dataclasses import asdict, dataclass, field
from typing import ClassVar, NamedTuple

import torch

from vllm_mpk.ir.graph import Columns, Node, Weight
from vllm_mpk.ops.rounds import RequestRounds
from vllm_mpk.ops.sampling import Sampling

Tensors = Mapping[str, torch.Tensor]  # They are keyed by operand. Absent operands are left out.
Regions = dict[str, range]  # These are columns of activations, keyed by operand.

# A body writes the operands of these names, and reads the rest.
OUTPUTS = ("output", "remainder", "scores", "normed")
# A body that adds to the residual stream has these. See compiler/passes/residuals.py.
RESIDUAL_OPERANDS = ("residual", "residual_remainder", "remainder")


class Tile(NamedTuple):
    """A task makes outputs [begin, end), or one of `parts` shares of the work on them."""

    begin: int
    end: int
    part: int = 0
    parts: int = 1


class Row(NamedTuple):
    """One new token of the batch. An idle row reads as token 0 with no past and slot -1."""

    token: int
    position: int
    past: int  # This many positions precede it. The KV cache holds all but its siblings'.
    slot: int
    blocks: torch.Tensor
    sampling: Sampling | None  # It is None if the step ends at the logits.
    sampled: list[int]
    request: int  # It indexes the lengths and the block tables.
    earlier: int = 0  # Its siblings are the request's other rows, of which so many precede it.
    later: int = 0
    rounds: RequestRounds | None = None
    adapter: int | None = None  # This is the slot of its LoRA adapter.

    def idle(self) -> "Row":
        return self._replace(token=0, position=0, past=0, slot=-1, earlier=0, later=0)

    def ahead(self, distance: int, tokens: list[int]) -> "list[Row]":
        """Returns rows of this request, from `distance` tokens after its first of the launch."""
        state, rows = self.rounds, []
        assert state is not None
        for nth, token in enumerate(tokens):
            position, past = state.position + distance + nth, state.past + distance + nth
            page, offset = divmod(past, state.block_size)
            slot = int(self.blocks[page]) * state.block_size + offset
            row = self._replace(token=token, position=position, past=past, slot=slot, sampled=[])
            rows.append(row._replace(earlier=nth, later=len(tokens) - 1 - nth))
        return rows


@dataclass(frozen=True)
class EngineTensor:
    """A tensor that the engine binds after compiling.

    It is part of a layer's KV cache or recurrent state, its own block table, or something that the
    step receives, such as the previous pipeline stage's results.
    """

    owner: str
    part: str

    @property
    def name(self) -> str:
        return f"{self.owner}:{self.part}"

    @staticmethod
    def received(name: str) -> "EngineTensor":
        return EngineTensor("received", name)


Operand = Columns | Weight | EngineTensor


@dataclass(frozen=True)
class Body(ABC):
    """The code that an operator's tasks run. Layers whose bodies are equal share it.

    Its CUDA twin is the struct of the same name in csrc/ops. The twin sees the field `head_size` as
    the constant `Op::kHeadSize`, and the slot of the operand `input` as `Op::input`.
    """

    # The output goes to every rank. The lowering of a collective sets this, given `can_push`.
    pushes: bool = field(default=False, kw_only=True)

    # The flags below are promises about the CUDA twin. The verifiers prove a program free of data
    # races from them and from the regions, and cannot check them. A false one is a race on the GPU.

    # The twin reads every activation inside `Worker::poll`, until no element is the sentinel. Its
    # tasks may then start before their producers have finished. Unless a flag below says otherwise,
    # it has seen a row of everything in `reads` before it writes any of that row, in any column.
    polls: ClassVar[bool] = False
    # The twin has seen every row of these operands before it writes any row. This is a stronger
    # promise, which lets later operators reuse memory.
    awaits_all_rows: ClassVar[tuple[str, ...]] = ()
    # The twin may write before it has seen all of these operands, or may never read them. Seeing
    # its output therefore proves nothing about their producers.
    reads_late: ClassVar[tuple[str, ...]] = ()
    # The twin reads these operands on the dispatcher warp, which runs ahead of the SM's earlier
    # tasks. The order of the queue therefore does not protect those reads.
    reads_early: ClassVar[tuple[str, ...]] = ()
    # The twin writes a column once it has seen that column alone. Only a reader of the whole tile
    # therefore learns that the tile's inputs were written.
    by_columns: ClassVar[bool] = False
    # A tile may be cut into parts, and each part writes only its own rows or items. The parts may
    # therefore declare the same region.
    has_parts: ClassVar[bool] = False
    # The parts of a tile share a counter, such as one that they claim its items from. The tile
    # therefore needs a pool of its own.
    pooled: ClassVar[bool] = False
    # The twin stores its output with `Worker::write`, which obeys `pushes`.
    can_push: ClassVar[bool] = False
    # The twin reads these tensors an element at a time, by any strides. Every other tensor must
    # have contiguous rows that start on 16 bytes.
    strided: ClassVar[tuple[str, ...]] = ()
    # The twin sets its SM's rows for the next forward pass, and holds the dispatcher back until it
    # has. It must follow all of its own pass, since the next may read the KV that this one wrote.
    ends_forward: ClassVar[bool] = False
    # The twin advances the recurrent state of each live row, which cannot be taken back. A tile
    # touches only the state that belongs to its own outputs.
    keeps_state: ClassVar[bool] = False

    # The twin is right for more than 32 rows, so it never takes a lane for each row of the step.
    # A graph takes wide steps only if all of its bodies do.
    takes_wide_steps: ClassVar[bool] = False
    # The twin's warps take the rows that `Worker::first_row` gives them. A wide program then cuts
    # each tile into parts, which take the rows round-robin, and `run` sees only its part's rows.
    deals_rows: ClassVar[bool] = False

    # The flags below only steer the compiler.

    # The cost is known only at run time, so the operator gets every SM, after its neighbours.
    takes_all_sms: ClassVar[bool] = False
    # Its readers need its output only at their end, so it runs beside them, on SMs of its own.
    runs_beside_readers: ClassVar[bool] = False
    # Its tasks wait for every earlier operator, on every SM.
    follows_all: ClassVar[bool] = False
    # Every later operator is queued behind it.
    precedes_rest: ClassVar[bool] = False
    # Only the kernels for launches with adjustments have these operands. The others stay lean.
    for_adjustments: ClassVar[tuple[str, ...]] = ()
    # The twin asks at run time which operands it has, so bodies with one `code_key` share its code.
    generic: ClassVar[bool] = False

    @property
    @abstractmethod
    def operands(self) -> tuple[str, ...]:
        """Names every operand that the body may have. It writes only those in `OUTPUTS`."""

    @property
    def weight_dtypes(self) -> Mapping[str, torch.dtype]:
        """Gives the dtype that the twin reads each weight as, where it is not the model's."""
        return {}

    @classmethod
    def stem(cls) -> str:
        """Returns the name of the operator's Python file, and of its CUDA file in csrc/ops."""
        return cls.__module__.rpartition(".")[2]

    def on(self, **operands: Operand | None) -> "Operator":
        """Applies the body to these operands. One that is None is absent."""
        if unknown := operands.keys() - self.operands:
            raise TypeError(f"{type(self).__name__} has no operand named {min(unknown)}")
        return Operator(self, {name: x for name, x in operands.items() if x is not None})

    @abstractmethod
    def tiles(self, sms: int) -> list[Tile]:
        """Cuts the operator into tasks for this many SMs."""

    @abstractmethod
    def reads(self, tile: Tile) -> Regions:
        """Returns the columns that the tile reads of each activation. The twin reads no others."""

    def weight_rows(self, tile: Tile) -> dict[str, range]:
        """Returns the rows that the tile reads of each part of its matrices."""
        return {}

    def writes(self, tile: Tile) -> Regions:
        """Returns the columns that the tile writes. The twin writes each element of them once."""
        return dict.fromkeys(OUTPUTS, range(tile.begin, tile.end))

    @abstractmethod
    def run(self, tile: Tile, rows: list[Row], tensors: Tensors) -> None:
        """Computes the tile in PyTorch. Activations have one row for each of `rows`."""

    def cost(self) -> int:
        """Returns the bytes of weights that it streams. Neighbours share the SMs by this."""
        return 0

    def stage_bytes(self) -> int:
        """Returns how much of a ring stage the twin fills, if that may be more than is usual."""
        return 0

    def fits_small_scratch(self) -> bool:
        """Tells whether SMALL_SCRATCH_BYTES will do for up to eight requests of one token."""
        return True

    def boxes(self) -> dict[str, int]:
        """The twin gets these matrices as tensor maps, whose boxes have so many rows."""
        return {}

    def constants(self) -> dict[str, float]:
        """Returns what the twin is compiled for. Generic bodies share the least of each value."""
        return asdict(self)

    def generated_code(self) -> list[str]:
        """Returns further members of the twin's `Op`, as lines of C++."""
        return []

    def arguments(self) -> tuple[int, float]:
        """Returns what the twin reads at run time, as `Role::arguments`."""
        return 0, 0.0

    def code_key(self) -> Hashable:
        """Generic bodies of one class share their code if they agree in this."""
        return None

    def options(self) -> dict[str, float | None]:
        """Returns what may differ between generic bodies that share code. None allows any value.

        The twin sees `scale` as `Op::scale(body)`, which is a constant if all of them agree.
        """
        return {}

    def ragged_items(self, rows: list[Row]) -> int:
        """Counts a tile's items if they are too unequal to be shared evenly, and is 0 otherwise."""
        return 0

    def experts_counted(self, tile: Tile, rows: list[Row], tensors: Tensors) -> int:
        """Returns what the tile adds to the count of experts that were read."""
        return 0


@dataclass(frozen=True, eq=False)
class Operator:
    """A body and its operands. Each node that is an operand gets a buffer."""

    body: Body
    operands: dict[str, Operand]

    def columns(self, name: str) -> Columns:
        operand = self.operands[name]
        assert isinstance(operand, Columns)
        return operand

    @property
    def inputs(self) -> list[Node]:
        return [
            operand.node
            for name, operand in self.operands.items()
            if name not in OUTPUTS and isinstance(operand, Columns)
        ]

    @property
    def outputs(self) -> list[Node]:
        return [self.columns(name).node for name in OUTPUTS if name in self.operands]


def residual_regions(tile: Tile) -> Regions:
    """Returns what a tile reads of the residual stream."""
    return dict.fromkeys(("residual", "residual_remainder"), range(tile.begin, tile.end))


def store_with_residual(
    tensors: Tensors, span: slice, y: torch.Tensor, factor: torch.Tensor | float = 1.0
) -> None:
    """Adds any residual to float32 columns, and stores `factor` times that, with its remainder."""
    for name in ("residual", "residual_remainder"):
        if name in tensors:
            y = y + tensors[name][:, span]
    tensors["output"][:, span] = y = y * factor
    if "remainder" in tensors:
        tensors["remainder"][:, span] = y - tensors["output"][:, span]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def cut(size: int, granule: int, sms: int) -> list[Tile]:
    """Makes at most `sms` tiles of nearly equal size, which start on multiples of `granule`."""
    granules = ceil_div(size, granule)
    count = min(sms, granules)
    each, heavy = divmod(granules, count)  # Heavy tiles come last, as the first SMs start latest.
    edges = [min(size, (i * each + max(0, i - count + heavy)) * granule) for i in range(count + 1)]
    return [Tile(edges[i], edges[i + 1]) for i in range(count)]
