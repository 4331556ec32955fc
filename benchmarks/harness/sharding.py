"""This module shards a transformers model as engines do, so that ranks can run without one."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from vllm_mpk.frontend.transformers import require_unquantized, trace_causal_lm
from vllm_mpk.ir.graph import Graph, Rank
from vllm_mpk.ops.all_reduce import all_gather, all_reduce
from vllm_mpk.ops.embedding import embed_shard
from vllm_mpk.runtime.decoder import LayerCache
from vllm_mpk.runtime.state import LayerState

VOCABULARY_PADDING = 64


def _shard(x: torch.Tensor, dim: int, rank: Rank, units: int | None = None) -> torch.Tensor:
    """Copy the rank's shard. Units, such as KV heads, are replicated if ranks outnumber them."""
    parts = min(units or rank.count, rank.count)
    own = x.chunk(parts, dim)[rank.index * parts // rank.count]
    return own.clone(memory_format=torch.contiguous_format)


def caches_of(rank: Rank, caches: Mapping[str, LayerCache]) -> dict[str, LayerCache]:
    """Copy the rank's heads out of the whole model's caches."""
    return {
        name: LayerCache(*(_shard(x, 1, rank, x.shape[1]) for x in (cache.keys, cache.values)))
        for name, cache in caches.items()
    }


def states_of(graph: Graph, states: Mapping[str, LayerState]) -> dict[str, LayerState]:
    """Copy the rank's heads out of the whole model's gated delta nets."""
    own = {}
    for shape in graph.states:
        state, values = states[shape.layer], shape.heads * shape.value_size * graph.rank.count
        assert state.recurrent is not None
        conv = _shard_channels(state.conv, 1, graph.rank, values)
        own[shape.layer] = state._replace(
            conv=conv, recurrent=_shard(state.recurrent, 1, graph.rank)
        )
    return own


def _shard_channels(x: torch.Tensor, dim: int, rank: Rank, values: int) -> torch.Tensor:
    """A gated delta net's channels are its queries, its keys, and so many values."""
    keys = (x.shape[dim] - values) // 2
    return torch.cat([_shard(part, dim, rank) for part in x.split([keys, keys, values], dim)], dim)


def trace_shard(model: Any, rank: Rank, alone: bool = False) -> Graph:
    """A shard that runs `alone` sends only to itself."""
    return trace_causal_lm(shard(model, rank, alone), Rank() if alone else rank)


@torch.no_grad()
def shard(model: Any, rank: Rank, alone: bool = False) -> Any:
    """The model must have Llama's module names, or Qwen3.5's."""
    require_unquantized(model.config)
    own = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    for name, module in own.named_modules():
        kind = name.rpartition(".")[2]
        _cut(kind, module, rank, model.config)
        if kind == "linear_attn":
            module.key_dim //= rank.count
            module.value_dim //= rank.count
        if kind in ("o_proj", "out_proj", "mlp"):
            module.register_forward_hook(lambda _, inputs, output: all_reduce(output))

    embed, head = own.get_input_embeddings(), own.get_output_embeddings()
    embed.forward = partial(_embed, embed, rank.index * len(embed.weight))
    ranks, vocabulary = 1 if alone else rank.count, len(model.get_output_embeddings().weight)
    head.register_forward_hook(lambda _, x, y: all_gather(y, -1, ranks)[..., :vocabulary])
    return own


def _embed(layer: Any, first: int, ids: torch.Tensor) -> torch.Tensor:
    return all_reduce(embed_shard(layer.weight, ids, first)) * getattr(layer, "embed_scale", 1.0)


def _cut(kind: str, module: Any, rank: Rank, config: Any) -> None:
    for name, weight in list(module.named_parameters(recurse=False)):
        own: torch.Tensor | None
        match kind, name:
            case "k_proj" | "v_proj", _:
                own = _shard(weight, 0, rank, config.num_key_value_heads)
            case "q_proj" | "gate_proj" | "up_proj", _:
                own = _shard(weight, 0, rank)
            case "in_proj_z" | "in_proj_b" | "in_proj_a" | "linear_attn", _:
                own = _shard(weight, 0, rank)
            case "in_proj_qkv" | "conv1d", _:
                values = config.linear_num_value_heads * config.linear_value_head_dim
                own = _shard_channels(weight, 0, rank, values)
            case "o_proj" | "down_proj", "bias":  # The all-reduce must add the bias only once.
                own = None if rank.index else weight
            case ("o_proj" | "out_proj" | "down_proj", _) | ("experts", "down_proj"):
                own = _shard(weight, -1, rank)
            case "experts", "gate_up_proj":
                own = _shard(weight.unflatten(1, (2, -1)), 2, rank).flatten(1, 2)
            case "embed_tokens" | "lm_head", _:
                padding = -len(weight) % VOCABULARY_PADDING
                own = _shard(nn.functional.pad(weight, (0, 0, 0, padding)), 0, rank)
            case _:
                own = weight.clone()
        setattr(module, name, None if own is None else nn.Parameter(own, requires_grad=False))
