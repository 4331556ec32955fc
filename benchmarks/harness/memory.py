"""Estimates what engines take of the GPU's memory, and so which of them can run side by side."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from vllm_mpk.ir.graph import Graph

# An engine takes about this much beside its weights and KV cache, for its CUDA context, graphs,
# activations and logits.
OVERHEAD_BYTES, LEAN_OVERHEAD_BYTES = 5.5e9, 2.8e9
SPARE_KV_POSITIONS = 1024  # vLLM keeps a block to itself.

T = TypeVar("T")


def weight_bytes(graph: Graph) -> float:
    """A step reads only some of the experts and of the embedding, but an engine holds them all."""
    embedding = graph.logits.size * graph.hidden.size * graph.dtype.itemsize
    return graph.weight_bytes_with(sum(x.experts for x in graph.mixtures)) + embedding


def waves(
    groups: Sequence[Sequence[T]], bytes_of: Callable[[T], float], free_bytes: float
) -> list[list[T]]:
    """Put each group of engines in the first wave that has room. One that fits none is split."""

    def fit(*engines: T) -> bool:
        return sum(map(bytes_of, engines)) <= free_bytes

    result: list[list[T]] = []
    for group in filter(None, groups):
        for part in [group] if fit(*group) else [[engine] for engine in group]:
            if (wave := next((x for x in result if fit(*x, *part)), None)) is None:
                result.append(wave := [])
            wave += part
    return result
