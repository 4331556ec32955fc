"""A model's shapes with random weights and a random context, and the bytes that a step reads."""

from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.frontend.graph import Attend, Graph, Project
from vllm_mpk.measure.case import Case
from vllm_mpk.ops.body import ceil_div
from vllm_mpk.runtime.decoder import LayerCache
from vllm_mpk.runtime.executor import StepInputs

BLOCK_SIZE = 64


class Context(NamedTuple):
    caches: dict[str, LayerCache]
    inputs: StepInputs
    kv_bytes: int  # that a step reads


def random_model(name: str, device: str) -> Any:
    """Only the configuration is read."""
    config = AutoConfig.from_pretrained(name)
    if hasattr(config, "quantization_config"):
        raise UnsupportedError("the model uses quantization")
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def weight_bytes(graph: Graph) -> int:
    projections = [node for node in graph.nodes if isinstance(node, Project)]
    return sum(node.width * node.input.size for node in projections) * graph.dtype.itemsize


def position_bytes(graph: Graph) -> int:
    """Of the KV cache, over all layers."""
    layers = [node for node in graph.nodes if isinstance(node, Attend)]
    return sum(2 * layer.key.size for layer in layers) * graph.dtype.itemsize


def random_context(graph: Graph, case: Case) -> Context:
    """Each row's blocks are scattered over the cache."""
    layers = [node for node in graph.nodes if isinstance(node, Attend)]
    counts = [ceil_div(context, BLOCK_SIZE) for context in case.contexts]
    caches = {}
    with torch.device(graph.device):
        table = pad_sequence(list(torch.randperm(sum(counts)).split(counts)), batch_first=True)
        rows, last = torch.arange(case.rows), torch.tensor(case.contexts) - 1
        for layer in layers:
            heads = layer.key.size // layer.head_size
            shape = (sum(counts), BLOCK_SIZE, heads, 2 * layer.head_size)
            cache = torch.randn(shape, dtype=graph.dtype).transpose(1, 2)
            caches[layer.layer] = LayerCache(*cache.chunk(2, -1))
    slots = table[rows, last // BLOCK_SIZE] * BLOCK_SIZE + last % BLOCK_SIZE
    inputs = StepInputs(rows.int(), last, last.int() + 1, slots, table.int())
    return Context(caches, inputs, sum(case.contexts) * position_bytes(graph))
