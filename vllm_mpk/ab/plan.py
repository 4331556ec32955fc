"""How much load a run sends."""

import math
from argparse import Namespace
from dataclasses import dataclass, replace
from typing import Any

from vllm_mpk.ab.errors import CannotRunError

SHORTEST_OUTPUT = 4
FIRST_TRIES = 5  # A file may start with prompts that the server refuses.
MOST_ARRIVALS = 100_000  # The prompts and replies of a turn are all held in memory.
CONCURRENCY, RATE = "concurrency", "request_rate"  # A run's levels are values of one of these.


@dataclass(frozen=True)
class Plan:
    levels: tuple[Any, ...]
    input_len: int
    output_len: int
    rounds: int
    waves: int  # A turn sends this many times its concurrency in requests.
    turn_seconds: float  # At a rate, a turn's requests arrive over this time.
    axis: str = CONCURRENCY
    budget_seconds: float = math.inf  # Rounds that would end after this are not started.
    deadline_seconds: float = math.inf  # Requests that are still in flight then are abandoned.
    fits_output: bool = False  # A probe may shorten the output to suit the budget.
    caps_output: bool = False  # `output_len` also limits requests that set their own length.

    def turn_requests(self, level: Any) -> int:
        return math.ceil(level * self.turn_seconds) if self.axis == RATE else level * self.waves

    @property
    def max_prompts(self) -> int:
        """Returns how many prompts the probes, the warm-ups and the rounds can use."""
        probes = 2 * sum(self.levels) if self.axis == CONCURRENCY else 0
        return (
            2 * FIRST_TRIES + sum(map(self.turn_requests, self.levels)) * (1 + self.rounds) + probes
        )


FULL = Plan((1, 4, 16, 32), input_len=128, output_len=128, rounds=8, waves=3, turn_seconds=10)
QUICK = Plan(
    (1, 4),
    input_len=32,
    output_len=128,
    rounds=6,
    waves=1,
    turn_seconds=3,
    budget_seconds=100,
    deadline_seconds=115,  # The rest of two minutes is for the switch and the report.
)


def plan_from(flags: Namespace) -> Plan:
    default = QUICK if flags.quick else FULL
    rounds = flags.rounds or default.rounds
    if flags.turn_seconds and not flags.request_rate:
        raise CannotRunError("--turn-seconds needs --request-rate")
    turn_seconds = flags.turn_seconds or default.turn_seconds
    if max(flags.request_rate or [0]) * turn_seconds > MOST_ARRIVALS:
        raise CannotRunError(f"at that rate, a turn would have over {MOST_ARRIVALS:,} requests")
    return replace(
        default,
        axis=RATE if flags.request_rate else CONCURRENCY,
        levels=tuple(sorted(set(flags.request_rate or flags.concurrency or default.levels))),
        turn_seconds=turn_seconds,
        input_len=flags.input_len or default.input_len,
        output_len=flags.output_len or default.output_len,
        rounds=rounds + rounds % 2,  # Each arm goes first equally often.
        fits_output=flags.quick and not (flags.output_len or flags.request_rate),
        caps_output=flags.quick or bool(flags.output_len),
    )


def name_of(axis: str, *levels: float) -> str:
    """Returns words such as "concurrency 1, 4 and 16", or without levels the axis's name."""
    *others, last = [f"{level:g}" for level in levels] or [""]
    listed = " and ".join(filter(None, (", ".join(others), last)))
    return f"{axis.replace('_', ' ')} {listed}".strip()


def fitted(plan: Plan, seconds: float, first_token: float, later_token: float) -> Plan:
    """Shortens the output until the run takes `seconds`.

    The tokens' costs are in seconds, summed over both arms and every concurrency.
    """
    round_seconds = 0.85 * seconds / (plan.rounds + 1)  # This leaves a margin, and the warm-up.
    tokens = 1 + int((round_seconds - first_token) / max(later_token, 1e-6))
    return replace(plan, output_len=max(SHORTEST_OUTPUT, min(tokens, plan.output_len)))
