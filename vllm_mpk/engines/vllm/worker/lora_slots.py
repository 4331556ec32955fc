"""Finds vLLM's LoRA slots in its model, for a graph that reads them in place.

vLLM wraps each layer that may get an adapter, and the wrapper holds every slot's A and B. Loading
an adapter overwrites a slot on the step's own stream, so the views that are made here stay right.
"""

from typing import Any

from torch import nn
from vllm.lora import layers

from vllm_mpk.engines.vllm.support import adapter_causes
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.graph import Graph
from vllm_mpk.ops.linear import Project
from vllm_mpk.ops.lora import Slots, with_adapters
from vllm_mpk.runtime.probes import module_of

# These only add B @ (A @ x) to each slice of their layer's output. A subclass may do otherwise.
_PLAIN_WRAPPERS = {
    *("ColumnParallelLinearWithLoRA", "RowParallelLinearWithLoRA", "ReplicatedLinearWithLoRA"),
    *("MergedColumnParallelLinearWithLoRA", "MergedColumnParallelLinearVariableSliceWithLoRA"),
    *("QKVParallelLinearWithLoRA", "MergedQKVParallelLinearWithLoRA"),
}


def adapted_graph(graph: Graph, model: nn.Module, config: Any) -> Graph:
    """Every wrapper must be one of the graph's projections, so that no adapter is left out."""
    if cause := next(adapter_causes(config), None):
        raise UnsupportedError(cause)
    weights = {
        module_of(x.weight).removesuffix(".weight").removesuffix(".base_layer"): x.weight.name
        for x in graph.nodes
        if isinstance(x, Project)
    }
    slots = {}
    for name, layer in model.named_modules():
        if not isinstance(layer, layers.BaseLayerWithLoRA) or _is_convolution(layer):
            continue
        if (kind := type(layer).__name__) not in _PLAIN_WRAPPERS or name not in weights:
            raise UnsupportedError(
                f"adapters on {name} ({kind}) are not supported (leave it out by "
                "--lora-target-modules)"
            )
        slots[weights[name]] = _slots_of(layer)
    if not slots:
        raise UnsupportedError("no layer takes an adapter")
    return with_adapters(graph, slots)


def _is_convolution(layer: Any) -> bool:
    """vLLM keeps its weight in a linear layer that it never calls, so stock ignores those slots."""
    weight = getattr(layer.base_layer, "weight", None)
    return weight is not None and weight.dim() == 3


def _slots_of(layer: Any) -> list[Slots]:
    pairs = zip(layer.lora_a_stacked, layer.lora_b_stacked, strict=True)
    return [Slots(a.squeeze(1), b.squeeze(1)) for a, b in pairs]
