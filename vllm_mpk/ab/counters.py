"""What a server's counters say about one turn."""

from collections import Counter
from dataclasses import dataclass

from vllm_mpk import _C
from vllm_mpk.ab.load import Reply
from vllm_mpk.ab.server import Status

_OVERRUN = 2 * _C.MAX_BURST  # past an early stop: the rest of a burst, and one already scheduled


@dataclass(frozen=True)
class Counts:
    megakernel: int  # decode tokens
    fallbacks: dict[str, int]  # decode tokens on stock, by reason
    foreign: int  # the fewest decode tokens that were for someone else
    was_flipped: bool


def count(
    before: Status, after: Status, enabled: bool, replies: list[Reply], output_len: int
) -> Counts:
    """`enabled` is where the switch should have stayed."""
    megakernel = after["tokens"] - before["tokens"]
    fallbacks = Counter[str](after["fallbacks"]) - Counter[str](before["fallbacks"])
    own = sum(
        output_len if reply.error else min(output_len, reply.tokens + _OVERRUN) for reply in replies
    )
    # The counters also catch a flip that was undone before the turn's end.
    on_wrong_path = fallbacks["disabled"] if enabled else megakernel
    return Counts(
        megakernel,
        dict(fallbacks),
        foreign=max(0, megakernel + fallbacks.total() - own),
        was_flipped=on_wrong_path > 0 or not before["enabled"] == after["enabled"] == enabled,
    )
