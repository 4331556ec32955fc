"""Runs an encoded program on the CPU. It shows correctness, never speed."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

import numpy as np
import torch

from vllm_mpk import _C
from vllm_mpk.compiler.program import Program
from vllm_mpk.ops.body import Row, Tile
from vllm_mpk.runtime.executor import Executor, StepInputs

POISON = 0xFF  # NaN in every float format


class ReferenceExecutor(Executor):
    """Each step runs the tasks in a new random order that the events allow.

    The SMs' queues are ignored: events alone must keep a program right, wherever its tasks run.
    """

    def __init__(self, program: Program, seed: int = 0) -> None:
        super().__init__(program, torch.device("cpu"))
        self._random = random.Random(seed)

    def bind(
        self, externals: Mapping[str, torch.Tensor], inputs: StepInputs, block_size: int
    ) -> None:
        self._operands, self._inputs = self.resolve(externals), inputs

    def _run(self, rows: int) -> None:
        batch = [self._row(row) for row in range(rows)]
        self.workspace.fill_(POISON)
        written: set[int] = set()
        for task in self.legal_order():
            body = self.program.variants[task["body"]].body
            buffers = self.program.sections.operators[task["op"]]["operands"]["buffer"]
            # A reused buffer holds its last tenant's values, which could pass for right ones.
            if (output := buffers[body.operands.index("output")]) not in written:
                written.add(output)
                self.buffers[output].fill_(torch.nan)
            slots = zip(body.operands, self._operands[task["op"]], buffers, strict=False)
            tensors = {
                name: tensor if buffer == _C.NONE else tensor[:rows]
                for name, tensor, buffer in slots
                if tensor is not None
            }
            body.run(Tile(*task["tile"].item()), batch, tensors)

    def legal_order(self) -> Iterator[np.void]:
        tasks, signals = self.program.sections.tasks, self.program.sections.signals.tolist()
        waiting = defaultdict(list)
        for index, wait in enumerate(tasks[["wait_event", "wait_count"]].tolist()):
            waiting[wait].append(index)
        ready = waiting.pop((_C.NONE, 0))
        counters: Counter[int] = Counter()
        # A uniform choice almost never leaves one task behind for long, and that is the order
        # which shows a missing dependency. So newly ready tasks mostly go first.
        self._random.shuffle(ready)
        while ready:
            choice = self._random.randrange(len(ready)) if self._random.random() < 0.1 else -1
            yield (task := tasks[ready.pop(choice)])
            first = task["first_signal"]
            for event in signals[first : first + task["signal_count"]]:
                counters[event] += 1
                started = waiting.pop((event, counters[event]), [])
                self._random.shuffle(started)
                ready += started

    def _row(self, row: int) -> Row:
        token, position, length, slot, blocks = (tensor[row] for tensor in self._inputs)
        if slot < 0:
            return Row(0, 0, 0, -1, blocks.long())
        return Row(int(token), int(position), max(int(length) - 1, 0), int(slot), blocks.long())
