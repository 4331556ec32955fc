"""Compiles an operator graph to a verified program.

    graph ─passes/→ bytes (sections.py) ─verify/→ program.py

The passes hand each other the types of tasks.py, and tuning.py holds their free choices.
"""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from vllm_mpk import _C
from vllm_mpk.compiler.passes.adapters import apply_adapters
from vllm_mpk.compiler.passes.buffers import allocate
from vllm_mpk.compiler.passes.encoding import encode
from vllm_mpk.compiler.passes.events import find_events
from vllm_mpk.compiler.passes.expert_prefetch import prefetch_experts
from vllm_mpk.compiler.passes.fusion import fuse
from vllm_mpk.compiler.passes.placement import place
from vllm_mpk.compiler.passes.polling import find_arena, reset_sentinels
from vllm_mpk.compiler.passes.prefill import store_before_attending
from vllm_mpk.compiler.passes.residuals import carry_remainders
from vllm_mpk.compiler.passes.sampler import add_sampler
from vllm_mpk.compiler.passes.splitting import spans_of, split_attention
from vllm_mpk.compiler.passes.widening import WIDE_FROM, buffer_rows, widen
from vllm_mpk.compiler.program import Program
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.graph import Graph
from vllm_mpk.targets import SM90
from vllm_mpk.targets.target import Target

logger = logging.getLogger(__name__)


@contextmanager
def _without_cycle_collection() -> Iterator[None]:
    """The passes make several objects a task, and reference counts free them. Python's collector
    would search those, and all of an engine's own, for over a third of the compile time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_cycle_collection()
def compile_program(
    graph: Graph,
    sms: int,
    split: bool,
    tuning: Tuning,
    target: Target = SM90,
    is_wide: bool = False,
) -> Program:
    """Both forms run any context. With `split`, long ones are spread over the SMs."""
    if is_wide:  # TMA cannot poll, and polled buffers of so many rows would be too large.
        tuning = replace(tuning, polled=False, fused_norms=False)
    operators = add_sampler(carry_remainders(fuse(graph, tuning, target)), graph, sms)
    # A counted event would delay a guess until the router's real choice.
    if tuning.expert_prefetch and tuning.polled:
        operators = prefetch_experts(operators)
    if graph.prefills:
        operators = store_before_attending(operators)
    if graph.adapters:
        operators = apply_adapters(operators, graph, sms, target)
    if split:
        operators = split_attention(operators, sms, tuning.max_splits, spans_of(tuning, is_wide))
    rows = _C.MAX_ROWS if graph.max_rows > _C.MAX_ROWS // 2 else _C.MAX_ROWS // 2
    if is_wide:
        operators = widen(operators, sms)
        rows = buffer_rows(operators, min(graph.max_rows, target.wide_rows))
    arena = find_arena(operators, graph, tuning.polled)
    if arena.members:
        # The reset runs beside the last sampling operator, which leaves most SMs idle.
        ends_in_sampling = graph.logits.size and not graph.drafts
        operators.insert(-1 if ends_in_sampling else len(operators), reset_sentinels(arena))
    tasks = place(operators, sms, row_parts=rows // _C.WORKER_WARPS if is_wide else 1)
    events = find_events(tasks, set(arena.members))
    workspace = allocate(tasks, events, arena, graph, rows)
    return encode(graph, operators, tasks, events, workspace, sms, tuning, target, is_wide)


def compile_programs(
    graph: Graph, sms: int, tuning: Tuning, target: Target = SM90
) -> list[Program]:
    """Returns the programs for few rows, and then any for wide steps."""
    wide = []
    if graph.takes_wide_steps and min(graph.max_rows, target.wide_rows) >= WIDE_FROM:
        try:
            wide = _compile_forms(graph, sms, tuning, target, is_wide=True)
            if graph.prefills:  # Its one kernel takes few rows too.
                return wide
            graph = replace(graph, max_rows=WIDE_FROM - 1)
        except UnsupportedError as cause:
            logger.info("Steps have at most %d tokens: %s.", _C.MAX_ROWS, cause)
    return _compile_forms(graph, sms, tuning, target, is_wide=False) + wide


def _compile_forms(
    graph: Graph, sms: int, tuning: Tuning, target: Target, is_wide: bool
) -> list[Program]:
    """Returns the program for short contexts, and then any for long contexts."""
    is_long = graph.max_context > spans_of(tuning, is_wide).split_from
    forms = (False, True) if is_long else (False,)
    if graph.prefills:  # Such steps are few, so they get the fewest kernels and the least memory.
        forms, tuning = forms[-1:], replace(tuning, polled=False)
    return [compile_program(graph, sms, split, tuning, target, is_wide) for split in forms]
