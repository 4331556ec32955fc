"""`vllm-mpk demo`: one prompt through real vLLM, with the task graph's size and the counters."""

import sys
from typing import Any

from rich.table import Table
from rich.text import Text

from vllm_mpk.cli.common import plain_console
from vllm_mpk.engines.vllm.environment import CPU_NOTICE, use_cpu_if_no_gpu, use_quiet_loopback


def demo(model: str, prompt: str, max_tokens: int) -> None:
    console = plain_console()
    use_quiet_loopback()
    console.print("[1/3] Importing vLLM")
    with console.status(""):
        if use_cpu_if_no_gpu():
            console.print(CPU_NOTICE, style="yellow")
        from vllm_mpk.engines.vllm.offline.demo_engine import DemoEngine
    try:
        console.print(f"[2/3] Loading {model} and compiling its decode step")
        with console.status(""):
            engine = DemoEngine(model)
        console.print("[3/3] Decoding\n")
        console.print(f"> {prompt}", style="bold")
        for text in engine.answer(prompt, max_tokens):
            console.print(text, end="")
    except (OSError, ValueError) as error:  # The model or the prompt cannot be used.
        sys.exit(f"vllm-mpk: {error}")
    console.print("\n")
    console.print(_summary(engine.status()))


def _summary(status: dict[str, Any]) -> Table:
    graph = "{operators:,} operators, {tasks:,} tasks, {events:,} events on {sms} SMs"
    stock = ", ".join(f"{count} {reason}" for reason, count in status["stock_steps"].items())
    table = Table.grid(padding=(0, 2))
    for name, value in {
        "Executor": status["backend"],
        "Task graph": graph.format(**status["program"]),
        "Compiled in": f"{status['program']['compile_seconds']} s",
        "Decoded": f"{status['tokens']} tokens in {status['launches']} launches",
        "Steps on stock": stock,
    }.items():
        table.add_row(Text(name, "bold"), Text(value))
    return table
