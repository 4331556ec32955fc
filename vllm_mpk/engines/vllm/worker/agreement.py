"""What all of an engine's workers do together at start-up, through vLLM's process groups."""

from typing import TypeVar

from vllm import envs
from vllm.distributed import get_pp_group, get_tp_group

from vllm_mpk.runtime.decoder import Decoder
from vllm_mpk.runtime.peers import GroupPeers

T = TypeVar("T")


def first_cause(own: str | None) -> str | None:
    """Of any worker's refusal. All call this, and all get the same."""
    for group, member in ((get_tp_group(), "rank"), (get_pp_group(), "stage")):
        if group.world_size > 1:
            own = GroupPeers(group.cpu_group).first_cause(own, member)
    return own


def connect(decoder: Decoder) -> None:
    if (group := get_tp_group()).world_size > 1:
        # The kernel gives up just before vLLM would, so that the error names the late rank.
        limit = envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS
        decoder.connect(GroupPeers(group.cpu_group, timeout_seconds=limit - min(3, limit / 10)))


def from_leader(value: T) -> T:
    """Gives every worker the value of the last stage's first rank, which sees a step end."""
    for group, leader in ((get_tp_group(), 0), (get_pp_group(), -1)):
        if group.world_size > 1:
            value = GroupPeers(group.cpu_group).gather(value)[leader]
    return value
