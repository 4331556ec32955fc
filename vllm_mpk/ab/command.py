"""A run from start to end: checks, the experiment, the switch's return, reports, exit status."""

import asyncio
import os
import signal
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress

from vllm_mpk.ab import files, terminal
from vllm_mpk.ab.address import Address
from vllm_mpk.ab.arms import find_arms, restore
from vllm_mpk.ab.errors import CannotRunError
from vllm_mpk.ab.experiment import Experiment
from vllm_mpk.ab.plan import Plan, plan_from
from vllm_mpk.ab.prompts import Prompt, read_prompts, shuffled, synthetic
from vllm_mpk.ab.report import build_report
from vllm_mpk.ab.server import Server, open_session

COULD_NOT_RUN, MISSED = 1, 3  # argparse takes 2


def ab(flags: Namespace) -> int:
    try:
        if len(flags.url) > 2:
            raise CannotRunError("give --url once or twice")
        key = os.environ.get("OPENAI_API_KEY") if flags.api_key is None else flags.api_key
        addresses = [Address.parse(url, key) for url in flags.url]
        plan = plan_from(flags)
        prompts = (
            shuffled(read_prompts(flags.prompts)) if flags.prompts else synthetic(plan.input_len)
        )
        if flags.out:
            files.prepare(flags.out)
        return asyncio.run(_compare(addresses, plan, prompts, flags))
    except CannotRunError as error:
        terminal.tell(error)
        return COULD_NOT_RUN


async def _compare(
    addresses: list[Address], plan: Plan, prompts: Iterator[Prompt], flags: Namespace
) -> int:
    async with open_session() as session:
        arms = await find_arms([Server(session, address) for address in addresses], flags.model)
        progress = terminal.Progress(plan, [arm.name for arm in arms])
        experiment = Experiment(arms, plan, prompts, progress.on_stage, progress.on_round)
        try:
            stopped, status = await _run_until_stopped(experiment, progress)
        finally:
            if advice := await restore(arms[0]):
                terminal.tell(advice)
    if stopped:
        terminal.tell(stopped)
    if not experiment.rounds:
        return status
    report = build_report(experiment, flags.prompts, flags.min_speedup, stopped)
    try:
        if flags.out:
            files.write(report, flags.out)
    finally:  # neither a full disk nor a closed terminal may lose the other's copy
        with suppress(OSError):
            terminal.show(report)
    if flags.out:
        terminal.tell(f"wrote report.json and report.html to {flags.out}")
    if advice or not any(level["speedup"] for level in report["levels"]):
        return status or COULD_NOT_RUN
    return status or (MISSED if report["gate"] and not report["gate"]["passed"] else 0)


async def _run_until_stopped(
    experiment: Experiment, progress: terminal.Progress
) -> tuple[str | None, int]:
    """Why the experiment ended early, if it did, and the exit status for that.

    A signal cancels only the experiment's task, and the handlers stay in place, so a second one
    cannot interrupt the switch's return or the reports.
    """
    task, received = asyncio.create_task(experiment.run()), []

    def stop(number: signal.Signals) -> None:
        received.append(number)
        task.cancel()

    is_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    for number in (signal.SIGINT, signal.SIGTERM, *([] if is_nohup else [signal.SIGHUP])):
        asyncio.get_running_loop().add_signal_handler(number, stop, number)
    progress.bar.start()
    try:
        await task
    except asyncio.CancelledError:
        return f"stopped by {received[0].name}.", 128 + received[0]
    except CannotRunError as error:
        return str(error), COULD_NOT_RUN
    finally:
        with suppress(OSError):  # after SIGHUP the terminal is gone
            progress.bar.stop()
    return None, 0
