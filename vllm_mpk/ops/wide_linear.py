"""A projection in a wide step, which the `widening` pass makes. csrc/gemm/wide shows its tiling."""

from dataclasses import dataclass

import torch

from vllm_mpk import _C
from vllm_mpk.ops.body import Regions, Row, Tensors, Tile, ceil_div
from vllm_mpk.ops.gemm import PREFIXES, of_both
from vllm_mpk.ops.linear import Projection

MOST_BLOCK_ROWS = 128  # Each of two warpgroups multiplies 64 weight rows.
BLOCK_GRANULE = 8
INPUT_BOX_ROWS = 32  # The batch is padded to a multiple of this.
SPLIT_GRANULE = 256  # Split-K cuts at multiples of this.
MOST_SPLITS = 8


@dataclass(frozen=True, kw_only=True)
class WideLinear(Projection):
    """A task makes one block of the outputs, over one split of K.

    With `splits`, the output holds the sums of each split side by side, in float32, for `AddNorm`.
    """

    block_rows: int
    splits: int = 0

    polls = can_push = False
    takes_wide_steps = True

    @property
    def operands(self) -> tuple[str, ...]:
        return "input", *self.matrix_operands, "bias", "up_bias", "output"

    def boxes(self) -> dict[str, int]:
        return {"input": INPUT_BOX_ROWS, **{f"{x}weight": self.block_rows for x in PREFIXES}}

    def constants(self) -> dict[str, float]:
        return {}

    def options(self) -> dict[str, float | None]:
        shape = {name: getattr(self, name) for name in ("outputs", "block_rows", "splits")}
        return {**super().options(), **shape}

    def generated_code(self) -> list[str]:
        return [f"using WideFormat = mpk::Wide<mpk::{self.format.twin}>;"]

    def arguments(self) -> tuple[int, float]:
        return self.k, 0.0

    def tiles(self, sms: int) -> list[Tile]:
        return [
            Tile(first + begin, first + min(begin + self.block_rows, self.outputs))
            for first in range(0, self.outputs * max(self.splits, 1), self.outputs)
            for begin in range(0, self.outputs, self.block_rows)
        ]

    def reads(self, tile: Tile) -> Regions:
        return {"input": self._inputs_of(tile)}

    def weight_rows(self, tile: Tile) -> dict[str, range]:
        return of_both(self.format.rows(self._outputs_of(tile)))

    def run(self, tile: Tile, rows: list[Row], tensors: Tensors) -> None:
        y = self.project(tensors["input"].float(), tile, rows, tensors)
        tensors["output"][:, tile.begin : tile.end] = y

    def multiply(
        self, x: torch.Tensor, prefix: str, tile: Tile, rows: list[Row], tensors: Tensors
    ) -> torch.Tensor:
        """Only the first split adds the bias."""
        inputs, outputs = self._inputs_of(tile), self._outputs_of(tile)
        weights = self.format.read(self.parts(tensors, prefix), outputs, self.k)
        product = x[:, inputs.start : inputs.stop] @ weights[:, inputs.start : inputs.stop].T
        bias = None if inputs.start else tensors.get(f"{prefix}bias")
        return product if bias is None else product + bias[outputs.start : outputs.stop]

    def _outputs_of(self, tile: Tile) -> range:
        first = tile.begin % self.outputs
        return range(first, first + tile.end - tile.begin)

    def _inputs_of(self, tile: Tile) -> range:
        split, granules = tile.begin // self.outputs, ceil_div(self.k, SPLIT_GRANULE)
        begin, end = (granules * x // max(self.splits, 1) for x in (split, split + 1))
        return range(begin * SPLIT_GRANULE, min(end * SPLIT_GRANULE, self.k))


def block_rows_for(outputs: int, sms: int) -> int:
    """Returns the height of the blocks that share the outputs most evenly among these SMs."""
    blocks = sms * ceil_div(outputs, sms * MOST_BLOCK_ROWS)
    return BLOCK_GRANULE * ceil_div(outputs, blocks * BLOCK_GRANULE)


def splits_for(outputs: int, k: int, sms: int) -> int:
    """Splitting K makes blocks taller, so that an SM reads fewer activations for each weight.

    The result has the least bytes for the busiest SM to read and write, at half the row limit.
    """
    rows, granules = _C.MAX_WIDE_ROWS // 2, ceil_div(k, SPLIT_GRANULE)

    def bytes_moved(splits: int) -> int:
        block_rows = block_rows_for(outputs, sms // splits)
        tasks = ceil_div(splits * ceil_div(outputs, block_rows), sms)
        depth = SPLIT_GRANULE * ceil_div(granules, splits)
        # An activation comes from L2, at about twice a weight's rate. A sum is written and read.
        return tasks * (depth * (2 * block_rows + rows) + 2 * 2 * rows * block_rows)

    return min(range(1, min(MOST_SPLITS, granules, sms) + 1), key=bytes_moved)
