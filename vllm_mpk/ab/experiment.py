"""The order of a run. Each level has a warm-up, then rounds in which each arm has a turn."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from time import monotonic

from vllm_mpk import _C
from vllm_mpk.ab.errors import CannotRunError
from vllm_mpk.ab.load import Load, Reply, poisson_arrivals, send_load
from vllm_mpk.ab.plan import FIRST_TRIES, RATE, SHORTEST_OUTPUT, Plan, fitted, name_of
from vllm_mpk.ab.prompts import Prompt
from vllm_mpk.ab.server import Models, Server, Status
from vllm_mpk.ab.stats import median_tpot
from vllm_mpk.ab.switch import Switch

STALL_SECONDS = 600  # A busy server may queue a request for minutes.
_STALL_SECONDS_AT_DEADLINE = 10
_WATCHDOG_SECONDS = 0.1
# After an early stop, the server still decodes the rest of a burst, and one already scheduled.
_OVERRUN = 2 * _C.MAX_BURST


@dataclass(frozen=True)
class Arm:
    """One side of the comparison: a server as it is, or a server with its switch off or on."""

    name: str
    server: Server
    models: Models
    switch: Switch | None  # This is None without the plugin.
    flips_to: bool | None = None  # None leaves the switch alone.

    async def begin_turn(self) -> Status | None:
        if self.switch and self.flips_to is not None:
            return await self.switch.flip(self.flips_to)
        return await self.status()

    async def status(self) -> Status | None:
        return await self.switch.check() if self.switch else None


async def find_arms(servers: list[Server], model: str | None, may_enable: bool) -> list[Arm]:
    """Returns the baseline, then the candidate. It changes nothing on a server."""
    found = []
    for server in servers:
        models, status = await server.models(model), await server.status()
        found.append((server, models, Switch(server, status) if status else None))
    if len(found) == 2:
        return [Arm("baseline", *found[0]), Arm("candidate", *found[1])]
    server, _, switch = found[0]
    if switch is None:
        raise CannotRunError(
            f"{server.url} has no megakernel switch. Start it with --executor mpk, "
            "or give a second --url."
        )
    switch.require_borrowable(may_enable)
    return [Arm("stock", *found[0], flips_to=False), Arm("megakernel", *found[0], flips_to=True)]


@dataclass(frozen=True)
class TokenCounts:
    """The decode tokens of one turn, by the server's counters."""

    megakernel: int
    fallbacks: dict[str, int]  # These ran on stock, and are keyed by the reason.
    foreign: int  # At least this many were for other clients.

    @classmethod
    def between(cls, before: Status, after: Status, replies: list[Reply]) -> "TokenCounts":
        megakernel = after["tokens"] - before["tokens"]
        fallbacks = Counter[str](after["fallbacks"]) - Counter[str](before["fallbacks"])
        ours = sum(
            x.max_tokens if x.error else min(x.max_tokens, x.tokens + _OVERRUN * x.prompt.choices)
            for x in replies
        )
        return cls(megakernel, dict(fallbacks), max(0, megakernel + fallbacks.total() - ours))


@dataclass(frozen=True)
class Turn:
    replies: list[Reply]
    seconds: float
    counts: TokenCounts | None  # This is None without the plugin.


@dataclass(frozen=True)
class Round:
    level: float
    first: int  # This is the index of the arm that went first.
    turns: list[Turn]  # They are in the arms' order.


@dataclass(frozen=True)
class Failure:
    arm: str
    level: float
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
    _in_flight: set[Reply] = field(default_factory=set)

    async def run(self) -> None:
        tasks = [asyncio.create_task(job) for job in (self._watchdog(), self._run_plan())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _watchdog(self) -> None:
        """Returns at the deadline, and raises if a stream stalls.

        A socket's time-out would not do, because a proxy's keep-alives reset it. For the same
        reason, chunks beyond the number of tokens that were asked for are not progress.
        """
        deadline = monotonic() + self.plan.deadline_seconds
        since: dict[tuple[Reply, int], float] = {}  # A reply has had this many chunks since then.
        while True:
            await asyncio.sleep(_WATCHDOG_SECONDS)
            now = monotonic()
            states = ((x, min(len(x.arrivals), x.max_tokens)) for x in self._in_flight)
            since = {state: since.get(state, now) for state in states}
            silence = now - min(since.values(), default=now)
            if silence > (_STALL_SECONDS_AT_DEADLINE if now > deadline else STALL_SECONDS):
                raise CannotRunError(f"a stream stalled: it gave no token for {silence:.0f} s.")
            if now > deadline:
                break
        if self.rounds and self.rounds[-1].first == 0:  # Each arm must go first equally often.
            self.rounds.pop()
        if not self.rounds:
            raise CannotRunError("--quick ran out of time before two rounds were done.")

    async def _run_plan(self) -> None:
        budget_end = monotonic() + self.plan.budget_seconds
        for arm in self.arms:
            await self._require_an_answer(arm)
        if self.plan.fits_output:
            await self._fit_output(budget_end)
        for done, level in enumerate(self.plan.levels):
            now = monotonic()
            if done and now > budget_end:
                break
            share = (budget_end - now) / (len(self.plan.levels) - done)
            await self._measure(level, budget_end=now + share)
        for arm in self.arms:  # A flip also counts on the server that did not have the last turn.
            await arm.status()

    async def _require_an_answer(self, arm: Arm) -> None:
        level = self.plan.levels[0] if self.plan.axis == RATE else 1
        for _ in range(FIRST_TRIES):
            turn = await self._turn(arm, self._probe_load(1, output_len=2), "probe", level)
            if not (error := turn.replies[0].error):
                return
        raise CannotRunError(f"{arm.server.url} failed the first {FIRST_TRIES} requests: {error}")

    async def _fit_output(self, budget_end: float) -> None:
        first_token = later_token = 0.0
        for concurrency, arm in itertools.product(self.plan.levels, self.arms):
            load = self._probe_load(concurrency, SHORTEST_OUTPUT)
            turn = await self._turn(arm, load, "probe", concurrency)
            tpot = median_tpot(turn.replies) or 0.0
            first_token += turn.seconds - tpot * (SHORTEST_OUTPUT - 1)
            later_token += tpot
        self.plan = fitted(self.plan, budget_end - monotonic(), first_token, later_token)

    async def _measure(self, level: float, budget_end: float) -> None:
        # The warm-up is as long as a round, so the server has met every shape that one holds.
        load = self._round_load(level)
        for arm in self.arms:
            turn = await self._turn(arm, load, "warm-up", level)
            errors = [reply.error for reply in turn.replies]
            if all(errors) and load.prompts[0].is_synthetic and not self.rounds:
                raise CannotRunError(f"{arm.server.url} failed every request: {errors[0]}")
        for _ in range(self.plan.rounds // 2):
            started = monotonic()
            await self._round(level, first=0)
            await self._round(level, first=1)
            now = monotonic()
            if now + (now - started) > budget_end:
                break

    async def _round(self, level: float, first: int) -> None:
        load, order = self._round_load(level), (first, 1 - first)
        turns = {i: await self._turn(self.arms[i], load, "round", level) for i in order}
        self.rounds.append(Round(level, first, [turns[0], turns[1]]))
        self.on_round(self.rounds[-1])

    async def _turn(self, arm: Arm, load: Load, stage: str, level: float) -> Turn:
        self.on_stage(f"{name_of(self.plan.axis, level).capitalize()}, {stage}: {arm.name}")
        before = await arm.begin_turn()
        replies, seconds = await send_load(arm.server, arm.models, load, self._in_flight)
        self.failures += [
            Failure(arm.name, level, stage, reply.error, reply.prompt.place)
            for reply in replies
            if reply.error
        ]
        after = await arm.status()
        counts = TokenCounts.between(before, after, replies) if before and after else None
        return Turn(replies, seconds, counts)

    def _probe_load(self, concurrency: int, output_len: int) -> Load:
        prompts = list(itertools.islice(self.prompts, concurrency))
        return Load(prompts, concurrency, output_len, caps_output=True)

    def _round_load(self, level: float) -> Load:
        """At a rate, no request waits for another, so a queue shows in the server's latency."""
        plan, count = self.plan, self.plan.turn_requests(level)
        prompts = list(itertools.islice(self.prompts, count))
        if plan.axis == RATE:
            delays = poisson_arrivals(count, level, seed=len(self.rounds))
            return Load(prompts, count, plan.output_len, plan.caps_output, delays)
        return Load(prompts, int(level), plan.output_len, plan.caps_output)
