"""Works out, from a program's bytes alone, what each of its tasks reads and writes."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from vllm_mpk import _C
from vllm_mpk.compiler.sections import Sections, Variant
from vllm_mpk.ops.body import Body, Regions, Tile

TileKey = tuple[int, int, int, int]  # A tile has an operator, a begin, an end and so many parts.


class Region(NamedTuple):
    """Columns [begin, end) of a buffer."""

    buffer: int
    begin: int
    end: int


class Access(NamedTuple):
    """A task, with the regions that it reads and writes by the names of their operands."""

    task: int
    sm: int
    op: int
    body: Body
    tile: Tile
    pool: int
    wait: int
    signals: tuple[int, ...]
    reads: dict[str, Region]
    writes: dict[str, Region]

    @property
    def whole_tile(self) -> TileKey:
        """All the parts of a tile have the same key."""
        begin, end, _, parts = self.tile
        return self.op, begin, end, parts


def invalid(flaw: str) -> ValueError:
    return ValueError(f"invalid program: {flaw}")


def require(holds: object, flaw: str) -> None:
    if not holds:
        raise invalid(flaw)


def decode(sections: Sections, variants: Sequence[Variant]) -> list[Access]:
    """Returns the tasks in a topological order. `_C.verify` has shown that there is one."""
    require(sections.header["bodies"][0] == len(variants), "its bodies are not the kernel's")
    most_operands = max(len(variant.body.operands) for variant in variants)
    require(sections.header["operand_slots"][0] == most_operands, "its slots are not the kernel's")
    slots = sections.operators["operands"][["buffer", "external", "start", "size"]].tolist()
    signals = tuple(sections.signals.tolist())
    fields = [
        "op",
        "body",
        "tile",
        "pool",
        "arguments",
        "wait_event",
        "first_signal",
        "signal_count",
    ]
    tasks = sections.tasks[fields]
    arguments = np.array([x.body.arguments() for x in variants], _C.TASK["arguments"]).tolist()

    @cache
    def activations(op: int, variant: int) -> dict[str, Region]:
        body, expected = variants[variant]
        operands = dict(zip(body.operands, slots[op], strict=False))
        present = {name for name, x in operands.items() if x[:2] != (_C.NONE, _C.NONE)}
        require(present == expected, f"operator {op} does not have its body's operands")
        return {
            name: Region(buffer, start, start + size)
            for name, (buffer, _, start, size) in operands.items()
            if buffer != _C.NONE
        }

    @cache  # Layers repeat the same variants and tiles.
    def declared(variant: int, bounds: tuple[int, ...]) -> tuple[Body, Tile, Regions, Regions]:
        body, tile = variants[variant].body, Tile(*bounds)
        return body, tile, body.reads(tile), body.writes(tile)

    @cache
    def last_rows(variant: int, bounds: tuple[int, ...]) -> list[tuple[int, int]]:
        """Lists the slots of weights, each with the number of rows that it must have."""
        body, present = variants[variant]
        needed = body.weight_rows(Tile(*bounds)).items()
        return [(body.operands.index(name), x.stop) for name, x in needed if x and name in present]

    def queue(sm: int, start: int, stop: int) -> Iterator[Access]:
        for task, row in enumerate(tasks[start:stop].tolist(), start):
            op, variant, bounds, pool, given, wait, first, count = row
            operands = activations(op, variant)
            body, tile, read, written = declared(variant, bounds)
            reads, writes = _locate(task, read, operands), _locate(task, written, operands)
            if given != arguments[variant] or len(reads) + len(writes) != len(operands):
                raise invalid(f"task {task} would read what its body does not declare")
            if any(slots[op][slot][3] < rows for slot, rows in last_rows(variant, bounds)):
                raise invalid(f"task {task} reaches outside its weights or their scales")
            sent = signals[first : first + count]
            yield Access(task, sm, op, body, tile, pool, wait, sent, reads, writes)

    starts = sections.queue_starts.tolist()
    queues = [list(queue(sm, *starts[sm : sm + 2])) for sm in range(len(starts) - 1)]
    accesses = list(_in_topological_order(queues))
    _check_parts(accesses)
    return accesses


def pushed_buffers(accesses: list[Access]) -> set[int]:
    return {x.buffer for access in accesses if access.body.pushes for x in access.writes.values()}


def _check_parts(accesses: list[Access]) -> None:
    tiles = defaultdict(list)
    for access in accesses:
        tiles[access.whole_tile].append(access)
    for (op, _, _, count), parts in tiles.items():
        body = parts[0].body
        # `_C.verify` has shown that each part is below the count, so a lone part is part 0.
        is_distinct = count == 1 or (body.has_parts and len({x.tile.part for x in parts}) == count)
        if not (is_distinct and len(parts) == count):
            raise invalid(f"operator {op} lacks or repeats a part")
        if body.pooled:
            pools = {x.pool for x in parts}
            has_own_pool = len(pools) == 1 and _C.NONE not in pools
            require(has_own_pool, f"race: operator {op} has no pool of its own")


def _locate(task: int, regions: Regions, operands: dict[str, Region]) -> dict[str, Region]:
    """Maps columns of operands to columns of buffers. Absent operands are left out."""
    located = {}
    for name, columns in regions.items():
        if operand := operands.get(name):
            buffer, start, limit = operand
            begin, end = start + columns.start, start + columns.stop
            if not begin < end <= limit:
                raise invalid(f"task {task} reaches outside its {name}")
            is_whole = begin == start and end == limit
            located[name] = operand if is_whole else Region(buffer, begin, end)
    return located


def _in_topological_order(queues: list[list[Access]]) -> Iterator[Access]:
    """Runs each SM's queue until it blocks, and resumes it once its event has fired."""
    unsent = Counter(event for queue in queues for access in queue for event in access.signals)
    ready = [queue[::-1] for queue in queues]
    blocked: defaultdict[int, list[list[Access]]] = defaultdict(list)
    while ready:
        queue = ready.pop()
        while queue and not unsent[queue[-1].wait]:
            yield (access := queue.pop())
            for event in access.signals:
                unsent[event] -= 1
                if not unsent[event]:
                    ready += blocked.pop(event, [])
        if queue:
            blocked[queue[-1].wait].append(queue)
