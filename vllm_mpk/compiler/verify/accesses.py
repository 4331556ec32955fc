"""What each task of an encoded program reads and writes, worked out again from its bytes."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from vllm_mpk import _C
from vllm_mpk.ops.body import Body, Regions, Tile

if TYPE_CHECKING:
    from vllm_mpk.compiler.program import Sections, Variant


class Region(NamedTuple):
    """Columns [begin, end) of a buffer."""

    buffer: int
    begin: int
    end: int


class Access(NamedTuple):
    task: int
    sm: int
    op: int
    body: Body
    tile: Tile
    pool: int
    wait: int
    signals: list[int]
    reads: dict[str, Region]  # by operand
    writes: dict[str, Region]

    @property
    def whole_tile(self) -> tuple[int, int, int, int]:
        """The same for all of its parts."""
        return self.op, self.tile.begin, self.tile.end, self.tile.parts


def invalid(flaw: str) -> ValueError:
    return ValueError(f"invalid program: {flaw}")


def require(holds: object, flaw: str) -> None:
    if not holds:
        raise invalid(flaw)


def decode(sections: "Sections", variants: Sequence["Variant"]) -> list[Access]:
    """In an order that the queues and events allow. `_C.verify` has shown that there is one."""
    require(sections.header["bodies"][0] == len(variants), "its bodies are not the kernel's")
    slots = sections.operators["operands"][["buffer", "external", "start", "size"]].tolist()
    signals = sections.signals.tolist()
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
    tasks = sections.tasks[fields].tolist()
    arguments = np.array([x.body.arguments() for x in variants], _C.TASK["arguments"]).tolist()
    caches = [x[1] for operands in slots for x in operands if x[1] != _C.NONE and x[3] == _C.NONE]
    require(len(set(caches)) == len(caches), "race: two operators share a KV cache")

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

    def access(task: int, sm: int) -> Access:
        op, variant, bounds, pool, given, wait, first, count = tasks[task]
        body, tile, operands = variants[variant].body, Tile(*bounds), activations(op, variant)
        reads, writes = (_within(task, x, operands) for x in (body.reads(tile), body.writes(tile)))
        if given != arguments[variant] or len(reads) + len(writes) != len(operands):
            raise invalid(f"task {task} would read what its body does not declare")
        sent = signals[first : first + count]
        return Access(task, sm, op, body, tile, pool, wait, sent, reads, writes)

    starts = sections.queue_starts.tolist()
    queues = [
        [access(task, sm) for task in range(*starts[sm : sm + 2])] for sm in range(len(starts) - 1)
    ]
    accesses = list(_in_order(queues))
    _check_parts(accesses)
    return accesses


def pushed_buffers(accesses: list[Access]) -> set[int]:
    return {x.buffer for access in accesses if access.body.pushes for x in access.writes.values()}


def _check_parts(accesses: list[Access]) -> None:
    tiles = defaultdict(list)
    for access in accesses:
        tiles[access.whole_tile].append(access)
    for (op, *_, count), parts in tiles.items():
        body, pools = parts[0].body, {x.pool for x in parts}
        is_whole = len({x.tile.part for x in parts}) == len(parts) == count
        require(
            is_whole and (body.has_parts or count == 1), f"operator {op} lacks or repeats a part"
        )
        has_own_pool = len(pools) == 1 and _C.NONE not in pools
        require(has_own_pool or not body.pooled, f"race: operator {op} has no pool of its own")


def _within(task: int, regions: Regions, operands: dict[str, Region]) -> dict[str, Region]:
    placed = {}
    for name in regions.keys() & operands.keys():
        (buffer, start, end), columns = operands[name], regions[name]
        if not start + columns.start < start + columns.stop <= end:
            raise invalid(f"task {task} reaches outside its {name}")
        placed[name] = Region(buffer, start + columns.start, start + columns.stop)
    return placed


def _in_order(queues: list[list[Access]]) -> Iterator[Access]:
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
