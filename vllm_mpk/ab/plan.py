"""How much load a run sends."""

from argparse import Namespace
from dataclasses import dataclass, replace

QUICK_SECONDS = 100  # of load, which leaves the rest of two minutes for a last round and the report
SHORTEST_OUTPUT = 4


@dataclass(frozen=True)
class Plan:
    concurrency: tuple[int, ...]
    input_len: int
    output_len: int
    rounds: int
    waves: int  # a turn sends this many times its concurrency in requests
    seconds: float | None = None  # a budget, which cuts rounds
    fits_output: bool = False  # whether a probe may shorten the output to suit the budget


FULL = Plan((1, 4, 16, 32), input_len=128, output_len=128, rounds=8, waves=3)
QUICK = Plan((1, 4), input_len=32, output_len=128, rounds=6, waves=1, seconds=QUICK_SECONDS)


def plan_from(flags: Namespace) -> Plan:
    default = QUICK if flags.quick else FULL
    rounds = flags.rounds or default.rounds
    return replace(
        default,
        concurrency=tuple(sorted(set(flags.concurrency or default.concurrency))),
        input_len=flags.input_len or default.input_len,
        output_len=flags.output_len or default.output_len,
        rounds=rounds + rounds % 2,  # each arm goes first equally often
        fits_output=flags.quick and not flags.output_len,
    )


def fitted(plan: Plan, seconds: float, first_token: float, later_token: float) -> Plan:
    """Shortens the output until the run takes `seconds`.

    The tokens' costs are in seconds, summed over both arms and every concurrency.
    """
    a_round = 0.85 * seconds / (plan.rounds + 1)  # with a margin, and the warm-up
    tokens = 1 + int((a_round - first_token) / max(later_token, 1e-6))
    return replace(plan, output_len=max(SHORTEST_OUTPUT, min(tokens, plan.output_len)))
