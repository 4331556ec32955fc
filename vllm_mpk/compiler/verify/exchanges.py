"""Shows that the ranks' programs fit together.

Each has passed the other verifiers alone, on the promise that its peers fill the buffers that it
pushes into. Those buffers are polled, are reset after their last read, and share no memory. The
ranks meet before every iteration. So it remains to show, for one iteration, that each element is
pushed once and is awaited, and that no ranks wait for each other in a circle.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import TYPE_CHECKING

from vllm_mpk.compiler.verify.accesses import Access, invalid, pushed_buffers, require

if TYPE_CHECKING:
    from vllm_mpk.compiler.program import Program

Span = tuple[int, int]


@dataclass
class Exchange:
    """One rank's part in a buffer that all ranks push into."""

    place: tuple[int, int, int, int]  # offset, pitch, width and element size
    pushed: list[Span] = field(default_factory=list)
    after: int = 0  # a bit for each exchange that one of these pushes waits for


def find_exchanges(program: "Program", accesses: list[Access]) -> list[Exchange]:
    """In the order of their places. The accesses come in an order that the program allows."""
    places = program.sections.buffers[["offset", "pitch", "width", "element_bytes"]].tolist()
    buffers = sorted(pushed_buffers(accesses), key=places.__getitem__)
    bits = {buffer: 1 << nth for nth, buffer in enumerate(buffers)}
    exchanges = {buffer: Exchange(places[buffer]) for buffer in buffers}
    awaited: dict[int, set[Span]] = {buffer: set() for buffer in buffers}
    by_sm: defaultdict[int, int] = defaultdict(int)
    by_event: defaultdict[int, int] = defaultdict(int)
    for access in accesses if buffers else ():
        after = by_sm[access.sm] | by_event[access.wait]
        for name, (buffer, begin, end) in access.reads.items():
            after |= bits.get(buffer, 0)
            if buffer in bits and name not in access.body.reads_late:
                awaited[buffer].add((begin, end))
        for buffer, begin, end in access.writes.values():
            if buffer in bits:
                require(access.body.pushes, f"task {access.task} keeps its piece from the peers")
                exchanges[buffer].pushed.append((begin, end))
                exchanges[buffer].after |= after
        by_sm[access.sm] = after
        for event in access.signals:
            by_event[event] |= after
    for buffer, exchange in exchanges.items():
        flaw = f"race: a push into buffer {buffer} may land after its reset"
        require(_reach(awaited[buffer]) == exchange.place[2], flaw)
    return list(exchanges.values())


def check_together(programs: Sequence["Program"]) -> None:
    """Takes every rank's, in their order. Raises ValueError, naming the first flaw."""
    ranks = [(program.rank.index, program.rank.count) for program in programs]
    require(ranks == [(i, len(ranks)) for i in range(len(ranks))], "a rank is missing or repeated")
    # Replicated operators, such as a router, must give the same bits on every rank.
    roundings = {(program.dtype, program.tuning.rounding) for program in programs}
    require(len(roundings) == 1, "the ranks' dtypes or tunings differ")
    layouts = {tuple(x.place for x in program.exchanges) for program in programs}
    require(len(layouts) == 1, "the ranks' shared buffers differ")
    earlier = {}
    for nth, parts in enumerate(zip(*(x.exchanges for x in programs), strict=True)):
        spans = [span for part in parts for span in part.pushed]
        is_filled = _reach(spans) == sum(end - begin for begin, end in spans) == parts[0].place[2]
        require(is_filled, f"race: part of exchange {nth} is pushed twice or never")
        earlier[nth] = [i for x in parts for i in range(x.after.bit_length()) if x.after >> i & 1]
    try:
        TopologicalSorter(earlier).prepare()
    except CycleError as cycle:
        raise invalid(f"deadlock: the exchanges {cycle.args[1]} wait for each other") from None


def _reach(spans: Iterable[Span]) -> int:
    """The first column that none of them covers."""
    reach = 0
    for begin, end in sorted(spans):
        reach = max(reach, end) if begin <= reach else reach
    return reach
