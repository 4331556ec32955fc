"""What all of an engine's workers do together at start-up, through vLLM's process groups."""

from vllm.distributed import get_pp_group, get_tp_group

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
    if (group := get_tp_group()).world_size > 1:
        decoder.connect(GroupPeers(group.cpu_group))
