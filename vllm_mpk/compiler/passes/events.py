"""Finds what each task must wait for, and fuses those waits into events.

Sets of tasks are bit masks over the task list.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, reduce
from operator import or_

from vllm_mpk.compiler.tasks import Operator, Task
from vllm_mpk.ir.graph import Columns, Node


@dataclass(frozen=True)
class Events:
    producers: list[list[int]]  # by event, the tasks that signal it; the last ends an iteration
    polled: set[int]  # events whose waiters poll every input, so that nothing need count them
    waits: list[int | None]  # by task, the event that starts it
    ancestors: list[int]  # by task, every task that has finished by then


def find_events(tasks: list[Task], polled: set[Node]) -> Events:
    """A task depends on the tasks that write what it reads.

    Dependencies that others imply are dropped, and tasks left with the same ones share an event.
    """
    writers: defaultdict[Node, list[tuple[int, int, int]]] = defaultdict(list)
    for index, task in enumerate(tasks):
        for region in task.writes():
            writers[region.node].append((index, region.start, region.start + region.size))
    events = Events([], set(), [], [])

    @cache
    def sources(region: Columns) -> tuple[int, int]:
        """The tasks that write into a region, and their ancestors."""
        direct = implied = 0
        end = region.start + region.size
        for index, start, stop in writers[region.node]:
            if start < end and region.start < stop:
                direct |= 1 << index
                implied |= events.ancestors[index]
        return direct, implied

    @cache
    def all_before(operator: Operator) -> tuple[int, int]:
        """Polling orders no other memory, so each SM's last task must also publish its own."""
        count = len(events.waits)
        last_on_sms = {task.sm: 1 << index for index, task in enumerate(tasks[:count])}
        return (1 << count) - 1, reduce(or_, events.ancestors) & ~sum(last_on_sms.values())

    known: dict[tuple[int, bool], tuple[int | None, int]] = {(0, True): (None, 0)}
    for task in tasks:
        operator, direct, implied = task.operator, 0, 0
        if operator.body.follows_all:
            direct, implied = all_before(operator)
        for written_by, before in map(sources, task.reads()):
            direct, implied = direct | written_by, implied | before
        polls = polled.issuperset(operator.inputs) and not operator.body.follows_all
        awaited = direct & ~implied
        if (awaited, polls) not in known:
            known[awaited, polls] = len(events.producers), direct | implied
            if polls:
                events.polled.add(len(events.producers))
            events.producers.append(list(_members(awaited)))
        event, ancestors = known[awaited, polls]
        events.waits.append(event)
        events.ancestors.append(ancestors)
    awaited_tasks = {task for producers in events.producers for task in producers}
    events.producers.append([task for task in range(len(tasks)) if task not in awaited_tasks])
    return events


def _members(mask: int) -> Iterator[int]:
    while mask:
        yield (index := mask.bit_length() - 1)
        mask ^= 1 << index
