"""Compiles an operator graph to a verified program.

    graph ─passes/→ bytes (sections.py) ─verify/→ program.py

The passes hand each other the types of tasks.py, and tuning.py holds their free choices.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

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
from vllm_mpk.compiler.passes.splitting import split_attention
from vllm_mpk.compiler.program import Program
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.ir.graph import Graph
from vllm_mpk.targets import SM90
from vllm_mpk.targets.target import Target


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
    graph: Graph, sms: int, split: bool, tuning: Tuning, target: Target = SM90
) -> Program:
    """Both forms run any context. With `split`, long ones are spread over the SMs."""
    operators = add_sampler(carry_remainders(fuse(graph, tuning, target)), graph, sms)
    if tuning.polled:  # A counted event would delay a guess until the router's real choice.
        operators = prefetch_experts(operators)
    if graph.prefills:
        operators = store_before_attending(operators)
    if graph.adapters:
        operators = apply_adapters(operators, graph, sms, target)
    if split:
        operators = split_attention(operators, sms, tuning)
    arena = find_arena(operators, graph, tuning.polled)
    if arena.members:
        # The reset runs beside the last sampling operator, which leaves most SMs idle.
        ends_in_sampling = graph.logits.size and not graph.drafts
        operators.insert(-1 if ends_in_sampling else len(operators), reset_sentinels(arena))
    tasks = place(operators, sms)
    events = find_events(tasks, set(arena.members))
    workspace = allocate(tasks, events, arena, graph)
    return encode(graph, operators, tasks, events, workspace, sms, tuning, target)


def compile_programs(
    graph: Graph, sms: int, tuning: Tuning, target: Target = SM90
) -> list[Program]:
    """Returns the program for short contexts, and then any for long contexts."""
    forms = (False, True) if graph.max_context > tuning.split_from else (False,)
    if graph.prefills:  # Such steps are few, so they get the fewest kernels and the least memory.
        forms, tuning = forms[-1:], replace(tuning, polled=False)
    return [compile_program(graph, sms, split, tuning, target) for split in forms]
