"""What the compiler's passes hand each other."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from vllm_mpk.ir.graph import Angles, Columns, Node, Weight
from vllm_mpk.ops.body import Body, Regions, Tile, ceil_div

ROW_ALIGNMENT = 128  # bytes: rows share no cache line


@dataclass(frozen=True)
class Cache:
    """A tensor that is bound after compiling: a layer's paged keys, its values, its own block
    table, or what the previous pipeline stage sent."""

    layer: str
    part: str

    @property
    def name(self) -> str:
        return f"{self.layer}:{self.part}"

    @staticmethod
    def received(name: str) -> "Cache":
        return Cache("received", name)


@dataclass(frozen=True, eq=False, repr=False)
class Partials(Node):
    """Results that another operator joins, in float32."""


def element_bytes(node: Node, dtype: torch.dtype) -> int:
    return 4 if isinstance(node, Angles | Partials) else dtype.itemsize


def padded_bytes(node: Node, dtype: torch.dtype) -> int:
    """Of one row."""
    return ceil_div(node.width * element_bytes(node, dtype), ROW_ALIGNMENT) * ROW_ALIGNMENT


@dataclass(frozen=True, eq=False)
class Operator:
    """A body and its operands. Each node that is an operand gets a buffer."""

    body: Body
    operands: dict[str, Columns | Weight | Cache]

    def columns(self, name: str) -> Columns:
        operand = self.operands[name]
        assert isinstance(operand, Columns)
        return operand

    @property
    def inputs(self) -> list[Node]:
        return [
            operand.node
            for name, operand in self.operands.items()
            if name != "output" and isinstance(operand, Columns)
        ]

    @property
    def outputs(self) -> list[Node]:
        output = self.operands.get("output")
        return [output.node] if isinstance(output, Columns) else []


Pool = tuple[Operator, int]  # the parts of the tile that begins at this output


@dataclass(frozen=True)
class Task:
    operator: Operator
    tile: Tile
    sm: int

    @property
    def pool(self) -> Pool | None:
        return (self.operator, self.tile.begin) if self.operator.body.pooled else None

    def reads(self) -> Iterator[Columns]:
        return self._resolve(self.operator.body.reads(self.tile))

    def writes(self) -> Iterator[Columns]:
        return self._resolve(self.operator.body.writes(self.tile))

    def _resolve(self, regions: Regions) -> Iterator[Columns]:
        for name, region in regions.items():
            if isinstance(operand := self.operator.operands.get(name), Columns):
                yield Columns(operand.node, operand.start + region.start, len(region))
