"""Shows that an encoded program has no race. It trusts the bodies' regions, and no compiler pass.

Sets of tasks are bit masks. Three kinds of order hold between tasks:

- `visible`: an SM's queue and counted events. The earlier task has finished, and its stores show.
- `declared`: those and polled events, which nothing waits for. A poll of such a writer ends.
- data flow: whoever has seen all of a tile's output knows that its reads are over.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from vllm_mpk import _C
from vllm_mpk.compiler.verify.accesses import Access, Region, invalid, pushed_buffers, require
from vllm_mpk.ops.reset_sentinels import ResetSentinels

if TYPE_CHECKING:
    from vllm_mpk.compiler.program import Program


class Memory(NamedTuple):
    """A buffer's rows, in bytes."""

    offset: int
    pitch: int
    width: int

    @property
    def end(self) -> int:
        return self.offset + (_C.MAX_ROWS - 1) * self.pitch + self.width

    def overlaps(self, other: "Memory") -> bool:
        apart = (other.offset - self.offset) % self.pitch
        interleaved = self.pitch == other.pitch and self.width <= apart <= self.pitch - other.width
        return self.offset < other.end and other.offset < self.end and not interleaved

    def holds(self, other: "Memory") -> bool:
        """Each of its rows in the same row."""
        spare = self.width - other.width
        return self.pitch == other.pitch and 0 <= other.offset - self.offset <= spare


class Flow(NamedTuple):
    """The tasks that data flow shows to have finished reading."""

    same_row: int = 0  # a row, by the time that row is written
    all_rows: int = 0  # everything, by the time any row is written


@dataclass
class Write:
    """A tile's output. Its parts write different rows or items."""

    region: Region
    by_columns: bool
    tasks: int = 0
    flow: Flow = field(default_factory=Flow)


def check_hazards(program: "Program", accesses: list[Access]) -> None:
    """Raises ValueError, naming the first flaw."""
    Iteration(program, accesses).check()


class Iteration:
    def __init__(self, program: "Program", accesses: list[Access]) -> None:
        self._program = program
        self._counted = program.count("counted_events")
        self._accesses = accesses
        self._pushed = pushed_buffers(accesses)  # exchanges.py shows that the peers fill these
        self._users: defaultdict[int, int] = defaultdict(int)  # by buffer
        self._tiles: dict[tuple[int, int, int, int], list[Write]] = {}
        self._writes: dict[int, list[Write]] = {}  # by buffer, in the order of their first writes
        self._sources: dict[Region, tuple[int, Flow]] = {}
        self._gather()
        self._polled: set[int] = set()
        self._tenants: defaultdict[int, int] = defaultdict(int)  # earlier users of its memory
        self._compare_buffers()

    def check(self) -> None:
        by_sm: defaultdict[int, tuple[int, int]] = defaultdict(lambda: (0, 0))
        by_event: defaultdict[int, tuple[int, int]] = defaultdict(lambda: (0, 0))
        for nth, access in enumerate(self._accesses):
            visible, declared = by_sm[access.sm]
            published, awaited = by_event[access.wait]
            visible |= published if access.wait < self._counted else 0
            declared |= awaited
            self._check_task(access, visible, declared)
            by_sm[access.sm] = visible, declared = visible | 1 << nth, declared | 1 << nth
            for event in access.signals:
                published, awaited = by_event[event]
                by_event[event] = published | visible, awaited | declared
        # The next iteration starts there, so this keeps the two apart, KV and tokens included.
        ended, _ = by_event[self._program.count("end_event")]
        self._require_all(self._everyone, ended, "race: the next iteration may start before")

    @property
    def _everyone(self) -> int:
        return (1 << len(self._accesses)) - 1

    def _check_task(self, access: Access, visible: int, declared: int) -> None:
        same_row = all_rows = 0
        for name, region in access.reads.items():
            writers, flow = self._source(region)
            polls = access.body.polls and region.buffer in self._polled
            flaw = f"race: task {access.task} may read its {name} before"
            self._require_all(writers, declared if polls else visible, flaw)
            require(polls or region.buffer not in self._pushed, f"{flaw} a peer has pushed it")
            if name in access.body.reads_early and not polls:
                require(access.wait < self._counted, f"{flaw} its event")
            if polls and name in access.body.reads_late:
                continue
            by_rows = polls and name not in access.body.awaits_all_rows
            same_row |= flow.same_row
            all_rows |= flow.all_rows if by_rows else flow.same_row
        for write in self._tiles[access.whole_tile]:
            write.flow = Flow(same_row, all_rows)
            if tenants := self._tenants[write.region.buffer]:
                flaw = f"race: task {access.task} may overwrite memory before"
                self._require_all(tenants, visible | all_rows, flaw)

    def _source(self, region: Region) -> tuple[int, Flow]:
        """A region's writers, and what seeing it written shows."""
        if region not in self._sources:
            writers = same_row = all_rows = 0
            for write in self._covering(region):
                is_seen_whole = (
                    region.begin <= write.region.begin and write.region.end <= region.end
                )
                is_over = is_seen_whole or region.buffer not in self._polled
                writers |= write.tasks
                if is_over or not write.by_columns:
                    same_row |= write.flow.same_row | (write.tasks if is_over else 0)
                    all_rows |= write.flow.all_rows
            self._sources[region] = writers, Flow(same_row, all_rows)
        return self._sources[region]

    def _covering(self, region: Region) -> Sequence[Write]:
        writes = self._writes.get(region.buffer, [])
        first = bisect_right(writes, region.begin, key=lambda x: x.region.end)
        found = writes[first : bisect_left(writes, region.end, key=lambda x: x.region.begin)]
        written = sum(
            min(x.region.end, region.end) - max(x.region.begin, region.begin) for x in found
        )
        is_whole = written == region.end - region.begin or region.buffer in self._pushed
        require(is_whole, f"part of buffer {region.buffer} is never written")
        return found

    def _gather(self) -> None:
        for nth, access in enumerate(self._accesses):
            tile = access.whole_tile
            if tile not in self._tiles:
                self._tiles[tile] = [
                    Write(region, access.body.by_columns) for region in access.writes.values()
                ]
                for write in self._tiles[tile]:
                    self._writes.setdefault(write.region.buffer, []).append(write)
            for write in self._tiles[tile]:
                write.tasks |= 1 << nth
            for region in (*access.reads.values(), *access.writes.values()):
                self._users[region.buffer] |= 1 << nth
        for buffer, writes in self._writes.items():
            writes.sort(key=lambda write: write.region)
            disjoint = all(a.region.end <= b.region.begin for a, b in pairwise(writes))
            require(disjoint, f"race: part of buffer {buffer} is written twice")
        for buffer, start, size in self._program.results:
            self._covering(Region(buffer, start, start + size))
            self._users[buffer] |= 1 << len(self._accesses)  # the caller, who precedes no task

    def _compare_buffers(self) -> None:
        """A buffer may be polled if the iteration resets it last, and nothing else writes there."""
        table = self._program.sections.buffers[
            ["offset", "pitch", "width", "element_bytes"]
        ].tolist()
        arenas = {
            x.buffer
            for a in self._accesses
            if isinstance(a.body, ResetSentinels)
            for x in a.writes.values()
        }
        earlier: dict[int, Memory] = {}
        shared: set[int] = set()
        for buffer in self._writes:
            offset, pitch, width, element_bytes = table[buffer]
            memory = Memory(offset, pitch * element_bytes, width * element_bytes)
            if buffer in arenas:
                self._covering(Region(buffer, 0, width))
            for other, its in earlier.items():
                if memory.overlaps(its):
                    self._tenants[buffer] |= self._users[other]
                    if buffer in arenas and memory.holds(its):
                        self._polled.add(other)
                    else:
                        shared |= {buffer, other}
            earlier[buffer] = memory
        self._polled -= shared

    def _require_all(self, needed: int, known: int, flaw: str) -> None:
        if needed & known != needed:
            nth = (needed & ~known).bit_length() - 1
            is_task = nth < len(self._accesses)
            other = f"task {self._accesses[nth].task}" if is_task else "the caller"
            raise invalid(f"{flaw} {other} is done")
