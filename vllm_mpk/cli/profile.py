"""`vllm-mpk profile` shows where the time of one decode step goes."""

import sys
from dataclasses import replace
from pathlib import Path

import torch
from rich.table import Table
from rich.text import Text

from vllm_mpk.cli.common import plain_console, require_gpu
from vllm_mpk.compiler.passes.widening import WIDE_FROM
from vllm_mpk.measure.case import Case
from vllm_mpk.measure.precision import Precision
from vllm_mpk.measure.timeline import Share, Timeline, write_picture, write_trace
from vllm_mpk.measure.timing import bandwidth_bytes_per_ms, median_ms
from vllm_mpk.measure.workload import random_context, random_graph
from vllm_mpk.runtime.cuda import CudaExecutor
from vllm_mpk.runtime.decoder import Decoder


def profile(model: str, precision: Precision, case: Case, folder: Path) -> None:
    require_gpu("profile")
    console = plain_console()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with console.status(Text(f"Compiling {model}")):
            graph = random_graph(model, "cuda", precision)
            decoder = Decoder(replace(graph, takes_wide_steps=case.rows >= WIDE_FROM))
        bandwidth = bandwidth_bytes_per_ms()
        context = random_context(decoder.graph, case)
        context.bind(decoder)
        executor = decoder.executor(case.rows, case.longest)
    except (OSError, ValueError, torch.OutOfMemoryError) as error:
        sys.exit(f"vllm-mpk: {error}")
    assert isinstance(executor, CudaExecutor)
    step_ms = median_ms(lambda: executor.step(case.rows))
    experts = executor.experts_read // executor.iterations
    with console.status("Compiling the traced kernel"):
        timeline = Timeline.of(executor.program, executor.trace(case.rows))

    write_trace(timeline, folder / "trace.json")
    write_picture(timeline, folder / "timeline.png")
    console.print(f"{model} on {torch.cuda.get_device_name()}, {case} tokens of context")
    shares = timeline.shares(context.kv_bytes, bandwidth / 1e3, experts, context.state_bytes)
    console.print(breakdown(shares))
    if layers := len(decoder.graph.mixtures):
        console.print(f"The rows chose {experts / layers:.1f} distinct experts a layer.")
    console.print(f"A step takes {step_ms * 1e3:.0f} µs, and {timeline.end.max():.0f} when traced.")
    console.print(f"Wrote trace.json, for Perfetto, and timeline.png to {folder}")


def breakdown(shares: dict[str, Share]) -> Table:
    table = Table("Operator, µs", box=None)
    for title in ("Streaming", "Dependency wait", "Data wait", "Total", "Floor"):
        table.add_column(title, justify="right")
    total = Share._make(map(sum, zip(*shares.values(), strict=True)))
    for name, (*parts, floor) in {**shares, "all": total}.items():
        table.add_row(Text(name), *(f"{time:.1f}" for time in (*parts, sum(parts), floor)))
    return table
