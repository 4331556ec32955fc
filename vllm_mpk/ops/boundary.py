"""What the operators share that end a forward pass, within a round of speculation."""

from abc import abstractmethod
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter

from vllm_mpk.ir.builder import Builder
from vllm_mpk.ir.values import TOKENS, Elements, StepInput
from vllm_mpk.ops.body import Body, Regions, Row, Tensors, Tile


@dataclass(frozen=True)
class Boundary(Body):
    """Every SM has a task, which sets that SM's own copy of the rows."""

    has_parts = ends_forward = follows_all = precedes_rest = takes_all_sms = takes_wide_steps = True

    @abstractmethod
    def next_rows(self, rows: list[Row], tensors: Tensors) -> list[Row]: ...

    def tiles(self, sms: int) -> list[Tile]:
        return [Tile(0, 1, part, sms) for part in range(sms)]

    def reads(self, tile: Tile) -> Regions:
        return {}

    def writes(self, tile: Tile) -> Regions:
        return {}

    def run(self, tile: Tile, rows: list[Row], tensors: Tensors) -> None:
        if tile.part == 0:  # Here all tasks share one list of rows.
            rows[:] = self.next_rows(rows, tensors)


def next_inputs(builder: Builder) -> tuple[Elements, Elements]:
    """Begins the next forward pass of a trace, and returns its token ids and positions."""
    builder.forwards += 1
    return Elements.of(StepInput.TOKEN_IDS, [TOKENS]), Elements.of(StepInput.POSITIONS, [TOKENS])


def by_request(rows: list[Row]) -> list[list[Row]]:
    return [list(own) for _, own in groupby(rows, attrgetter("request"))]
