"""A model's shapes with random weights and a random context, and the bytes that a step reads."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.frontend.graph import Attend, Graph, Project
from vllm_mpk.runtime.decoder import Decoder, LayerCache
from vllm_mpk.runtime.executor import StepInputs

BLOCK_SIZE = 64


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


def bind_random_context(decoder: Decoder, batch: int, context: int) -> int:
    """Give every row a random context in scattered blocks. Returns the KV bytes of a step."""
    graph, blocks = decoder.graph, -(-context // BLOCK_SIZE)
    layers = [node for node in graph.nodes if isinstance(node, Attend)]
    caches = {}
    with torch.device(graph.device):
        table = torch.randperm(batch * blocks).view(batch, blocks)
        last = torch.full((batch,), context - 1)
        tokens = torch.arange(batch, dtype=torch.int32)
        for layer in layers:
            heads = layer.key.size // layer.head_size
            shape = (table.numel(), BLOCK_SIZE, heads, 2 * layer.head_size)
            cache = torch.randn(shape, dtype=graph.dtype).transpose(1, 2)
            caches[layer.layer] = LayerCache(*cache.chunk(2, -1))
    slots = table[:, -1] * BLOCK_SIZE + last % BLOCK_SIZE
    decoder.bind(caches, StepInputs(tokens, last, last.int() + 1, slots, table.int()))
    return batch * context * sum(2 * layer.key.size for layer in layers) * graph.dtype.itemsize
