"""Prints progress on stderr, and the report on stdout."""

import io
import os
import sys
from collections import Counter
from contextlib import suppress

from rich import progress
from rich.console import Console
from rich.table import Table

from vllm_mpk.ab import summary
from vllm_mpk.ab.experiment import Round
from vllm_mpk.ab.plan import Plan, name_of
from vllm_mpk.ab.report import Report, round_entry

# These fit 80 columns.
_SHORTER = {"Concurrency": "Conc.", "Request rate": "Req/s", "Megakernel tokens": "Megakernel"}


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Ctrl-C also ends a `tee`. Rich would exit here, before the reports are written."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def _console(stderr: bool = False) -> Console:
    """Prints a server's words as they are. A log has no width that should fold a table."""
    plain = _Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not plain.is_terminal:
        plain.width = 140
    return plain


class Progress:
    """Draws a bar in a terminal, and prints a line for each round, which a log keeps too."""

    def __init__(self, plan: Plan, names: list[str]) -> None:
        self.bar = progress.Progress(
            progress.BarColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.description}"),
            console=_console(stderr=True),
            transient=True,
            refresh_per_second=1,  # Drawing holds the GIL, which delays the timing of chunks.
        )
        self._task = self.bar.add_task("", total=plan.rounds * len(plan.levels))
        self._plan, self._names = plan, names
        self._done = Counter[float]()

    def on_stage(self, stage: str) -> None:
        self.bar.update(self._task, description=stage)

    def on_round(self, round_: Round) -> None:
        self._done[round_.level] += 1
        tpots = ", ".join(
            f"{name} {ms:.2f} ms" if ms else f"{name} none"
            for name, ms in zip(self._names, round_entry(round_)["tpot_ms"], strict=True)
        )
        number = f"{self._done[round_.level]}/{self._plan.rounds}"
        level = name_of(self._plan.axis, round_.level).capitalize()
        self.bar.console.print(f"{level}, round {number}: TPOT {tpots}")
        self.bar.advance(self._task)


def tell(message: object) -> None:
    with suppress(OSError):  # After SIGHUP the terminal is gone.
        _console(stderr=True).print(f"vllm-mpk: {message}")


def show(report: Report) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # The locale may not be UTF-8.
    out = _console()
    out.print(summary.setting(report))
    for table in summary.tables(report):
        out.print(f"\n{table.title}", style="bold")
        out.print(_drawn(table), soft_wrap=False)
    out.print(f"\n{summary.ITL_NOTE}", style="dim")
    for note in report["notes"]:
        out.print(note, style="yellow")
    for problem in report["problems"]:
        out.print(problem, style="red")
    out.print(f"\n{summary.headline(report)}", style="bold")
    if gate := report["gate"]:
        out.print(summary.gate_line(gate), style="green" if gate["passed"] else "red")


def _drawn(table: summary.Table) -> Table:
    drawn = Table(box=None, padding=(0, 1, 0, 0), pad_edge=False)
    for column in table.columns:
        is_text = column in summary.TEXT_COLUMNS
        title = _SHORTER.get(column, column)
        drawn.add_column(title, justify="left" if is_text else "right", overflow="fold")
    for row in table.rows:
        drawn.add_row(*row)
    return drawn
