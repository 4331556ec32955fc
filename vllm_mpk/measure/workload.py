"""A workload has a real model's shapes, with random weights and a random KV cache."""

from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM

from vllm_mpk.frontend.transformers import require_unquantized
from vllm_mpk.ir.graph import Graph
from vllm_mpk.measure.case import Case
from vllm_mpk.ops.body import ceil_div
from vllm_mpk.runtime.decoder import LayerCache
from vllm_mpk.runtime.executor import StepInputs

BLOCK_SIZE = 64


class Context(NamedTuple):
    caches: dict[str, LayerCache]
    inputs: StepInputs
    kv_bytes: int  # One decode step reads this much of the caches.


def random_model(name: str, device: str, **overrides: Any) -> Any:
    """Only the configuration is read, so the checkpoint's weights need not be there."""
    config = AutoConfig.from_pretrained(name, **overrides)
    require_unquantized(config)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def random_context(graph: Graph, case: Case) -> Context:
    """Each request's blocks are scattered over the cache, as they are in a busy engine."""
    counts = [ceil_div(context, BLOCK_SIZE) for context in case.contexts]
    caches = {}
    with torch.device(graph.device):
        table = pad_sequence(list(torch.randperm(sum(counts)).split(counts)), batch_first=True)
        rows, last = torch.arange(case.rows), torch.tensor(case.contexts) - 1
        for layer in graph.attentions:
            shape = (sum(counts), BLOCK_SIZE, layer.kv_heads, 2 * layer.head_size)
            cache = torch.randn(shape, dtype=graph.dtype).transpose(1, 2)
            caches[layer.layer] = LayerCache(*cache.chunk(2, -1))
    slots = table[rows, last // BLOCK_SIZE] * BLOCK_SIZE + last % BLOCK_SIZE
    inputs = StepInputs(rows.int(), last, last.int() + 1, slots, table.int())
    return Context(caches, inputs, sum(map(graph.kv_bytes, case.contexts)))
