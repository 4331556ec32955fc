"""SGLang's FP8 weights and KV cache: where they are, and whether they mean what we take them to."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding
from sglang.srt.runtime_context import attention_backends
from torch import nn

from vllm_mpk.engines.fp8_layers import fp8_projection, is_plain
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.formats import Fp8
from vllm_mpk.ir.graph import Graph
from vllm_mpk.ops.dequantize import Quantized
from vllm_mpk.ops.linear import Project
from vllm_mpk.runtime.probes import module_of, probe_projection


def projections(model: nn.Module) -> Iterator[tuple[Any, Quantized]]:
    """Yields each quantised projection with its weight, or declines one by name."""
    for name, layer in model.named_modules():
        if isinstance(layer, VocabParallelEmbedding) and not is_plain(layer):
            raise UnsupportedError(f"{name} is a quantized embedding or head")
        if isinstance(layer, LinearBase) and not is_plain(layer):
            method = layer.scheme or layer.quant_method
            block = getattr(method, "weight_block_size", None)
            inputs = getattr(layer, "input_size_per_partition", layer.input_size)
            yield layer, fp8_projection(name, layer, inputs, block, "a card from sm_89 on")


def kv_scales(model: nn.Module) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """An FP8 cache holds keys and values over these. The layers are named by their ids."""
    one = torch.ones((), dtype=torch.float32, device=next(model.parameters()).device)
    layers = [layer for layer in model.modules() if isinstance(layer, RadixAttention)]
    are_applied = "torch_native" not in attention_backends()
    return {
        str(x.layer_id): (x.k_scale, x.v_scale)
        if are_applied and x.k_scale is not None
        else (one, one)
        for x in layers
    }


def probe_layers(model: nn.Module, graph: Graph) -> float:
    """Runs the start-up check's probe through SGLang's kernel for each. Returns the worst error."""
    modules, errors = dict(model.named_modules()), [0.0]
    weights = {module_of(x.weight): x.weight for x in graph.nodes if isinstance(x, Project)}
    for name, weight in weights.items():
        if isinstance(weight.format, Fp8):
            layer = modules[name]
            project = partial(layer.quant_method.apply, layer, bias=None)
            scale = getattr(layer, "input_scale", None)
            errors.append(probe_projection(graph, weight, project, scale))
    torch.cuda.empty_cache()  # SGLang did not count on the dequantised weights' memory.
    return max(errors)


class WeightAddresses:
    """SGLang updates plain weights in place. It may quantise or scale others into new tensors."""

    def __init__(self, model: nn.Module) -> None:
        self._addresses = [
            (f"{prefix}.{name}", layer._parameters, name, tensor.data_ptr())
            for prefix, layer in model.named_modules()
            if isinstance(layer, LinearBase) and not is_plain(layer)
            for name, tensor in layer.named_parameters(recurse=False)
            if name.startswith("weight")
        ]

    def first_moved(self) -> str | None:
        for path, parameters, name, address in self._addresses:
            if (tensor := parameters.get(name)) is None or tensor.data_ptr() != address:
                return path
        return None
