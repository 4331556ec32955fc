"""`vllm-mpk tune` searches the compiler's choices on this GPU, and stores the fastest."""

import sys
import time
from collections.abc import Sequence

import torch
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from vllm_mpk.cli.common import plain_console, require_gpu
from vllm_mpk.compiler.tuning import Tuning, untuned
from vllm_mpk.ir.graph import Graph
from vllm_mpk.measure.autotune import RejectedError, Trials, search
from vllm_mpk.measure.case import Case
from vllm_mpk.measure.precision import Precision
from vllm_mpk.measure.workload import random_graph
from vllm_mpk.runtime.tunings import load_tuning, store_tuning, tuning_path


def tune(model: str, precision: Precision, cases: Sequence[Case], seconds: float) -> None:
    require_gpu("tune")
    console = plain_console()
    console.print(f"Compiling {model} for the {torch.cuda.get_device_name()}")
    try:
        graph = random_graph(model, "cuda", precision)
        tune_graph(graph, Trials(graph, cases), seconds, console)
    except (OSError, ValueError, torch.OutOfMemoryError) as error:
        sys.exit(f"vllm-mpk: {error}")
    except KeyboardInterrupt:
        sys.exit("vllm-mpk: stopped. Any gain shown above is stored.")


def tune_graph(graph: Graph, trials: Trials, seconds: float, console: Console) -> None:
    """Each gain is stored at once, so neither Ctrl-C nor a candidate that traps can lose it."""
    best = default = untuned(graph)
    started, elapsed_before = time.monotonic(), 0.0

    def describe(tuning: Tuning) -> str:
        changes = tuning.changes_from(default).items()
        return ", ".join(f"{name}={value}" for name, value in changes) or "the defaults"

    with Progress(console=console, transient=True) as progress:
        bar = progress.add_task("Searching", total=seconds)
        for tuning, outcome, is_best in search(trials.relative_time, default, load_tuning(graph)):
            if isinstance(outcome, RejectedError):
                console.print(f"{describe(tuning)}: rejected, since {outcome}", style="yellow")
            else:
                console.print(f"{describe(tuning)}: {outcome - 1:+.1%}", style="bold" * is_best)
            if is_best:
                best = tuning
                store_tuning(graph, best)
            elapsed = time.monotonic() - started
            candidate_seconds, elapsed_before = elapsed - elapsed_before, elapsed
            if elapsed + candidate_seconds > seconds:
                console.print("Another candidate would not fit the budget.")
                break
            progress.update(bar, completed=elapsed)
    store_tuning(graph, best)  # The tuning that an earlier run stored may have lost.
    if best != default:
        console.print(_comparison(trials.times[best]))
    console.print(f"Stored {describe(best)} in {tuning_path(graph)}")


def _comparison(times: dict[Case, tuple[float, float]]) -> Table:
    table = Table("Batch x context", "Untuned, ms", "Tuned, ms", box=None)
    for case, pair in times.items():
        table.add_row(str(case), *(f"{ms:.3f}" for ms in pair))
    return table
