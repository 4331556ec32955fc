"""What the operators with recurrent state share. csrc/state/ has the twins.

A request's state lies in blocks of the engine's own, one for each of its slots. Without drafts it
has one slot. With them, nothing is known to be accepted yet, so every row's state is kept:

    recurrent state   a step starts from slot `accepted - 1`, and its row j writes slot j
    convolution       slot 0 holds a run of inputs, whose history starts at `accepted - 1`
"""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import torch

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.builder import Builder
from vllm_mpk.ir.graph import Node, Weight
from vllm_mpk.ir.values import matrix
from vllm_mpk.ops.body import Body, EngineTensor, Row, Tensors, Tile
from vllm_mpk.ops.registry import Context

MAX_QUERIES = 16  # A thread keeps the inputs of all of a request's rows in its registers.
MAX_CONV_WIDTH = 8
NULL_BLOCK = 0

# The twin reads and writes an element of each dtype as this type.
_TYPES = {torch.float32: "float", torch.float16: "mpk::Float16", torch.bfloat16: "mpk::Half"}


class Stateful(Node):
    """A causal depthwise convolution is the first thing that each such layer does."""

    layer: str
    conv_weight: Weight  # It has a row for each channel.
    conv_width: int
    conv_dtype: torch.dtype

    has_effect = True


def conv_fields(builder: Builder, name: str, weight: Any, channels: int) -> tuple[Weight, int]:
    """Returns a convolution's weight as a matrix, and its width."""
    if builder.forwards > 1:  # The next round would have to take back the drafts' state.
        raise UnsupportedError(f"{name} keeps recurrent state in a drafter")
    given = matrix(weight, transposed=False)
    *outer, width = builder.shape_of(given)
    if outer not in ([channels], [channels, 1]) or not 2 <= width <= MAX_CONV_WIDTH:
        raise UnsupportedError(
            f"{name} has a convolution of shape {[*outer, width]}, "
            f"not one of {channels} channels and a width of 2 to {MAX_CONV_WIDTH}"
        )
    rows = Weight(f"{given.name}:rows", 0, channels)
    if not (tensor := builder.weights[given.name]).is_contiguous():
        raise UnsupportedError(f"{given.name} is not contiguous")
    builder.weights[rows.name] = tensor.view(channels, width)
    return rows, width


def state_operands(node: Stateful, context: Context) -> dict[str, Any]:
    """Returns the operands that every `StateBody` has."""
    if (queries := context.graph.max_queries) > MAX_QUERIES:
        raise UnsupportedError(
            f"{queries} tokens a request are too many for recurrent state, "
            f"and the limit is {MAX_QUERIES}"
        )
    return {
        "conv_weight": node.conv_weight,
        "conv_state": EngineTensor(node.layer, "conv"),
        "indices": EngineTensor(node.layer, "indices"),
        "accepted": EngineTensor(node.layer, "accepted") if queries > 1 else None,
    }


def require_readable(name: str, dtype: torch.dtype, context: Context) -> torch.dtype:
    if dtype not in (allowed := {torch.float32, torch.float16, context.graph.dtype}):
        choices = " or ".join(sorted(map(str, allowed)))
        raise UnsupportedError(f"{name} has dtype {dtype}, not {choices}")
    return dtype


class Request(NamedTuple):
    """A request's rows in one step. An idle row is a request of its own."""

    rows: slice
    blocks: list[int]  # These are its slots. It has none if it is idle or has the null block.
    start: int  # The step starts from this slot.


@dataclass(frozen=True, kw_only=True)
class StateBody(Body):
    """The parts of a tile share the requests. The output is 0 for one without state."""

    conv_width: int
    conv_dtype: torch.dtype

    polls = has_parts = keeps_state = True

    def _dtypes(self) -> Mapping[str, torch.dtype]:
        values = {x.name: getattr(self, x.name) for x in fields(self)}
        return {name: x for name, x in values.items() if isinstance(x, torch.dtype)}

    def constants(self) -> dict[str, float]:
        return {name: x for name, x in super().constants().items() if name not in self._dtypes()}

    def generated_code(self) -> list[str]:
        """The twin sees the field `conv_dtype` as the type `Op::ConvDtype`."""
        dtypes = self._dtypes().items()
        return [f"using {name.title().replace('_', '')} = {_TYPES[x]};" for name, x in dtypes]

    def run(self, tile: Tile, rows: list[Row], tensors: Tensors) -> None:
        columns = self.writes(tile)["output"]
        for request in list(_requests_of(rows, tensors))[tile.part :: tile.parts]:
            output = self.advance(tile, request, tensors) if request.blocks else 0
            tensors["output"][request.rows, columns.start : columns.stop] = output

    @abstractmethod
    def advance(self, tile: Tile, request: Request, tensors: Tensors) -> torch.Tensor:
        """Takes the request's rows into the tile's state, and returns their outputs."""

    def convolve(
        self, request: Request, x: torch.Tensor, channels: torch.Tensor, tensors: Tensors
    ) -> torch.Tensor:
        """Maps these channels of the request's rows to their convolution, and keeps the inputs."""
        kept, state = self.conv_width - 1, tensors["conv_state"]
        history = state[request.blocks[0], channels, request.start : request.start + kept]
        inputs = torch.cat([history, x.T.to(state.dtype)], 1)
        state[request.blocks[0], channels, : inputs.shape[1] - 1] = inputs[:, 1:]
        windows = inputs.float().unfold(1, self.conv_width, 1)
        return (windows * tensors["conv_weight"][channels, None].float()).sum(-1).T


def _requests_of(rows: list[Row], tensors: Tensors) -> Iterator[Request]:
    for index, row in enumerate(rows):
        if row.earlier:
            continue
        blocks, start = [], 0
        if row.slot >= 0:
            blocks = tensors["indices"][row.request].tolist()
            if row.rounds and row.rounds.accepted:  # This launch has run the request's last round.
                start = row.rounds.accepted[-1]
            elif "accepted" in tensors:
                start = max(int(tensors["accepted"][row.request]) - 1, 0)
        has_state = blocks and min(blocks[0], blocks[start]) > NULL_BLOCK
        yield Request(slice(index, index + 1 + row.later), blocks if has_state else [], start)
