"""The order of a run. At each concurrency there is a warm-up, then rounds of one turn an arm."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from time import monotonic

from vllm_mpk.ab.arms import Arm
from vllm_mpk.ab.counters import Counts, count
from vllm_mpk.ab.errors import CannotRunError
from vllm_mpk.ab.load import Load, Reply, send_load
from vllm_mpk.ab.metrics import median_tpot
from vllm_mpk.ab.plan import SHORTEST_OUTPUT, Plan, fitted
from vllm_mpk.ab.prompts import Prompt

_FIRST_TRIES = 5  # a file may start with a prompt that the server refuses


@dataclass(frozen=True)
class Turn:
    replies: list[Reply]
    seconds: float
    counts: Counts | None  # None without the plugin


@dataclass(frozen=True)
class Round:
    concurrency: int
    first: int  # the arm that went first
    turns: list[Turn]  # in the arms' order


@dataclass(frozen=True)
class Failure:
    arm: str
    concurrency: int
    stage: str
    error: str
    place: str | None


@dataclass
class Experiment:
    """Results gather here as they come, so a run that is stopped keeps them."""

    arms: list[Arm]
    plan: Plan
    prompts: Iterator[Prompt]
    on_stage: Callable[[str], None]
    on_round: Callable[[Round], None]
    rounds: list[Round] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)

    async def run(self) -> None:
        deadline = monotonic() + (self.plan.seconds or math.inf)
        for arm in self.arms:
            await self._require_an_answer(arm)
        if self.plan.fits_output:
            await self._fit_output(deadline)
        for done, concurrency in enumerate(self.plan.concurrency):
            now = monotonic()
            if done and now > deadline:
                break
            share = (deadline - now) / (len(self.plan.concurrency) - done)
            await self._measure(concurrency, deadline=now + share)

    async def _require_an_answer(self, arm: Arm) -> None:
        for _ in range(_FIRST_TRIES):
            turn = await self._turn(arm, self._load(1, waves=1, output_len=2), "probe")
            if not (error := turn.replies[0].error):
                return
        raise CannotRunError(f"{arm.server.url} failed the first {_FIRST_TRIES} requests: {error}")

    async def _fit_output(self, deadline: float) -> None:
        first_token = later_token = 0.0
        for concurrency, arm in itertools.product(self.plan.concurrency, self.arms):
            turn = await self._turn(arm, self._load(concurrency, 1, SHORTEST_OUTPUT), "probe")
            tpot = median_tpot(turn.replies) or 0.0
            first_token += turn.seconds - tpot * (SHORTEST_OUTPUT - 1)
            later_token += tpot
        self.plan = fitted(self.plan, deadline - monotonic(), first_token, later_token)

    async def _measure(self, concurrency: int, deadline: float) -> None:
        # As long as a round, so the server's router has timed stock on every context in one.
        load = self._load(concurrency, self.plan.waves, self.plan.output_len)
        for arm in self.arms:
            errors = [reply.error for reply in (await self._turn(arm, load, "warm-up")).replies]
            if all(errors) and load.prompts[0].is_synthetic and not self.rounds:
                raise CannotRunError(f"{arm.server.url} failed every request: {errors[0]}")
        for _ in range(self.plan.rounds // 2):
            started = monotonic()
            await self._round(concurrency, first=0)
            await self._round(concurrency, first=1)
            now = monotonic()
            if now + (now - started) > deadline:
                break

    async def _round(self, concurrency: int, first: int) -> None:
        load = self._load(concurrency, self.plan.waves, self.plan.output_len)
        turns = {i: await self._turn(self.arms[i], load, "round") for i in (first, 1 - first)}
        self.rounds.append(Round(concurrency, first, [turns[0], turns[1]]))
        self.on_round(self.rounds[-1])

    async def _turn(self, arm: Arm, load: Load, stage: str) -> Turn:
        self.on_stage(f"Concurrency {load.concurrency}, {stage}: {arm.name}")
        before = await arm.take_over()
        replies, seconds = await send_load(arm.server, arm.model, load)
        self.failures += [
            Failure(arm.name, load.concurrency, stage, reply.error, reply.prompt.place)
            for reply in replies
            if reply.error
        ]
        after = await arm.status()
        if not (before and after):
            return Turn(replies, seconds, None)
        return Turn(
            replies, seconds, count(before, after, arm.is_enabled, replies, load.output_len)
        )

    def _load(self, concurrency: int, waves: int, output_len: int) -> Load:
        prompts = list(itertools.islice(self.prompts, concurrency * waves))
        return Load(prompts, concurrency, output_len)
