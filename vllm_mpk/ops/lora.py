"""LoRA: each row adds `B @ (A @ x)` of its own adapter to a projection, from the engine's slots.

No model's trace has these operators. `with_adapters` tells a graph where the slots are, and
compiler/passes/adapters.py then changes the projections that have some.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from vllm_mpk import _C
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.graph import AdaptedSlice, Graph, Node, Weight
from vllm_mpk.ir.int4 import Machete
from vllm_mpk.ops.body import Regions, Row, Tensors, Tile
from vllm_mpk.ops.gemm import Gemm
from vllm_mpk.ops.linear import Linear, Project
from vllm_mpk.ops.norm import rms_norm
from vllm_mpk.targets.target import BLOCK_K

RANK_GRANULE = 8  # A ring stage holds this many rows of one A.
MACHETE_ROWS = 16  # With more, a kernel with that format and adapters would spill.
MAX_SLICES = 8
A_OPERANDS = tuple(f"a_{index}" for index in range(MAX_SLICES))


class Slots(NamedTuple):
    """An engine's memory for the adapters of one slice. Any scale is already in `b`."""

    a: torch.Tensor  # [slots, rank, inputs]
    b: torch.Tensor  # [slots, outputs, rank]


def with_adapters(graph: Graph, slots: Mapping[str, Sequence[Slots]]) -> Graph:
    """Gives the projections of these weights their slots, which are read in place.

    A weight's slices follow each other along its outputs. The result takes only decode steps.
    """
    if graph.max_queries > 1:
        raise UnsupportedError("adapters are not supported with speculation")
    projections = {x.weight.name: x for x in graph.nodes if isinstance(x, Project)}
    sizes = {x.a.shape[:2] for slices in slots.values() for x in slices}
    if len(sizes) != 1:
        raise UnsupportedError("the projections do not all have as many slots, of one rank")
    ((count, rank),) = sizes
    if rank % RANK_GRANULE:
        raise UnsupportedError(f"the slots' rank is {rank}, not a multiple of {RANK_GRANULE}")
    weights, adapters = dict(graph.weights), {}
    for name, slices in slots.items():
        _require_fitting(name, projections[name], slices, graph.dtype)
        found, start = [], 0
        for index, (a, b) in enumerate(slices):
            a_name, b_name, size = f"{name}:a_{index}", f"{name}:b_{index}", b.shape[1]
            # An operand is a range of the first axis, which for B must be the outputs.
            weights[a_name], weights[b_name] = a, b.transpose(0, 1)
            found.append(AdaptedSlice(start, Weight(a_name, 0, count), Weight(b_name, 0, size)))
            start += size
        adapters[name] = tuple(found)
    has_machete = any(isinstance(projections[name].weight.format, Machete) for name in slots)
    max_rows = min(graph.max_rows, MACHETE_ROWS if has_machete else _C.MAX_ADAPTED_ROWS)
    narrow = replace(graph, max_rows=max_rows, takes_wide_steps=False)
    return replace(narrow, weights=weights, adapters=adapters)


def _require_fitting(name: str, node: Project, slices: Sequence[Slots], dtype: torch.dtype) -> None:
    if other := {x.dtype for pair in slices for x in pair} - {dtype}:
        raise UnsupportedError(f"the adapters' dtype is {other.pop()}, not the model's {dtype}")
    fits = all(
        a.shape[2] == node.input.size and b.shape[::2] == a.shape[:2] and b.is_contiguous()
        for a, b in slices
    )
    if not fits or sum(x.b.shape[1] for x in slices) != node.width or len(slices) > MAX_SLICES:
        shapes = [list(x.shape) for pair in slices for x in pair]
        raise UnsupportedError(f"slots of the shapes {shapes} do not fit {name}")


class Shrunk(Node):
    """`A @ x` of each slice. A row without an adapter is never written."""

    is_float32 = True


@dataclass(frozen=True)
class Shrink(Gemm):
    """Multiplies each row, after any norm, by its adapter's A of each slice."""

    k: int
    rank: int
    slices: int
    slots: int
    streamed_bytes: int  # Placement gives it SMs as if it read this much.
    norm_offset: float | None = None
    epsilon: float = 0.0

    operands = ("input", "norm", "output", *A_OPERANDS)
    has_parts = runs_beside_readers = True

    def constants(self) -> dict[str, float]:
        return {"whole_k_blocks": self.k % BLOCK_K == 0, "rank": self.rank}

    def code_key(self) -> Hashable:
        return self.rank

    def options(self) -> dict[str, float | None]:
        return {"norm_offset": self.norm_offset}

    def arguments(self) -> tuple[int, float]:
        return self.k, self.epsilon

    def cost(self) -> int:
        return self.streamed_bytes

    def tiles(self, sms: int) -> list[Tile]:
        width = self.slices * self.rank
        parts = min(sms, width // RANK_GRANULE * self.slots)
        return [Tile(0, width, part, parts) for part in range(parts)]

    def reads(self, tile: Tile) -> Regions:
        return {"input": range(self.k)}

    def run(self, tile: Tile, rows: list[Row], tensors: Tensors) -> None:
        x = tensors["input"].float()
        if self.norm_offset is not None:
            x = rms_norm(x, tensors["norm"], self.norm_offset, self.epsilon)
        users = list(_rows_by_slot(rows).items())
        starts = range(0, tile.end, RANK_GRANULE)
        items = [(start, *user) for start in starts for user in users]
        for start, slot, own in items[tile.part :: tile.parts]:
            index, first = divmod(start, self.rank)
            a = tensors[A_OPERANDS[index]][slot, first : first + RANK_GRANULE]
            tensors["output"][own, start : start + RANK_GRANULE] = x[own] @ a.float().T


@dataclass(frozen=True)
class AdaptedLinear(Linear):
    """A projection of one slice, or a gated one of two, that expands the result of a `Shrink`."""

    rank: int = field(kw_only=True)

    reads_late = (*Linear.reads_late, "shrunk")

    @property
    def operands(self) -> tuple[str, ...]:
        """Shared memory has no room for an up projection's bias too, beside 4-bit zero points."""
        return *(x for x in super().operands if x != "up_bias"), "shrunk", "b", "up_b"

    def generated_code(self) -> list[str]:
        return [*super().generated_code(), "static constexpr auto up_bias = mpk::kAbsent;"]

    def constants(self) -> dict[str, float]:
        return {**super().constants(), "rank": self.rank}

    def code_key(self) -> Hashable:
        return self.format, self.rank

    def reads(self, tile: Tile) -> Regions:
        return {**super().reads(tile), "shrunk": range(self.rank * (1 + self.gated))}

    def weight_rows(self, tile: Tile) -> dict[str, range]:
        outputs = range(tile.begin, tile.end)
        return {**super().weight_rows(tile), "b": outputs, "up_b": outputs}

    def multiply(
        self, x: torch.Tensor, prefix: str, tile: Tile, rows: list[Row], tensors: Tensors
    ) -> torch.Tensor:
        y = super().multiply(x, prefix, tile, rows, tensors)
        shrunk = tensors["shrunk"].split(self.rank, -1)[bool(prefix)]
        for slot, own in _rows_by_slot(rows).items():
            y[own] += shrunk[own] @ tensors[f"{prefix}b"][tile.begin : tile.end, slot].float().T
        return y


def _rows_by_slot(rows: list[Row]) -> dict[int, list[int]]:
    found: dict[int, list[int]] = {}
    for index, row in enumerate(rows):
        if row.adapter is not None:
            found.setdefault(row.adapter, []).append(index)
    return found
