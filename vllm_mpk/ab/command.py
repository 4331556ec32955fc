"""Runs the command: checks the flags, runs the experiment, restores the switch and reports."""

import asyncio
import json
import os
import signal
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from vllm_mpk.ab import terminal
from vllm_mpk.ab.errors import CannotRunError, SwitchFlippedError
from vllm_mpk.ab.experiment import Experiment, find_arms
from vllm_mpk.ab.page import render
from vllm_mpk.ab.plan import Plan, plan_from
from vllm_mpk.ab.prompts import Prompt, sampled, synthetic
from vllm_mpk.ab.report import Report, build_report
from vllm_mpk.ab.server import Address, Server, open_session
from vllm_mpk.ab.switch import Switch

COULD_NOT_RUN, MISSED = 1, 3  # argparse takes 2.
_JSON, _HTML = "report.json", "report.html"


def ab(flags: Namespace) -> int:
    try:
        if len(flags.url) > 2:
            raise CannotRunError("give --url once or twice")
        addresses = [Address.of(url, flags) for url in flags.url]
        plan = plan_from(flags)
        prompts = (
            sampled(flags.prompts, plan.max_prompts) if flags.prompts else synthetic(plan.input_len)
        )
        if flags.out:
            _prepare_folder(flags.out)
        return asyncio.run(_compare(addresses, plan, prompts, flags))
    except CannotRunError as error:
        terminal.tell(error)
        return COULD_NOT_RUN


async def _compare(
    addresses: list[Address], plan: Plan, prompts: Iterator[Prompt], flags: Namespace
) -> int:
    async with open_session() as session:
        servers = [Server(session, address) for address in addresses]
        arms = await find_arms(servers, flags.model, flags.allow_enable)
        progress = terminal.Progress(plan, [arm.name for arm in arms])
        experiment = Experiment(arms, plan, prompts, progress.on_stage, progress.on_round)
        try:
            stopped, status = await _run_until_stopped(experiment, progress)
        finally:
            unrestored = await _restore(arms[0].switch)
    if isinstance(unrestored, SwitchFlippedError):
        stopped = stopped or str(unrestored)
    if unrestored:
        status = status or COULD_NOT_RUN
    for message in dict.fromkeys(map(str, filter(None, (stopped, unrestored)))):
        terminal.tell(message)
    if not experiment.rounds:
        return status
    report = build_report(experiment, flags.prompts, flags.min_speedup, stopped)
    try:
        if flags.out:
            _write_reports(report, flags.out)
    finally:  # Neither a full disk nor a closed terminal may lose the other's copy.
        with suppress(OSError):
            terminal.show(report)
    if flags.out:
        terminal.tell(f"wrote report.json and report.html to {flags.out}")
    if not any(level["speedup"] for level in report["levels"]):
        return status or COULD_NOT_RUN
    return status or (MISSED if report["gate"] and not report["gate"]["passed"] else 0)


async def _run_until_stopped(
    experiment: Experiment, progress: terminal.Progress
) -> tuple[str | None, int]:
    """Returns why the experiment ended early, if it did, and the exit status for that.

    A signal cancels only the experiment's task, and the handlers stay in place, so a second one
    cannot interrupt restoring the switch or writing the reports.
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
        with suppress(OSError):  # After SIGHUP the terminal is gone.
            progress.bar.stop()
    return None, 0


async def _restore(switch: Switch | None) -> CannotRunError | None:
    try:
        if switch:
            await switch.restore()
    except CannotRunError as error:
        return error
    return None


def _prepare_folder(folder: Path) -> None:
    """This fails now, and not after minutes of load."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise CannotRunError(f"cannot use {folder} as a folder: {error.strerror}") from None
    for path in (folder / _JSON, folder / _HTML):
        if path.is_dir() or (path.exists() and not os.access(path, os.W_OK)):
            raise CannotRunError(f"cannot replace {path}")


def _write_reports(report: Report, folder: Path) -> None:
    try:
        (folder / _JSON).write_text(json.dumps(report, indent=2, allow_nan=False) + "\n")
        # JSON can carry half of a surrogate pair, which UTF-8 cannot.
        (folder / _HTML).write_text(render(report), encoding="utf-8", errors="replace")
    except OSError as error:
        raise CannotRunError(f"cannot write to {folder}: {error.strerror}") from None
