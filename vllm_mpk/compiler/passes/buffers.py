"""Lays activations out in one workspace, reusing memory wherever that needs no new dependency."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby

from vllm_mpk.compiler.passes.events import Events
from vllm_mpk.compiler.passes.polling import Arena
from vllm_mpk.compiler.task_sets import EMPTY, TaskSet
from vllm_mpk.compiler.tasks import Task, element_bytes, padded_bytes
from vllm_mpk.ir.graph import Graph, Node


@dataclass(frozen=True)
class Buffer:
    offset: int
    pitch: int
    width: int
    element_bytes: int


@dataclass(frozen=True)
class Workspace:
    buffers: dict[Node, Buffer]
    size: int
    rows: int  # Every buffer has this many.


@dataclass
class _Allocation:
    offset: int
    size: int
    users: TaskSet  # These tasks read or write the latest buffer that it holds.


def allocate(tasks: list[Task], events: Events, arena: Arena, graph: Graph, rows: int) -> Workspace:
    """A buffer reuses an allocation only if all who used it finish before any writer starts."""
    sets = events.sets
    users: defaultdict[Node, list[int]] = defaultdict(list)
    writers_ancestors: defaultdict[Node, set[TaskSet]] = defaultdict(set)
    for operator, group in groupby(range(len(tasks)), lambda index: tasks[index].operator):
        indices = list(group)
        for node in operator.outputs:
            writers_ancestors[node].update(events.ancestors[index] for index in indices)
        for node in operator.outputs + operator.inputs:
            users[node] += indices
    for result in graph.results:
        users[result.node].append(len(tasks))  # This is the caller, who is no task's ancestor.

    def buffer(node: Node, offset: int, pitch_bytes: int) -> Buffer:
        size = element_bytes(node, graph.dtype)
        return Buffer(offset, pitch_bytes // size, node.width, size)

    def is_free_for(node: Node, allocation: _Allocation) -> bool:
        return all(sets.is_subset(allocation.users, x) for x in writers_ancestors[node])

    arena_pitch, offset = padded_bytes(arena, graph.dtype), 0
    buffers: dict[Node, Buffer] = {arena: buffer(arena, 0, arena_pitch)}
    for node in arena.members:
        buffers[node] = buffer(node, offset, arena_pitch)
        offset += padded_bytes(node, graph.dtype)

    end = arena_pitch * rows
    allocations: list[_Allocation] = []
    for node in writers_ancestors:
        if node in buffers:
            continue
        pitch = padded_bytes(node, graph.dtype)
        size = pitch * rows
        free = [x for x in allocations if x.size >= size and is_free_for(node, x)]
        if not free:
            free = [_Allocation(end, size, EMPTY)]
            allocations += free
            end += size
        smallest = min(free, key=lambda allocation: allocation.size)
        smallest.users = sets.of(users[node])
        buffers[node] = buffer(node, smallest.offset, pitch)
    return Workspace(buffers, end, rows)
