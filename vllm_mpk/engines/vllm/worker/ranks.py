"""How vLLM's models talk to other ranks and pipeline stages, spelled for the trace."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from vllm.distributed import get_pp_group, get_tp_group
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.sequence import IntermediateTensors

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.frontend import parallel
from vllm_mpk.ir.graph import Rank
from vllm_mpk.runtime.executor import Outputs

_RESULTS = {"hidden_states": "hidden", "residual": "residual"}  # by vLLM's names for them


def own_rank() -> Rank:
    return Rank(get_tp_group().rank_in_group, get_tp_group().world_size)


def plain_collectives() -> Iterator[tuple[Any, str, Callable[..., torch.Tensor]]]:
    """Methods to replace. Other groups and collectives keep theirs, and are declined by name."""
    group = get_tp_group()
    if group.world_size > 1:
        yield group, "all_reduce", parallel.all_reduce
        yield group, "all_gather", lambda x, dim=-1: parallel.all_gather(x, dim, group.world_size)
        yield VocabParallelEmbedding, "forward", _embed  # subclasses call it through super()


def _embed(layer: Any, ids: torch.Tensor) -> torch.Tensor:
    if layer.tp_size == 1:
        return layer.quant_method.embedding(layer, ids.long())
    if layer.num_added_embeddings or not getattr(layer, "reduce_results", True):
        raise UnsupportedError("unknown operator: a sharded embedding with added tokens or no sum")
    first = layer.shard_indices.padded_org_vocab_start_index
    return parallel.all_reduce(parallel.embed_shard(layer.weight, ids, first))


def receiver(model: Any, dtype: torch.dtype) -> Callable[[torch.Tensor], Any]:
    """From the traced positions to what the previous stage sends, if there is one."""
    if get_pp_group().is_first_rank:
        return lambda positions: None
    sent = model.make_empty_intermediate_tensors(batch_size=1, dtype=dtype, device="meta").tensors
    if any(x.dim() != 2 or x.dtype != dtype for x in sent.values()):
        raise UnsupportedError(f"pipeline stages exchange {list(sent)} in other shapes or dtypes")
    return lambda positions: IntermediateTensors(
        {name: parallel.receive(positions, name, x.shape[1], dtype) for name, x in sent.items()}
    )


def as_results(sent: Any) -> dict[str, torch.Tensor]:
    if "hidden_states" not in sent.tensors or sent.tensors.keys() - _RESULTS.keys():
        raise UnsupportedError(f"pipeline stages exchange {list(sent.tensors)}")
    return {_RESULTS[name]: x for name, x in sent.tensors.items()}


def as_sent(outputs: Outputs) -> Any:
    results = {name: getattr(outputs, result) for name, result in _RESULTS.items()}
    return IntermediateTensors({name: x.contiguous() for name, x in results.items() if x.numel()})
