"""Heads that a projection interleaves with other columns. Attention reads them where they are."""

from typing import Any

from vllm_mpk.ir.builder import Builder
from vllm_mpk.ir.graph import Columns, Node
from vllm_mpk.ir.values import TOKENS, Elements, Runs, locate, locate_runs, shape_of


class Gather(Node):
    """The runs, side by side. It has no body of its own."""

    runs: Runs


def gathered(builder: Builder, value: Any) -> Any:
    """If the value's last axis has evenly spaced runs, returns a node that joins them."""
    shape = shape_of(value)
    if not shape or locate(value):
        return value
    if not (runs := locate_runs(value, shape[:-1].numel() // TOKENS)):
        return value
    return Elements.of(builder.add_once(runs, Gather(runs.count * runs.size, runs)), shape)


def peel_gather(x: Columns, size: int) -> tuple[Columns, int]:
    """Returns the columns that hold these heads, and how far apart the heads are in them."""
    if isinstance(x.node, Gather) and x.is_whole and x.node.runs.size == size:
        return x.node.runs.columns, x.node.runs.pitch
    return x, size
