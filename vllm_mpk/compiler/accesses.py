"""What each task of an encoded program reads and writes, worked out again from its bytes."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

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
    wait: int
    signals: list[int]
    reads: dict[str, Region]  # by operand
    writes: dict[str, Region]


def require(holds: object, flaw: str) -> None:
    if not holds:
        raise ValueError(f"invalid program: {flaw}")


def decode(sections: "Sections", variants: Sequence["Variant"]) -> list[Access]:
    """In an order that the queues and events allow. `_C.verify` has shown that there is one."""
    require(sections.header["bodies"][0] == len(variants), "its bodies are not the kernel's")
    slots = sections.operators["operands"][["buffer", "external", "start", "size"]].tolist()
    signals = sections.signals.tolist()
    fields = ["op", "body", "tile", "wait_event", "first_signal", "signal_count"]
    tasks = sections.tasks[fields].tolist()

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
        op, variant, bounds, wait, first, count = tasks[task]
        body, tile, operands = variants[variant].body, Tile(*bounds), activations(op, variant)
        reads, writes = (_within(task, x, operands) for x in (body.reads(tile), body.writes(tile)))
        return Access(task, sm, op, body, tile, wait, signals[first : first + count], reads, writes)

    starts = sections.queue_starts.tolist()
    queues = [
        [access(task, sm) for task in range(*starts[sm : sm + 2])] for sm in range(len(starts) - 1)
    ]
    return list(_in_order(queues))


def _within(task: int, regions: Regions, operands: dict[str, Region]) -> dict[str, Region]:
    placed = {}
    for name in regions.keys() & operands.keys():
        (buffer, start, end), columns = operands[name], regions[name]
        if not start + columns.start < start + columns.stop <= end:
            require(False, f"task {task} reaches outside its {name}")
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
