"""Shows that the ranks' programs fit together.

An exchange is a buffer that all ranks push into. Each rank has passed the other verifiers alone, on
the promise that its peers fill those buffers. They are polled, share no memory, and have their
sentinels reset after their last read. The ranks meet before every iteration. So it remains to show,
for one iteration, that each element is pushed once and is awaited, and that the waits between the
ranks form no cycle.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from vllm_mpk.compiler.sections import Sections
from vllm_mpk.compiler.verify.accesses import Access, invalid, pushed_buffers, require

Span = tuple[int, int]


class ExchangeSet(NamedTuple):
    """Holds every exchange below `prefix`, and `others`. Ranks go in order, so those are few."""

    prefix: int = 0
    others: frozenset[int] = frozenset()

    def union(self, other: "ExchangeSet") -> "ExchangeSet":
        if self == other:
            return self
        prefix, members = max(self.prefix, other.prefix), self.others | other.others
        while prefix in members:
            prefix += 1
        return ExchangeSet(prefix, frozenset(x for x in members if x > prefix))

    def add(self, exchange: int) -> "ExchangeSet":
        if exchange < self.prefix:
            return self
        return self.union(ExchangeSet(0, frozenset([exchange])))


@dataclass
class Exchange:
    """One rank's share in an exchange."""

    layout: tuple[int, int, int, int]  # The buffer has this offset, pitch, width and element size.
    pushed: list[Span] = field(default_factory=list)
    after: ExchangeSet = field(default_factory=ExchangeSet)  # Some push waits for each of these.

    @property
    def width(self) -> int:
        return self.layout[2]


def find_exchanges(sections: Sections, accesses: list[Access]) -> list[Exchange]:
    """Returns them in the order of their offsets. The accesses are in topological order."""
    layouts = sections.buffers[["offset", "pitch", "width", "element_bytes"]].tolist()
    buffers = sorted(pushed_buffers(accesses), key=layouts.__getitem__)
    numbers = {buffer: nth for nth, buffer in enumerate(buffers)}
    exchanges = {buffer: Exchange(layouts[buffer]) for buffer in buffers}
    awaited: dict[int, set[Span]] = {buffer: set() for buffer in buffers}
    by_sm: defaultdict[int, ExchangeSet] = defaultdict(ExchangeSet)
    by_event: defaultdict[int, ExchangeSet] = defaultdict(ExchangeSet)
    for access in accesses if buffers else ():
        after = by_sm[access.sm].union(by_event[access.wait])
        for name, (buffer, begin, end) in access.reads.items():
            if buffer in numbers:
                after = after.add(numbers[buffer])
                if name not in access.body.reads_late:
                    awaited[buffer].add((begin, end))
        for buffer, begin, end in access.writes.values():
            if exchange := exchanges.get(buffer):
                require(access.body.pushes, f"task {access.task} keeps its piece from the peers")
                exchange.pushed.append((begin, end))
                exchange.after = exchange.after.union(after)
        by_sm[access.sm] = after
        for event in access.signals:
            by_event[event] = by_event[event].union(after)
    for buffer, exchange in exchanges.items():
        flaw = f"race: a push into buffer {buffer} may land after its reset"
        require(_first_gap(awaited[buffer]) == exchange.width, flaw)
    return list(exchanges.values())


def check_exchanges(ranks: Sequence[Sequence[Exchange]]) -> None:
    """Takes each rank's exchanges. Raises ValueError, naming the first flaw."""
    layouts = {tuple(exchange.layout for exchange in exchanges) for exchanges in ranks}
    require(len(layouts) == 1, "the ranks' shared buffers differ")
    # The node range(n) stands for all the exchanges below n, which keeps the edges few.
    waits: TopologicalSorter[int | range] = TopologicalSorter()
    for nth, shares in enumerate(zip(*ranks, strict=True)):
        spans = [span for share in shares for span in share.pushed]
        is_filled = _first_gap(spans) == sum(end - begin for begin, end in spans) == shares[0].width
        require(is_filled, f"race: part of exchange {nth} is pushed twice or never")
        waits.add(range(nth + 1), range(nth), nth)
        for share in shares:
            waits.add(nth, range(share.after.prefix), *share.after.others)
    try:
        waits.prepare()
    except CycleError as error:
        cycle = [node for node in error.args[1][1:] if isinstance(node, int)]
        raise invalid(f"deadlock: the exchanges {[*cycle, cycle[0]]} wait for each other") from None


def _first_gap(spans: Iterable[Span]) -> int:
    """Returns the first column that no span covers."""
    gap = 0
    for begin, end in sorted(spans):
        if begin <= gap:
            gap = max(gap, end)
    return gap
