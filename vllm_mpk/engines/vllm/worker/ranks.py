"""A worker among vLLM's tensor-parallel ranks and pipeline stages.

The workers agree and connect at start-up, through vLLM's process groups. For the trace, the model's
collectives and its exchanges between stages are replaced by operators that the compiler knows.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from vllm import envs
from vllm.distributed import get_pp_group, get_tp_group
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.sequence import IntermediateTensors

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.graph import Rank
from vllm_mpk.ops.all_reduce import all_gather, all_reduce
from vllm_mpk.ops.embedding import embed_shard
from vllm_mpk.ops.receive import receive
from vllm_mpk.runtime.decoder import Decoder
from vllm_mpk.runtime.executor import Outputs
from vllm_mpk.runtime.peers import GroupPeers

T = TypeVar("T")

# vLLM's names for what a stage sends map to the names of our results.
_RESULTS = {"hidden_states": "hidden", "residual": "residual"}


def own_rank() -> Rank:
    return Rank(get_tp_group().rank_in_group, get_tp_group().world_size)


def agreed_cause(own: str | None) -> str | None:
    """Gives every worker the same cause to decline, if any has one. All must call it."""
    for group, member in ((get_tp_group(), "rank"), (get_pp_group(), "stage")):
        if group.world_size > 1:
            own = GroupPeers(group.cpu_group).first_cause(own, member)
    return own


def from_leader(value: T) -> T:
    """Gives every worker the value of the last stage's first rank, which sees a step end."""
    for group, leader in ((get_tp_group(), 0), (get_pp_group(), -1)):
        if group.world_size > 1:
            value = GroupPeers(group.cpu_group).gather(value)[leader]
    return value


def connect(decoder: Decoder) -> None:
    if (group := get_tp_group()).world_size > 1:
        # The kernel gives up just before vLLM would, so that the error names the late rank.
        limit = envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS
        decoder.connect(GroupPeers(group.cpu_group, timeout_seconds=limit - min(3, limit / 10)))


def plain_collectives() -> Iterator[tuple[Any, str, Callable[..., torch.Tensor]]]:
    """Yields the methods to replace. Any other collective is left alone, and so is declined."""
    group = get_tp_group()
    if group.world_size > 1:
        yield group, "all_reduce", all_reduce
        yield group, "all_gather", lambda x, dim=-1: all_gather(x, dim, group.world_size)
        yield VocabParallelEmbedding, "forward", _embed  # Subclasses call it through super().


def _embed(layer: Any, ids: torch.Tensor) -> torch.Tensor:
    if layer.tp_size == 1:
        return layer.quant_method.embedding(layer, ids.long())
    if layer.num_added_embeddings or not getattr(layer, "reduce_results", True):
        raise UnsupportedError("unknown operator: a sharded embedding with added tokens or no sum")
    first = layer.shard_indices.padded_org_vocab_start_index
    return all_reduce(embed_shard(layer.weight, ids, first))


def receiver(model: Any, dtype: torch.dtype) -> Callable[[torch.Tensor], Any]:
    """Returns a function of the traced positions, which gives what any earlier stage sends."""
    if get_pp_group().is_first_rank:
        return lambda positions: None
    sent = model.make_empty_intermediate_tensors(batch_size=1, dtype=dtype, device="meta").tensors
    if any(x.dim() != 2 or x.dtype != dtype for x in sent.values()):
        raise UnsupportedError(f"pipeline stages exchange {list(sent)} in other shapes or dtypes")
    return lambda positions: IntermediateTensors(
        {name: receive(positions, name, x.shape[1], dtype) for name, x in sent.items()}
    )


def as_results(sent: Any) -> dict[str, torch.Tensor]:
    """Turns what the traced stage sends on into the graph's results."""
    if "hidden_states" not in sent.tensors or sent.tensors.keys() - _RESULTS.keys():
        raise UnsupportedError(f"pipeline stages exchange {list(sent.tensors)}")
    return {_RESULTS[name]: x for name, x in sent.tensors.items()}


def as_sent(outputs: Outputs) -> Any:
    """Turns a step's results into what vLLM sends to the next stage."""
    results = {name: getattr(outputs, result) for name, result in _RESULTS.items()}
    return IntermediateTensors({name: x.contiguous() for name, x in results.items() if x.numel()})
