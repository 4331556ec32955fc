"""How much load a run sends."""

import math
from argparse import Namespace
from dataclasses import dataclass, replace

SHORTEST_OUTPUT = 4
FIRST_TRIES = 5  # A file may start with prompts that the server refuses.


@dataclass(frozen=True)
class Plan:
    concurrency: tuple[int, ...]
    input_len: int
    output_len: int
    rounds: int
    waves: int  # A turn sends this many times its concurrency in requests.
    budget_seconds: float = math.inf  # Rounds that would end after this are not started.
    deadline_seconds: float = math.inf  # Requests that are still in flight then are abandoned.
    fits_output: bool = False  # A probe may shorten the output to suit the budget.
    caps_output: bool = False  # `output_len` also limits requests that set their own length.

    @property
    def max_prompts(self) -> int:
        """Returns how many prompts the probes, the warm-ups and the rounds can use."""
        return 2 * FIRST_TRIES + sum(self.concurrency) * (2 + self.waves * (1 + self.rounds))


FULL = Plan((1, 4, 16, 32), input_len=128, output_len=128, rounds=8, waves=3)
QUICK = Plan(
    (1, 4),
    input_len=32,
    output_len=128,
    rounds=6,
    waves=1,
    budget_seconds=100,
    deadline_seconds=115,  # The rest of two minutes is for the switch and the report.
)


def plan_from(flags: Namespace) -> Plan:
    default = QUICK if flags.quick else FULL
    rounds = flags.rounds or default.rounds
    return replace(
        default,
        concurrency=tuple(sorted(set(flags.concurrency or default.concurrency))),
        input_len=flags.input_len or default.input_len,
        output_len=flags.output_len or default.output_len,
        rounds=rounds + rounds % 2,  # Each arm goes first equally often.
        fits_output=flags.quick and not flags.output_len,
        caps_output=flags.quick or bool(flags.output_len),
    )


def fitted(plan: Plan, seconds: float, first_token: float, later_token: float) -> Plan:
    """Shortens the output until the run takes `seconds`.

    The tokens' costs are in seconds, summed over both arms and every concurrency.
    """
    round_seconds = 0.85 * seconds / (plan.rounds + 1)  # This leaves a margin, and the warm-up.
    tokens = 1 + int((round_seconds - first_token) / max(later_token, 1e-6))
    return replace(plan, output_len=max(SHORTEST_OUTPUT, min(tokens, plan.output_len)))
