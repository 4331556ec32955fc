"""The types that the compiler's passes share."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from vllm_mpk.ir.graph import Columns, Node
from vllm_mpk.ops.body import Operator, Regions, Tile, ceil_div

ROW_ALIGNMENT = 128  # Rows are this many bytes apart at least, so none shares a cache line.


class Partials(Node):
    """Results that another operator joins."""

    is_float32 = True


def element_bytes(node: Node, dtype: torch.dtype) -> int:
    return 4 if node.is_float32 else dtype.itemsize


def padded_bytes(node: Node, dtype: torch.dtype) -> int:
    """Returns the bytes that one row of the node's buffer takes."""
    return ceil_div(node.width * element_bytes(node, dtype), ROW_ALIGNMENT) * ROW_ALIGNMENT


Pool = tuple[Operator, int]  # It holds the parts of the tile that begins at this output.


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
