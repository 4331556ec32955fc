"""Joins different activations side by side, as a drafter does before a projection."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch

from vllm_mpk import _C
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.builder import Builder
from vllm_mpk.ir.graph import Columns, Node
from vllm_mpk.ir.values import Elements, describe
from vllm_mpk.ops.body import Body, Operator, Regions, Row, Tensors, Tile
from vllm_mpk.ops.elementwise import MAX_INPUTS
from vllm_mpk.ops.registry import Context, lowering

VECTOR = 8  # A lane copies this many columns at once.


class Join(Node):
    inputs: tuple[Columns, ...]


def join(builder: Builder, values: Sequence[Any], dim: int) -> Elements:
    """Returns `torch.cat(values, dim)`. The node has them side by side, whatever the axis is."""
    found = [x for x in map(builder.find_activation, values) if x and not x.columns.node.is_float32]
    if len(found) < len(values):
        raise UnsupportedError(f"unknown operator: cat of {', '.join(map(describe, values))}")
    *starts, width = accumulate((x.columns.size for x in found), initial=0)
    indices = [x.token * width + start + x.column for x, start in zip(found, starts, strict=True)]
    node = builder.add(Join(width, tuple(x.columns for x in found)))
    return Elements.at(node, torch.cat(indices, dim))


def peel_join(x: Columns) -> Columns:
    """If `x` lies within one input of a join, returns those columns of that input."""
    start = x.start
    for each in x.node.inputs if isinstance(x.node, Join) else ():
        if 0 <= start <= each.size - x.size:
            return peel_join(Columns(each.node, each.start + start, x.size))
        start -= each.size
    return x


@lowering(Join)
def _lower(node: Join, context: Context) -> Operator:
    if len(node.inputs) > MAX_INPUTS:
        raise UnsupportedError(
            f"a cat has {len(node.inputs)} tensors, and the limit is {MAX_INPUTS}"
        )
    if any(x.start % VECTOR or x.size % VECTOR for x in node.inputs):
        raise UnsupportedError(f"a cat has a tensor that is not in whole runs of {VECTOR} columns")
    body = Concat(tuple(x.size for x in node.inputs))
    return body.on(**dict(zip(body.operands, node.inputs, strict=False)))


@dataclass(frozen=True)
class Concat(Body):
    """Copies its inputs side by side. It has one tile, whose parts take the rows round-robin."""

    widths: tuple[int, ...]

    polls = has_parts = takes_wide_steps = True

    @property
    def operands(self) -> tuple[str, ...]:
        return *(f"input{index}" for index in range(len(self.widths))), "output"

    def constants(self) -> dict[str, float]:
        return {"width": sum(self.widths)}

    def generated_code(self) -> list[str]:
        starts = [*enumerate(accumulate(self.widths[:-1], initial=0))]
        lines = [f"  if (column >= {x}) return {{input{i}, column - {x}}};" for i, x in starts[1:]]
        head = "static mpk::SourceColumn source_of(mpk::u32 column) {"
        return [head, *reversed(lines), "  return {input0, column};", "}"]

    def tiles(self, sms: int) -> list[Tile]:
        parts = min(sms, _C.MAX_ROWS)
        return [Tile(0, sum(self.widths), part, parts) for part in range(parts)]

    def reads(self, tile: Tile) -> Regions:
        return dict(zip(self.operands, map(range, self.widths), strict=False))

    def run(self, tile: Tile, rows: list[Row], tensors: Tensors) -> None:
        own = slice(tile.part, None, tile.parts)
        tensors["output"][own] = torch.cat([tensors[x][own] for x in self.operands[:-1]], -1)
