"""Lays activations out in one workspace, reusing memory wherever that needs no new dependency."""

from collections import defaultdict
from dataclasses import dataclass

from vllm_mpk import _C
from vllm_mpk.compiler.events import Events
from vllm_mpk.compiler.tasks import Partials, Task
from vllm_mpk.frontend.graph import Angles, Graph, Node
from vllm_mpk.ops.body import ceil_div

ROW_ALIGNMENT = 128  # bytes: rows share no cache line


@dataclass(frozen=True)
class Buffer:
    offset: int
    pitch: int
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


def allocate(tasks: list[Task], events: Events, graph: Graph) -> Workspace:
    """A buffer takes over a region only if all who used it finish before any writer starts."""
    users: defaultdict[Node, int] = defaultdict(int)
    done_before_writes: dict[Node, int] = {}
    for index, task in enumerate(tasks):
        for node in task.operator.outputs:
            done_before_writes[node] = done_before_writes.get(node, -1) & events.ancestors[index]
        for node in task.operator.outputs + task.operator.inputs:
            users[node] |= 1 << index
    for result in (graph.hidden, graph.logits):
        users[result.node] |= 1 << len(tasks)  # the caller, who is nobody's ancestor

    regions: list[_Region] = []
    buffers = {}
    for node, done in done_before_writes.items():
        element_bytes = 4 if isinstance(node, Angles | Partials) else graph.dtype.itemsize
        row_bytes = ceil_div(node.width * element_bytes, ROW_ALIGNMENT) * ROW_ALIGNMENT
        size = row_bytes * _C.MAX_ROWS
        free = [region for region in regions if region.size >= size and not region.users & ~done]
        if not free:
            free = [_Region(sum(region.size for region in regions), size, 0)]
            regions += free
        region = min(free, key=lambda region: region.size)
        region.users = users[node]
        buffers[node] = Buffer(region.offset, row_bytes // element_bytes, element_bytes)
    return Workspace(buffers, sum(region.size for region in regions))
