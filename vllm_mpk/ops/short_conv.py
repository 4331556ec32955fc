"""The short convolution of LFM2, between its projections: output_gate * conv(input_gate * x)."""

from dataclasses import dataclass
from typing import Any

import torch

from vllm_mpk import _C
from vllm_mpk.errors import UnsupportedError, refuse_used
from vllm_mpk.ir.builder import Builder
from vllm_mpk.ir.graph import Columns, StateShape, Weight
from vllm_mpk.ir.specs import ShortConvSpec
from vllm_mpk.ir.values import Elements, shape_of, vector
from vllm_mpk.ops.body import Operator, Regions, Tensors, Tile
from vllm_mpk.ops.registry import Context, lowering, rule
from vllm_mpk.ops.state import (
    Request,
    StateBody,
    Stateful,
    conv_fields,
    require_readable,
    state_operands,
)

TILE_CHANNELS = 32 * _C.WORKER_WARPS  # A thread takes a channel.
_INPUTS = ("input_gate", "input", "output_gate")


class Convolve(Stateful):
    input_gate: Columns
    input: Columns
    output_gate: Columns
    bias: Weight | None

    @property
    def state(self) -> StateShape:
        return StateShape(self.layer, self.width, self.conv_width, self.conv_dtype)


def short_conv(
    input_gate: torch.Tensor,
    x: torch.Tensor,
    output_gate: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    spec: ShortConvSpec,
) -> torch.Tensor:
    """A trace calls this in place of a model's own, on [..., channels]."""
    refuse_used(spec.name, spec.engine_options)
    forms = spec.name, spec.layer, spec.conv_dtype or x.dtype
    return _opaque([input_gate, x, output_gate], weight, bias, *forms)


@torch.library.custom_op("vllm_mpk::short_conv", mutates_args=())
def _opaque(
    inputs: list[torch.Tensor],
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    name: str,
    layer: str,
    conv_dtype: torch.dtype,
) -> torch.Tensor:
    raise RuntimeError("vllm_mpk::short_conv exists only in traces")


_opaque.register_fake(lambda inputs, *_: inputs[1].new_empty(inputs[1].shape))


@rule("vllm_mpk.short_conv")
def _short_conv(
    builder: Builder,
    inputs: list[Any],
    weight: Any,
    bias: Any,
    name: str,
    layer: str,
    conv_dtype: torch.dtype,
) -> Elements:
    before, x, after = (builder.token_major(value).columns for value in inputs)
    if not before.size == x.size == after.size:
        raise UnsupportedError(f"{name} has gates and inputs of different sizes")
    conv = *conv_fields(builder, name, weight, x.size), conv_dtype
    offsets = None if bias is None else vector(bias)
    node = builder.add(Convolve(x.size, layer, *conv, before, x, after, offsets))
    return Elements.of(node, shape_of(inputs[1]))


@lowering(Convolve)
def _lower(node: Convolve, context: Context) -> Operator:
    dtype = require_readable(f"the state of {node.layer}", node.conv_dtype, context)
    body = ShortConv(channels=node.width, conv_width=node.conv_width, conv_dtype=dtype)
    inputs = {name: getattr(node, name) for name in _INPUTS}
    return body.on(**inputs, bias=node.bias, **state_operands(node, context))


@dataclass(frozen=True, kw_only=True)
class ShortConv(StateBody):
    """A tile is a range of channels."""

    channels: int

    operands = (*_INPUTS, "conv_weight", "bias", "conv_state", "indices", "accepted", "output")
    strided = operands
    by_columns = True

    def tiles(self, sms: int) -> list[Tile]:
        starts = range(0, self.channels, TILE_CHANNELS)
        parts = max(1, min(sms // len(starts), _C.MAX_ROWS))
        spans = [(start, min(start + TILE_CHANNELS, self.channels)) for start in starts]
        return [Tile(*span, part, parts) for part in range(parts) for span in spans]

    def reads(self, tile: Tile) -> Regions:
        return dict.fromkeys(_INPUTS, range(tile.begin, tile.end))

    def weight_rows(self, tile: Tile) -> dict[str, range]:
        return dict.fromkeys(("conv_weight", "bias"), range(tile.begin, tile.end))

    def advance(self, tile: Tile, request: Request, tensors: Tensors) -> torch.Tensor:
        span, channels = slice(tile.begin, tile.end), torch.arange(tile.begin, tile.end)
        before, x, after = (tensors[name][request.rows, span].float() for name in _INPUTS)
        bias = tensors["bias"][span] if "bias" in tensors else 0
        return after * (self.convolve(request, before * x, channels, tensors) + bias)
