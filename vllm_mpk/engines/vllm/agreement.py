"""What all of an engine's workers do together at start-up, through vLLM's process groups."""

from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.parallel_state import in_the_same_node_as

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.runtime.decoder import Decoder
from vllm_mpk.runtime.peers import GroupPeers


def first_cause(own: str | None) -> str | None:
    """Of any worker's refusal. All call this, and all get the same."""
    for group, member in ((get_tp_group(), "rank"), (get_pp_group(), "stage")):
        if group.world_size > 1:
            causes = GroupPeers(group.cpu_group).gather(own)
            named = (f"on {member} {i}, {cause}" for i, cause in enumerate(causes) if cause)
            own = own if len(set(causes)) == 1 else next(named)
    return own


def connect(decoder: Decoder) -> None:
    group = get_tp_group()
    if group.world_size == 1:
        return
    if not all(in_the_same_node_as(group.cpu_group)):
        raise UnsupportedError("tensor parallelism across nodes is not supported")
    decoder.connect(GroupPeers(group.cpu_group))
