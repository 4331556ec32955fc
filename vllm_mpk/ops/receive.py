"""The input of a pipeline stage after the first."""

from dataclasses import dataclass
from typing import Any

import torch

from vllm_mpk.ir.builder import Builder
from vllm_mpk.ir.graph import Node
from vllm_mpk.ir.values import TOKENS, Elements
from vllm_mpk.ops.body import Body, EngineTensor, Operator, Regions, Row, Tensors, Tile, cut
from vllm_mpk.ops.elementwise import Add
from vllm_mpk.ops.registry import Context, lowering, rule


class Received(Node):
    """A tensor that the previous pipeline stage sent."""

    name: str

    @property
    def tensor(self) -> EngineTensor:
        return EngineTensor.received(self.name)


@torch.library.custom_op("vllm_mpk::receive", mutates_args=())
def receive(positions: torch.Tensor, name: str, width: int, dtype: torch.dtype) -> torch.Tensor:
    """A trace calls this for each tensor that the stage is sent."""
    raise RuntimeError("vllm_mpk::receive exists only in traces")


receive.register_fake(lambda x, name, width, dtype: x.new_empty(len(x), width, dtype=dtype))


@rule("vllm_mpk.receive")
def _receive(builder: Builder, positions: Any, name: str, width: int, dtype: Any) -> Elements:
    return Elements.of(builder.add(Received(width, name)), (TOKENS, width))


@lowering(Received)
def _lower(node: Received, context: Context) -> Operator:
    return Receive(node.width).on(input=node.tensor)


@lowering(Add)
def _lower_sum(node: Add, context: Context) -> Operator | None:
    left, right = node.left.node, node.right.node
    if not (isinstance(left, Received) and isinstance(right, Received)):
        return None
    if not left.width == right.width == node.width:
        return None
    return Receive(node.width).on(input=left.tensor, residual=right.tensor)


@dataclass(frozen=True)
class Receive(Body):
    """Takes in what the previous pipeline stage sent: one tensor, or the sum of two."""

    width: int

    operands = ("input", "residual", "output")

    def tiles(self, sms: int) -> list[Tile]:
        return cut(self.width, 64, sms)

    def reads(self, tile: Tile) -> Regions:
        return {}

    def run(self, tile: Tile, rows: list[Row], tensors: Tensors) -> None:
        region = slice(len(rows)), slice(tile.begin, tile.end)
        y = tensors["input"][region].float()
        tensors["output"][region] = y + tensors["residual"][region] if "residual" in tensors else y
