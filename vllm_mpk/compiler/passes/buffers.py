"""Lays activations out in one workspace, reusing memory wherever that needs no new dependency."""

from collections import defaultdict
from dataclasses import dataclass

from vllm_mpk import _C
from vllm_mpk.compiler.passes.events import Events
from vllm_mpk.compiler.passes.polling import Arena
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


@dataclass
class _Region:
    offset: int
    size: int
    users: int  # the tasks that touch its latest buffer, as a bit mask


def allocate(tasks: list[Task], events: Events, arena: Arena, graph: Graph) -> Workspace:
    """A buffer takes over a region only if all who used it finish before any writer starts."""
    users: defaultdict[Node, int] = defaultdict(int)
    done_before_writes: dict[Node, int] = {}
    for index, task in enumerate(tasks):
        for node in task.operator.outputs:
            done_before_writes[node] = done_before_writes.get(node, -1) & events.ancestors[index]
        for node in task.operator.outputs + task.operator.inputs:
            users[node] |= 1 << index
    for result in graph.results:
        users[result.node] |= 1 << len(tasks)  # the caller, who is nobody's ancestor

    def buffer(node: Node, offset: int, pitch_bytes: int) -> Buffer:
        size = element_bytes(node, graph.dtype)
        return Buffer(offset, pitch_bytes // size, node.width, size)

    arena_pitch, offset = padded_bytes(arena, graph.dtype), 0
    buffers: dict[Node, Buffer] = {arena: buffer(arena, 0, arena_pitch)}
    for node in arena.members:
        buffers[node] = buffer(node, offset, arena_pitch)
        offset += padded_bytes(node, graph.dtype)

    end = arena_pitch * _C.MAX_ROWS
    regions: list[_Region] = []
    for node, done in done_before_writes.items():
        if node in buffers:
            continue
        pitch = padded_bytes(node, graph.dtype)
        size = pitch * _C.MAX_ROWS
        free = [region for region in regions if region.size >= size and not region.users & ~done]
        if not free:
            free = [_Region(end, size, 0)]
            regions += free
            end += size
        region = min(free, key=lambda region: region.size)
        region.users = users[node]
        buffers[node] = buffer(node, region.offset, pitch)
    return Workspace(buffers, end)
