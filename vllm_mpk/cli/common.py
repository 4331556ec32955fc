"""What the commands share."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text


def plain_console() -> Console:
    """Prompts, answers and names are printed as they are."""
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def print_rows(rows: Mapping[str, Sequence[str]]) -> None:
    """Prints each name beside its lines. A name without any is left out."""
    table = Table.grid(padding=(0, 2))
    for name, lines in rows.items():
        if text := "\n".join(filter(None, lines)):
            table.add_row(Text(name, "bold"), Text(text, overflow="fold"))
    plain_console().print(table, soft_wrap=False)


def describe_lora(lora: Mapping[str, Any]) -> str:
    if cause := lora["declined"]:
        return f"steps with adapters run on stock: {cause}"
    return f"steps with adapters run on the megakernel, up to {lora['max_tokens']} requests"


def describe_speculation(speculation: Mapping[str, Any]) -> str:
    cause = speculation["verification_only"]
    gets = f"verification only, as {cause}" if cause else "whole rounds"
    return f"{speculation['method']}, {speculation['drafts']} drafts: {gets}"


def require_gpu(command: str) -> None:
    import torch  # This is slow, and the demo prints its first line before it.

    if not torch.cuda.is_available():
        sys.exit(
            f"vllm-mpk: {command} times the megakernel, so it needs a GPU, and none was found."
        )
