"""Finds what each task must wait for, and fuses those waits into events."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from operator import attrgetter, itemgetter

from vllm_mpk.compiler.task_sets import EMPTY, TaskSet, TaskSets
from vllm_mpk.compiler.tasks import Task
from vllm_mpk.ir.graph import Columns, Node


@dataclass(frozen=True)
class Events:
    producers: list[list[int]]  # These tasks signal each event. The last event ends an iteration.
    polled: set[int]  # The waiters of these events poll every input, so nothing counts them.
    waits: list[int | None]  # Each task starts on this event.
    ancestors: list[TaskSet]  # These tasks have finished when each task starts.
    sets: TaskSets


def find_events(tasks: list[Task], polled: set[Node]) -> Events:
    """A task depends on the tasks that write what it reads.

    Dependencies that others imply are dropped, and tasks left with the same ones share an event.
    """
    sets = TaskSets()
    events = Events([], set(), [], [], sets)
    writes = _writes_by_node(tasks)

    @cache
    def writers_of(region: Columns) -> tuple[TaskSet, TaskSet]:
        """Returns the tasks that write into a region, and their ancestors."""
        spans = writes[region.node]
        first = bisect_right(spans, region.start, key=itemgetter(1))
        last = bisect_left(spans, region.start + region.size, key=itemgetter(0))
        writers = [index for _, _, index in spans[first:last]]
        return sets.of(writers), sets.union_all(events.ancestors[index] for index in writers)

    def all_so_far() -> tuple[TaskSet, TaskSet]:
        """Polling orders no other memory, so each SM's last task must signal, implied or not."""
        count = len(events.waits)
        last_on_sms = {task.sm: index for index, task in enumerate(tasks[:count])}
        implied = sets.difference(sets.union_all(events.ancestors), sets.of(last_on_sms.values()))
        return sets.of(range(count)), implied

    known: dict[tuple[TaskSet, bool], tuple[int | None, TaskSet]] = {(EMPTY, True): (None, EMPTY)}
    for operator, its_tasks in groupby(tasks, attrgetter("operator")):
        barrier = all_so_far() if operator.body.follows_all else (EMPTY, EMPTY)
        polls = polled.issuperset(operator.inputs) and not operator.body.follows_all
        for task in its_tasks:
            direct, implied = barrier
            # A barrier covers the reads, whose ancestors must not excuse an SM's last task.
            reads = () if operator.body.follows_all else task.reads()
            for writers, their_ancestors in map(writers_of, reads):
                direct = sets.union(direct, writers)
                implied = sets.union(implied, their_ancestors)
            awaited = sets.difference(direct, implied)
            if (awaited, polls) not in known:
                known[awaited, polls] = len(events.producers), sets.union(direct, implied)
                if polls:
                    events.polled.add(len(events.producers))
                events.producers.append(list(sets.members(awaited)))
            event, ancestors = known[awaited, polls]
            events.waits.append(event)
            events.ancestors.append(ancestors)
    awaited_tasks = {task for producers in events.producers for task in producers}
    events.producers.append([task for task in range(len(tasks)) if task not in awaited_tasks])
    return events


def _writes_by_node(tasks: list[Task]) -> defaultdict[Node, list[tuple[int, int, int]]]:
    """Returns sorted (start, stop, task). Two writes are equal or disjoint, so stops ascend too."""
    writes = defaultdict(list)
    for index, task in enumerate(tasks):
        for region in task.writes():
            writes[region.node].append((region.start, region.start + region.size, index))
    for spans in writes.values():
        spans.sort()
    return writes
