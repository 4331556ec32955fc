"""Finds what each task must wait for, and fuses those waits into events.

Sets of tasks are bit masks over the task list.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from vllm_mpk.compiler.tasks import Task
from vllm_mpk.frontend.graph import Columns, Node


@dataclass(frozen=True)
class Events:
    producers: list[list[int]]  # by event, the tasks that signal it; the last ends a turn
    waits: list[int | None]  # by task, the event that starts it
    ancestors: list[int]  # by task, every task that has finished by then


def find_events(tasks: list[Task]) -> Events:
    """A task depends on the tasks that write what it reads.

    Dependencies that others imply are dropped, and tasks left with the same ones share an event.
    """
    writers: defaultdict[Node, list[tuple[int, int, int]]] = defaultdict(list)
    for index, task in enumerate(tasks):
        for region in task.writes():
            writers[region.node].append((index, region.start, region.start + region.size))
    events = Events([], [], [])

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

    known: dict[int, tuple[int | None, int]] = {0: (None, 0)}
    for task in tasks:
        direct = implied = 0
        for written_by, before in map(sources, task.reads()):
            direct, implied = direct | written_by, implied | before
        awaited = direct & ~implied
        if awaited not in known:
            known[awaited] = len(events.producers), direct | implied
            events.producers.append(list(_members(awaited)))
        event, ancestors = known[awaited]
        events.waits.append(event)
        events.ancestors.append(ancestors)
    awaited_tasks = {task for producers in events.producers for task in producers}
    events.producers.append([task for task in range(len(tasks)) if task not in awaited_tasks])
    return events


def _members(mask: int) -> Iterator[int]:
    while mask:
        yield (index := mask.bit_length() - 1)
        mask ^= 1 << index
