"""Gives a graph packed copies of its bfloat16 matrices, which lose no bit (see ir/packed.py)."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.formats import PLAIN
from vllm_mpk.ir.graph import Graph, Node, Weight
from vllm_mpk.ir.packed import PACKED
from vllm_mpk.ir.tiled import TILE
from vllm_mpk.ops.experts import GatedExperts, Mixture
from vllm_mpk.ops.linear import Project

# The workers wait for memory in each stage that is not packed. With more of them, packing loses.
MOST_UNPACKED = 0.03


class _Copy(NamedTuple):
    original: torch.Tensor  # It is [outputs, inputs], or [experts, runs, outputs in a run, inputs].
    values: torch.Tensor

    def fill(self) -> None:
        by_run = self.values.view(*self.original.shape[:-2], -1, self.values.shape[-1])
        PACKED.fill(by_run, PACKED.encode, self.original)


class PackedWeights:
    """Holds the copies. Graphs that read the same tensor share one."""

    def __init__(self, allocating: Callable[[], AbstractContextManager[object]] = nullcontext):
        """The copies are allocated within `allocating()`, and nothing else is."""
        self._allocating = allocating
        self._copies: dict[Hashable, _Copy] = {}
        self.left_plain: set[str] = set()  # These weights pack badly.

    @property
    def bytes(self) -> int:
        return sum(x.values.nbytes for x in self._copies.values())

    def bytes_needed(self, *graphs: Graph) -> int:
        """Packing these graphs allocates at most this much more. Only their shapes are read."""
        tensors = {_identity(x): x for graph in graphs for x in _candidates(graph)}
        return sum(_packed_bytes(x) for key, x in tensors.items() if key not in self._copies)

    @torch.no_grad()
    def pack(self, graph: Graph) -> Graph:
        """On the meta device, every tensor is taken to pack well."""
        if not PACKED.suits(graph.dtype):
            raise UnsupportedError(f"only bfloat16 weights can be packed, not {graph.dtype}")
        weights = dict(graph.weights)

        def with_packed(node: Node) -> Node:
            # The gate and the up projection of experts are one GEMM, so they have one format.
            matrices = _matrices(node, graph)
            if not all(self._packs_well(graph.weights[x.name]) for x in matrices.values()):
                self.left_plain.update(x.name for x in matrices.values())
                return node
            changes = {}
            for field, plain in matrices.items():
                copy = self._copy_of(graph.weights[plain.name])
                changes[field] = weight = replace(plain, name=f"{plain.name}:packed", format=PACKED)
                weights[weight.name] = copy.values
                weights[weight.part_name("original")] = copy.original
            return replace(node, **changes)  # type: ignore[arg-type]

        return replace(graph.map_nodes(with_packed), weights=weights)

    @torch.no_grad()
    def refresh(self) -> None:
        """Packs the originals again, into the same memory. Any values fit."""
        for copy in self._copies.values():
            copy.fill()

    def _packs_well(self, tensor: torch.Tensor) -> bool:
        return _identity(tensor) in self._copies or PACKED.unpacked_share(tensor) <= MOST_UNPACKED

    def _copy_of(self, tensor: torch.Tensor) -> _Copy:
        if (key := _identity(tensor)) not in self._copies:
            with self._allocating():
                values = PACKED.empty(_shape(tensor), tensor.device)
            self._copies[key] = _Copy(tensor, values)
            self._copies[key].fill()
        return self._copies[key]


def _matrices(node: Node, graph: Graph) -> dict[str, Weight]:
    """Returns the node's plain matrices by their fields, if packing makes all of them smaller."""
    match node:
        case Project(weight=weight) | Mixture(weight=weight):
            matrices = {"weight": weight}
        case GatedExperts(gate=gate, up=up):
            matrices = {"gate": gate, "up": up}
        case _:
            return {}

    def shrinks(weight: Weight) -> bool:
        if weight.format != PLAIN or (tensor := graph.weights[weight.name]).dtype != torch.bfloat16:
            return False
        has_whole_tiles = tensor.dim() == 2 or tensor.shape[-2] % TILE == 0
        return has_whole_tiles and _packed_bytes(tensor) < tensor.nbytes

    return matrices if all(map(shrinks, matrices.values())) else {}


def _candidates(graph: Graph) -> Iterator[torch.Tensor]:
    return (graph.weights[x.name] for node in graph.nodes for x in _matrices(node, graph).values())


def _shape(tensor: torch.Tensor) -> tuple[int, ...]:
    if tensor.dim() == 2:
        return tensor.shape
    experts, runs, outputs, inputs = tensor.shape
    return experts, runs * outputs, inputs


def _packed_bytes(tensor: torch.Tensor) -> int:
    return PACKED.empty(_shape(tensor), torch.device("meta")).nbytes


def _identity(tensor: torch.Tensor) -> Hashable:
    """Each trace makes its own views of the model's tensors."""
    storage = StorageWeakRef(tensor.untyped_storage())
    return storage, tensor.storage_offset(), tensor.shape, tensor.stride()
