"""What a request carries through a launch's rounds of speculation, in the reference executor."""

from dataclasses import dataclass, field


@dataclass
class RequestRounds:
    """All of a request's rows share one. csrc/runtime/rows.cuh has its twin."""

    position: int  # These two are those of its first row in the launch.
    past: int
    block_size: int
    rounds: int  # The launch has this many.
    acceptance: tuple[float, ...]  # These are the rates of synthetic acceptance, if it is on.
    history_row: int
    tokens: list[int]  # The target verifies these next: the last token made, and then drafts.
    made: list[int] = field(default_factory=list)
    accepted: list[int] = field(default_factory=list)  # It has an entry for each round that it ran.
    is_live: bool = False  # It takes part in this round.
    goes_on: bool = False  # It takes part in the next.
