"""SGLang's KV pool and a step's inputs, as the decoder takes them."""

from typing import Any

import torch

from vllm_mpk.ir.graph import Graph
from vllm_mpk.runtime.decoder import LayerCache
from vllm_mpk.runtime.executor import StepInputs


def layer_caches(runner: Any, graph: Graph) -> dict[str, LayerCache]:
    """SGLang lists a slot for each position, whatever its page size. So a slot is a block."""
    pool = runner.token_to_kv_pool
    return {
        node.layer: LayerCache(*(x[:, :, None] for x in pool.get_kv_buffer(int(node.layer))))
        for node in graph.attentions
    }


def stage(inputs: StepInputs, batch: Any, request_slots: torch.Tensor) -> int:
    """Copy a decode batch to where the kernel reads it. Returns its longest row's length."""
    rows, longest = batch.batch_size, int(batch.seq_lens_cpu.max())
    inputs.token_ids[:rows] = batch.input_ids
    inputs.positions[:rows] = batch.positions
    inputs.lengths[:rows] = batch.seq_lens
    inputs.slots[:rows] = batch.out_cache_loc
    inputs.block_table[:rows, :longest] = request_slots[batch.req_pool_indices, :longest]
    return longest
