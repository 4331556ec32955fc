"""Shows that an encoded program has no data race.

It trusts the regions and flags that the bodies declare, and no compiler pass. Tasks are numbered
by their place in the topological order of the accesses. Three kinds of happens-before order hold:

- `visible` follows an SM's queue and counted events. The earlier task has finished, and the later
  one sees its stores.
- `declared` follows those and polled events, which nothing waits for. A poll of the earlier task's
  output will end.
- Data flow holds too: whoever has seen all of a tile's output knows that its reads are over.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from vllm_mpk.compiler.sections import Result, Sections
from vllm_mpk.compiler.task_sets import EMPTY, TaskSet, TaskSets
from vllm_mpk.compiler.verify.accesses import (
    Access,
    Region,
    TileKey,
    invalid,
    pushed_buffers,
    require,
)
from vllm_mpk.ops.reset_sentinels import ResetSentinels


class Memory(NamedTuple):
    """A buffer's rows, in bytes."""

    offset: int
    pitch: int
    width: int
    rows: int

    @property
    def end(self) -> int:
        return self.offset + (self.rows - 1) * self.pitch + self.width

    def overlaps(self, other: "Memory") -> bool:
        apart = (other.offset - self.offset) % self.pitch
        interleaved = self.pitch == other.pitch and self.width <= apart <= self.pitch - other.width
        return self.offset < other.end and other.offset < self.end and not interleaved

    def holds(self, other: "Memory") -> bool:
        """Tells whether each row of `other` lies within the same row of this one."""
        spare = self.width - other.width
        return self.pitch == other.pitch and 0 <= other.offset - self.offset <= spare


# Data flow shows that two sets of tasks have finished reading. The first have read a row by the
# time that this row is written. The second have read every row by the time that any is written.
Flow = tuple[TaskSet, TaskSet]


@dataclass(slots=True)
class Write:
    """A tile's output. Its parts write different rows or items."""

    region: Region
    by_columns: bool
    tasks: list[int]
    flow: Flow = (EMPTY, EMPTY)


def check_hazards(sections: Sections, accesses: list[Access], results: Iterable[Result]) -> None:
    """Raises ValueError, naming the first flaw."""
    _Checker(sections, accesses, results).check()


class _Checker:
    def __init__(
        self, sections: Sections, accesses: list[Access], results: Iterable[Result]
    ) -> None:
        self._accesses = accesses
        self._counted_events = int(sections.header["counted_events"][0])
        self._end_event = int(sections.header["end_event"][0])
        self._sets = TaskSets()
        self._pushed = pushed_buffers(accesses)  # exchanges.py shows that the peers fill these.
        self._tiles: dict[TileKey, list[Write]] = {}
        self._writes: dict[int, list[Write]] = {}  # Buffers are in the order of their first writes.
        self._sources: dict[Region, tuple[TaskSet, Flow]] = {}
        self._before: dict[int, TaskSet] = {}  # These are the tasks before each boundary.
        users = self._gather(results)
        self._polled: set[int] = set()
        self._earlier_users: dict[int, TaskSet] = {}  # They used each buffer's memory before it.
        self._compare_buffers(sections, users)

    def check(self) -> None:
        add, union = self._sets.add, self._sets.union
        nothing = EMPTY, EMPTY
        by_sm: dict[int, tuple[TaskSet, TaskSet]] = {}
        by_event: dict[int, tuple[TaskSet, TaskSet]] = {}
        for nth, access in enumerate(self._accesses):
            visible, declared = by_sm.get(access.sm, nothing)
            published, awaited = by_event.get(access.wait, nothing)
            visible, declared = union(visible, published), union(declared, awaited)
            self._check_task(access, visible, declared)
            if access.body.ends_forward:
                self._check_boundary(access, visible)
            by_sm[access.sm] = visible, declared = add(visible, nth), add(declared, nth)
            for event in access.signals:
                published, awaited = by_event.get(event, nothing)
                if event < self._counted_events:  # A polled event has no fence, and publishes none.
                    published = union(published, visible)
                by_event[event] = published, union(awaited, declared)
        # The next iteration starts on this event, which keeps the two apart, KV and tokens too.
        ended, _ = by_event.get(self._end_event, nothing)
        late = self._sets.difference(self._sets.of(range(len(self._accesses))), ended)
        if late != EMPTY:
            raise self._race("the next iteration may start", late)

    def _check_boundary(self, access: Access, visible: TaskSet) -> None:
        if access.op not in self._before:
            earlier = (nth for nth, x in enumerate(self._accesses) if x.op < access.op)
            self._before[access.op] = self._sets.of(earlier)
        if (late := self._sets.difference(self._before[access.op], visible)) != EMPTY:
            raise self._race("the next forward pass may start", late)

    def _check_task(self, access: Access, visible: TaskSet, declared: TaskSet) -> None:
        sets, body = self._sets, access.body
        same_row = all_rows = EMPTY
        for name, region in access.reads.items():
            writers, (its_same_row, its_all_rows) = self._source(region)
            polls = body.polls and region.buffer in self._polled
            late = sets.difference(writers, declared if polls else visible)
            if late != EMPTY:
                raise self._race(f"task {access.task} may read its {name}", late)
            if not polls:
                flaw = f"race: task {access.task} may read its {name} before"
                require(region.buffer not in self._pushed, f"{flaw} a peer has pushed it")
                if name in body.reads_early:
                    require(access.wait < self._counted_events, f"{flaw} its event")
            elif name in body.reads_late:
                continue
            by_rows = polls and name not in body.awaits_all_rows
            same_row = sets.union(same_row, its_same_row)
            all_rows = sets.union(all_rows, its_all_rows if by_rows else its_same_row)
        for write in self._tiles[access.whole_tile]:
            write.flow = same_row, all_rows
            if (earlier := self._earlier_users[write.region.buffer]) != EMPTY:
                late = sets.difference(sets.difference(earlier, all_rows), visible)
                if late != EMPTY:
                    raise self._race(f"task {access.task} may overwrite memory", late)

    def _source(self, region: Region) -> tuple[TaskSet, Flow]:
        """Returns a region's writers, and what a task learns by seeing it written."""
        if source := self._sources.get(region):
            return source
        writers, finished, flows = [], [], []
        for write in self._writes_into(region):
            is_seen_whole = region.begin <= write.region.begin and write.region.end <= region.end
            is_finished = is_seen_whole or region.buffer not in self._polled
            writers += write.tasks
            if is_finished:
                finished += write.tasks
            if is_finished or not write.by_columns:
                flows.append(write.flow)
        sets = self._sets
        same_row = sets.union(sets.union_all(x for x, _ in flows), sets.of(finished))
        all_rows = sets.union_all(x for _, x in flows)
        self._sources[region] = source = sets.of(writers), (same_row, all_rows)
        return source

    def _writes_into(self, region: Region) -> Sequence[Write]:
        """They must cover the region, unless the peers write the rest."""
        writes = self._writes.get(region.buffer, [])
        first = bisect_right(writes, region.begin, key=lambda x: x.region.end)
        found = writes[first : bisect_left(writes, region.end, key=lambda x: x.region.begin)]
        if region.buffer not in self._pushed:
            covered = sum(
                min(x.region.end, region.end) - max(x.region.begin, region.begin) for x in found
            )
            flaw = f"part of buffer {region.buffer} is never written"
            require(covered == region.end - region.begin, flaw)
        return found

    def _gather(self, results: Iterable[Result]) -> dict[int, list[int]]:
        """Collects the writes, and returns the tasks that use each buffer."""
        users = defaultdict(list)
        for nth, access in enumerate(self._accesses):
            if (tile := access.whole_tile) not in self._tiles:
                by_columns = access.body.by_columns
                self._tiles[tile] = [Write(x, by_columns, []) for x in access.writes.values()]
                for write in self._tiles[tile]:
                    self._writes.setdefault(write.region.buffer, []).append(write)
            for write in self._tiles[tile]:
                write.tasks.append(nth)
            for region in (*access.reads.values(), *access.writes.values()):
                users[region.buffer].append(nth)
        for buffer, writes in self._writes.items():
            writes.sort(key=lambda write: write.region)
            disjoint = all(a.region.end <= b.region.begin for a, b in pairwise(writes))
            require(disjoint, f"race: part of buffer {buffer} is written twice")
        for buffer, start, size in results:
            self._writes_into(Region(buffer, start, start + size))
            users[buffer].append(len(self._accesses))  # This is the caller, who precedes no task.
        return users

    def _compare_buffers(self, sections: Sections, users: dict[int, list[int]]) -> None:
        """Finds each buffer's earlier users, and the buffers that may be polled.

        A buffer may be polled if its sentinels are reset later, and nothing else writes there.
        """
        sets = self._sets
        table = sections.buffers[["offset", "pitch", "width", "element_bytes"]].tolist()
        rows = int(sections.header["rows"][0])
        memories = [
            Memory(at, pitch * size, width * size, rows) for at, pitch, width, size in table
        ]
        overlapping = _find_overlaps(memories[buffer] for buffer in self._writes)
        arenas = {
            region.buffer
            for access in self._accesses
            if isinstance(access.body, ResetSentinels)
            for region in access.writes.values()
        }
        # Every layer may reuse one memory, so what is known of its buffers is kept together.
        users_so_far: dict[Memory, TaskSet] = {}
        unshared: defaultdict[Memory, set[int]] = defaultdict(set)
        for buffer in self._writes:
            memory = memories[buffer]
            if buffer in arenas:
                self._writes_into(Region(buffer, 0, table[buffer][2]))
            earlier = [x for x in overlapping[memory] if x in users_so_far]
            self._earlier_users[buffer] = sets.union_all(users_so_far[x] for x in earlier)
            is_shared = False
            for other in earlier:
                if buffer in arenas and memory.holds(other):
                    self._polled |= unshared[other]
                else:
                    self._polled -= unshared.pop(other, set())
                    is_shared = True
            if not is_shared:
                unshared[memory].add(buffer)
            own_users = sets.of(users[buffer])
            users_so_far[memory] = sets.union(users_so_far.get(memory, EMPTY), own_users)

    def _race(self, early: str, late: TaskSet) -> ValueError:
        nth = next(self._sets.members(late))
        other = f"task {self._accesses[nth].task}" if nth < len(self._accesses) else "the caller"
        return invalid(f"race: {early} before {other} is done")


def _find_overlaps(memories: Iterable[Memory]) -> dict[Memory, list[Memory]]:
    """Maps each memory to those that it overlaps, itself included, by a sweep over offsets."""
    found: dict[Memory, list[Memory]] = {memory: [memory] for memory in memories}
    for cluster in _clusters(sorted(found)):
        # The polled buffers interleave their rows, so their ranges all intersect. Such memories
        # overlap only if their first rows do.
        start, pitch, *_ = cluster[0]
        interleaved = all(x.pitch == pitch and x.offset + x.width <= start + pitch for x in cluster)
        for nth, memory in enumerate(cluster):
            end = memory.offset + memory.width if interleaved else memory.end
            candidates = cluster[nth + 1 : bisect_left(cluster, end, key=lambda x: x.offset)]
            for other in filter(memory.overlaps, candidates):
                found[memory].append(other)
                found[other].append(memory)
    return found


def _clusters(memories: list[Memory]) -> Iterator[list[Memory]]:
    """Cuts sorted memories at each offset that none of them spans."""
    first = end = 0
    for nth, memory in enumerate(memories):
        if nth and end <= memory.offset:
            yield memories[first:nth]
            first = nth
        end = max(end, memory.end)
    if memories:
        yield memories[first:]
