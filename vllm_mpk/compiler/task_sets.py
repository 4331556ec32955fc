"""Sets of tasks whose cost does not grow with the program.

The compiler and the race verifier ask which tasks precede each task. A bit mask over all tasks
would make that quadratic in the layers. But the sets of neighbouring tasks differ only in their
recent members, so a set is a persistent list of blocks, latest first, and sets share their tails:

    (block 7, 0011) ─┐
    (block 7, 0110) ─┴─> (block 6, 1111) ─┐
                         (block 6, 0101) ─┴─> (block 5, 1111) ─> ... ─> EMPTY

Each distinct tail is stored once, under a number, and the result of an operation on two tails is
memoised. An operation therefore visits only the blocks that no earlier one has met in that pair.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from operator import or_

# A set is its latest block, the members of that block as a bit mask, and the number of its tail.
# Only EMPTY has a mask of 0, so equal sets are equal tuples.
TaskSet = tuple[int, int, int]
EMPTY: TaskSet = (0, 0, 0)
BLOCK_TASKS = 2048  # This is about three layers on 132 SMs, so most operations stay in one block.

_Memo = dict[tuple[int, int], int]


class TaskSets:
    """Makes and combines sets of task indices. A set means nothing to another instance."""

    def __init__(self) -> None:
        self._tails = [EMPTY]
        self._numbers = {EMPTY: 0}
        self._unions: _Memo = {(0, 0): 0}
        self._differences: _Memo = {(0, 0): 0}

    def of(self, tasks: Iterable[int]) -> TaskSet:
        masks: defaultdict[int, int] = defaultdict(int)
        for task in tasks:
            masks[task // BLOCK_TASKS] |= 1 << task % BLOCK_TASKS
        result = EMPTY
        for block in sorted(masks):
            result = block, masks[block], self._number(result)
        return result

    def add(self, tasks: TaskSet, task: int) -> TaskSet:
        block, bit = divmod(task, BLOCK_TASKS)
        if block == tasks[0]:
            return block, tasks[1] | 1 << bit, tasks[2]
        return self.union(tasks, (block, 1 << bit, 0))

    def union(self, a: TaskSet, b: TaskSet) -> TaskSet:
        if not (a[1] and b[1]):
            return a if a[1] else b
        if a[0] == b[0] and (tail := self._unions.get((a[2], b[2]))) is not None:
            return a[0], a[1] | b[1], tail
        return self._combine(a, b, or_, self._unions)

    def union_all(self, sets: Iterable[TaskSet]) -> TaskSet:
        """The earliest go first, since adding to an old block copies all the blocks after it."""
        return reduce(self.union, sorted(set(sets)), EMPTY)

    def difference(self, a: TaskSet, b: TaskSet) -> TaskSet:
        if a[0] == b[0] and (tail := self._differences.get((a[2], b[2]))) is not None:
            mask = _and_not(a[1], b[1])
            return (a[0], mask, tail) if mask else self._tails[tail]
        return self._combine(a, b, _and_not, self._differences)

    def is_subset(self, a: TaskSet, b: TaskSet) -> bool:
        """The first test spares a difference that would copy all of the later blocks of `a`."""
        return a[0] <= b[0] and self.difference(a, b) == EMPTY

    def members(self, tasks: TaskSet) -> Iterator[int]:
        """The latest comes first."""
        while tasks != EMPTY:
            block, mask, tail = tasks
            while mask:
                bit = mask.bit_length() - 1
                yield block * BLOCK_TASKS + bit
                mask ^= 1 << bit
            tasks = self._tails[tail]

    def _combine(
        self, a: TaskSet, b: TaskSet, operation: Callable[[int, int], int], memo: _Memo
    ) -> TaskSet:
        """Walks down to a pair of tails whose result is known, and builds the rest on that."""
        walked = []
        while True:
            block = max(a[0], b[0])
            _, a_mask, a_tail = a if a[0] == block else (block, 0, self._number(a))
            _, b_mask, b_tail = b if b[0] == block else (block, 0, self._number(b))
            walked.append((block, operation(a_mask, b_mask), (a_tail, b_tail)))
            if (a_tail, b_tail) in memo:
                break
            a, b = self._tails[a_tail], self._tails[b_tail]
        result = self._tails[memo[a_tail, b_tail]]
        for block, mask, tails in reversed(walked):
            memo[tails] = self._number(result)
            if mask:
                result = block, mask, memo[tails]
        return result

    def _number(self, tail: TaskSet) -> int:
        number = self._numbers.setdefault(tail, len(self._tails))
        if number == len(self._tails):
            self._tails.append(tail)
        return number


def _and_not(a: int, b: int) -> int:
    return a ^ (a & b)
