"""Writes the compiler's result in the layout of csrc/program.h."""

from collections.abc import Hashable, Iterable
from dataclasses import astuple
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from vllm_mpk import _C
from vllm_mpk.compiler.passes.buffers import Workspace
from vllm_mpk.compiler.passes.events import Events
from vllm_mpk.compiler.program import Program
from vllm_mpk.compiler.sections import Result, Sections, Variant, operator_dtype
from vllm_mpk.compiler.tasks import Pool, Task
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.ir.graph import Columns, Graph, Node, Weight
from vllm_mpk.ops.body import Operator
from vllm_mpk.targets.target import Target

Key = TypeVar("Key", bound=Hashable)


def encode(
    graph: Graph,
    operators: list[Operator],
    tasks: list[Task],
    events: Events,
    workspace: Workspace,
    sms: int,
    tuning: Tuning,
    target: Target,
    is_wide: bool,
) -> Program:
    """Making the `Program` verifies it."""
    buffer_ids = _number(workspace.buffers)
    external_ids = _number(
        operand.name
        for operator in operators
        for operand in operator.operands.values()
        if not isinstance(operand, Columns)
    )
    variant_ids = _number(map(_variant, operators))
    identities = {op: (i, variant_ids[_variant(op)]) for i, op in enumerate(operators)}
    # Counted events get the lowest numbers, so the kernel keeps counters for those alone.
    event_ids = _number(sorted(range(len(events.producers)), key=events.polled.__contains__))
    counted_events = len(event_ids) - len(events.polled)
    pool_ids = _number(filter(None, (task.pool for task in tasks)))
    task_table, signals = _encode_tasks(tasks, events, event_ids, identities, pool_ids)
    queue_lengths = np.bincount([task.sm for task in tasks], minlength=sms)
    slots = max(len(operator.body.operands) for operator in operators)

    header = np.zeros(1, _C.HEADER)
    for field, value in {
        "magic": _C.MAGIC,
        "workspace_bytes": workspace.size,
        "rows": workspace.rows,
        "sms": sms,
        "bodies": len(variant_ids),
        "externals": len(external_ids),
        "buffers": len(buffer_ids),
        "operators": len(operators),
        "operand_slots": slots,
        "tasks": len(tasks),
        "events": len(events.producers),
        "signals": len(signals),
        "pools": len(pool_ids),
        "end_event": counted_events - 1,
        "counted_events": counted_events,
    }.items():
        header[field] = value
    sections = Sections(
        header,
        _table(
            _C.BUFFER, "offset pitch width element_bytes", map(astuple, workspace.buffers.values())
        ),
        _encode_operators(operators, slots, buffer_ids, external_ids),
        task_table,
        np.cumsum([0, *queue_lengths], dtype=np.uint32),
        np.array(signals, np.uint32),
    )
    logits, hidden, residual, *named = (
        Result(buffer_ids[x.node], x.start, x.size) for x in graph.results
    )
    return Program(
        code=sections.to_bytes(),
        variants=tuple(variant_ids),
        externals=tuple(external_ids),
        logits=logits,
        hidden=hidden,
        residual=residual,
        named=dict(zip(graph.named, named, strict=True)),
        max_rows=min(graph.max_rows, workspace.rows if is_wide else _C.MAX_ROWS),
        is_wide=is_wide,
        max_queries=graph.max_queries,
        drafts=graph.drafts,
        prefills=graph.prefills,
        dtype=graph.dtype,
        tuning=tuning,
        target=target,
        rank=graph.rank,
    )


def _number(keys: Iterable[Key]) -> dict[Key, int]:
    return {key: index for index, key in enumerate(dict.fromkeys(keys))}


def _variant(operator: Operator) -> Variant:
    return Variant(operator.body, frozenset(operator.operands))


def _table(
    dtype: np.dtype[np.void], fields: str, rows: Iterable[tuple[object, ...]]
) -> NDArray[np.void]:
    """Fills fields by name, so that only program.h knows their order."""
    values = list(rows)
    table = np.zeros(len(values), dtype)
    table[fields.split()][:] = values
    return table


def _encode_operators(
    operators: list[Operator], slots: int, buffer_ids: dict[Node, int], external_ids: dict[str, int]
) -> NDArray[np.void]:
    def encode_operand(operator: Operator, slot: int) -> tuple[int, int, int, int]:
        names = operator.body.operands
        match operator.operands.get(names[slot]) if slot < len(names) else None:
            case None:
                return _C.NONE, _C.NONE, 0, 0
            case Columns(node, start, size):
                return buffer_ids[node], _C.NONE, start, size
            case Weight(name, start, size):
                return _C.NONE, external_ids[name], start, size
            case cache:  # The operand is the whole tensor, whose size is not known yet.
                return _C.NONE, external_ids[cache.name], 0, _C.NONE

    rows = (encode_operand(op, slot) for op in operators for slot in range(slots))
    operands = _table(_C.OPERAND, "buffer external start size", rows)
    return operands.view(operator_dtype(slots))


def _encode_tasks(
    tasks: list[Task],
    events: Events,
    event_ids: dict[int, int],
    identities: dict[Operator, tuple[int, int]],
    pool_ids: dict[Pool, int],
) -> tuple[NDArray[np.void], list[int]]:
    signalled: list[list[int]] = [[] for _ in tasks]
    for event, number in event_ids.items():
        for producer in events.producers[event]:
            signalled[producer].append(number)

    rows = []
    signals: list[int] = []
    for index in sorted(range(len(tasks)), key=lambda index: tasks[index].sm):
        task, awaited = tasks[index], events.waits[index]
        wait = (
            (_C.NONE, 0)
            if awaited is None
            else (event_ids[awaited], len(events.producers[awaited]))
        )
        sent = len(signals), len(signalled[index])
        pool = pool_ids[task.pool] if task.pool else _C.NONE
        work = task.tile, task.operator.body.arguments(), *identities[task.operator]
        rows.append((*work, *wait, *sent, pool))
        signals += signalled[index]
    fields = "tile arguments op body wait_event wait_count first_signal signal_count pool"
    return _table(_C.TASK, fields, rows), signals
