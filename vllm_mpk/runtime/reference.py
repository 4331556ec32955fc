"""Runs an encoded program on the CPU. It shows correctness, never speed."""

import random
import time
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NoReturn

import numpy as np
import torch

from vllm_mpk import _C
from vllm_mpk.compiler.passes.widening import WIDE_FROM
from vllm_mpk.compiler.program import Program
from vllm_mpk.ops.body import OUTPUTS, Row, Tile
from vllm_mpk.ops.rounds import RequestRounds
from vllm_mpk.ops.sampling import Sampling
from vllm_mpk.runtime.executor import (
    SENTINEL_BYTE,
    Burst,
    Executor,
    Rounds,
    RoundSettings,
    StepInputs,
    shared_bytes,
)
from vllm_mpk.runtime.peers import Peers
from vllm_mpk.runtime.reference_link import Link
from vllm_mpk.runtime.shared_memory import HostMemory


class ReferenceExecutor(Executor):
    """Each iteration runs the tasks in a new random order that the events allow.

    The SMs' queues are ignored: events alone must keep a program right, wherever its tasks run.
    """

    row_limits = (4,)  # Any size would do, and more rows take long.

    def __init__(
        self, program: Program, seed: int = 0, workspace: torch.Tensor | None = None
    ) -> None:
        size = shared_bytes(program)
        super().__init__(
            program, torch.device("cpu"), HostMemory(size) if size else None, workspace
        )
        if program.prefills:
            self.row_limits = (min(program.max_rows, _C.MAX_ROWS),)
        elif program.is_wide:
            self.row_limits = (WIDE_FROM,)
        self._link: Link | None = None
        self._random = random.Random(seed)
        self.use_adapters(())
        self._claims = self._experts_read = 0

    @property
    def claims(self) -> int:
        return self._claims

    @property
    def experts_read(self) -> int:
        return self._experts_read

    def forget(self) -> None:
        super().forget()
        self._claims = self._experts_read = 0

    def bind(
        self, externals: Mapping[str, torch.Tensor], inputs: StepInputs, block_size: int
    ) -> None:
        self._operands, self._inputs, self._block_size = self.resolve(externals), inputs, block_size

    def use_adapters(self, slots: Sequence[int | None]) -> None:
        self._adapters = dict(enumerate(slots))

    def unbind(self) -> None:
        self._operands = []

    def connect(self, peers: Peers, handles: Sequence[tuple[str, int]]) -> None:
        assert isinstance(self.shared, HostMemory)
        self._peers = peers
        self._link = Link(self.program, peers, list(map(self.shared.open, handles)), self._time_out)

    def _run(
        self, rows: int, requests: int, samplings: Sequence[Sampling], burst: Burst | None
    ) -> None:
        batch = [
            self._first_iteration(row, requests, samplings[row] if burst else None)
            for row in range(rows)
        ]
        if burst is None:
            return self._run_iteration(batch)
        started, iterations = time.perf_counter(), burst.tokens.shape[1]
        for iteration in range(iterations):
            self._run_iteration(batch)
            if burst.logits is not None:
                burst.logits[:, iteration] = burst.last.logits
            batch = [self._next_iteration(row) for row in batch]
        self.token_seconds = (time.perf_counter() - started) / iterations
        for index, row in enumerate(batch):
            burst.tokens[index, : len(row.sampled)] = torch.tensor(row.sampled)
            burst.counts[index] = len(row.sampled)

    def _run_rounds(self, settings: RoundSettings, results: Rounds) -> None:
        requests, size = len(settings.samplings), self.program.max_queries
        batch, states = [], []
        for request, sampling in enumerate(settings.samplings):
            own = range(request * size, (request + 1) * size)
            rows = [self._first_iteration(row, requests, sampling) for row in own]
            assert all(row.request == request for row in rows), "a request lacks some drafts"
            state = RequestRounds(
                rows[0].position,
                rows[0].past,
                self._block_size,
                settings.rounds,
                tuple(settings.acceptance),
                history_row=settings.history_rows[request] if settings.history_rows else 0,
                tokens=self._inputs.token_ids[own].tolist(),
            )
            states.append(state)
            batch += [row._replace(rounds=state) for row in rows]
        started = time.perf_counter()
        for _ in range(settings.rounds):
            self._run_iteration(batch)  # Its boundaries advance the rows.
        self.token_seconds = (time.perf_counter() - started) / settings.rounds
        results.accepted.fill_(-1)
        for request, state in enumerate(states):
            results.tokens[request, : len(state.made)] = torch.tensor(state.made)
            results.counts[request] = len(state.made)
            results.accepted[request, : len(state.accepted)] = torch.tensor(state.accepted)
            results.drafts[request] = torch.tensor(state.tokens[1:])

    def _run_iteration(self, batch: list[Row]) -> None:
        self.workspace.fill_(SENTINEL_BYTE)
        written = {_C.NONE}  # An absent operand has no buffer to fill.
        claimants: dict[int, list[int]] = {}  # Each pool lists the part that takes each item.
        if self._link:
            self._link.meet()
        for task in self.legal_order(len(batch)):
            body = self.program.variants[task["body"]].body
            buffers = self.program.sections.operators[task["op"]]["operands"]["buffer"]
            # A reused buffer holds its last tenant's values, which could pass for right ones.
            for name, buffer in zip(body.operands, buffers, strict=False):
                if name in OUTPUTS and buffer not in written and not body.pushes:
                    written.add(buffer)
                    self.buffers[buffer][: len(batch)].fill_(torch.nan)
            slots = zip(body.operands, self._operands[task["op"]], buffers, strict=False)
            tile = Tile(*task["tile"].item())
            own = slice(tile.part, None, tile.parts) if body.deals_rows else slice(None)
            tensors = {
                name: tensor if buffer == _C.NONE else tensor[: len(batch)][own]
                for name, tensor, buffer in slots
                if tensor is not None
            }
            self._experts_read += body.experts_counted(tile, batch, tensors)
            if (items := body.ragged_items(batch)) > tile.parts:
                for item in self._claim(tile, items, claimants.setdefault(task["pool"], [])):
                    body.run(tile._replace(part=item, parts=items), batch, tensors)
            elif not body.deals_rows:
                body.run(tile, batch, tensors)
            elif batch[own]:
                body.run(tile, batch[own], tensors)
            if self._link and body.pushes:
                self._link.push(tensors["output"][:, tile.begin : tile.end])

    def _claim(self, tile: Tile, items: int, claimants: list[int]) -> list[int]:
        """A part has the item of its own number. Any part may be the one to claim each other."""
        if not claimants:
            claimed = self._random.choices(range(tile.parts), k=items - tile.parts)
            claimants += [*range(tile.parts), *claimed]
            self._claims += len(claimed)
        return [item for item, part in enumerate(claimants) if part == tile.part]

    def legal_order(self, rows: int = 0) -> Iterator[np.void]:
        forwards = [self.program.forwards[op] for op in self.program.sections.tasks["op"].tolist()]
        counters: Counter[int] = Counter()
        for forward in range(max(forwards) + 1):  # On every SM, a boundary keeps them in order.
            own = [index for index, its in enumerate(forwards) if its == forward]
            yield from self._in_any_order(own, counters, rows)

    def _in_any_order(self, own: list[int], counters: Counter[int], rows: int) -> Iterator[np.void]:
        tasks, signals = self.program.sections.tasks, self.program.sections.signals.tolist()
        waiting: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
        ready: list[int] = []
        for index, wait in zip(own, tasks[own][["wait_event", "wait_count"]].tolist(), strict=True):
            (ready if counters[wait[0]] == wait[1] else waiting[wait]).append(index)
        # A uniform choice almost never leaves one task behind for long, and that is the order
        # which shows a missing dependency. So newly ready tasks mostly go first.
        self._random.shuffle(ready)
        held: list[int] = []  # These lack a peer's piece.
        while ready or held:
            if self._link and not ready:
                ready, held = self._link.await_any(held, rows), []
            choice = self._random.randrange(len(ready)) if self._random.random() < 0.1 else -1
            index = ready.pop(choice)
            if self._link and not self._link.lets_run(index, rows):
                held.append(index)
                continue
            yield (task := tasks[index])
            first = task["first_signal"]
            for event in signals[first : first + task["signal_count"]]:
                counters[event] += 1
                started = waiting.pop((event, counters[event]), [])
                self._random.shuffle(started)
                ready += started
        if waiting:
            nearest = min(waiting, key=lambda wait: wait[1] - counters[wait[0]])
            self._time_out(_C.EVENT_WAIT, waiting[nearest][0], nearest[0])

    def _time_out(self, wait: int, task: int, awaited: int) -> NoReturn:
        """Records the fault and fails with a bare error, as the kernel does."""
        sm = self.program.sections.queue_starts.searchsorted(task % _C.NONE, "right") - 1
        self._faults[wait] = wait, sm, task, awaited
        raise RuntimeError("the step did not finish")

    def _first_iteration(self, index: int, requests: int, sampling: Sampling | None) -> Row:
        inputs, starts = self._inputs, list(range(requests + 1))
        if inputs.query_starts is not None:
            starts = inputs.query_starts[: requests + 1].tolist()
        request = min(bisect_right(starts, index), requests) - 1
        earlier, later = index - starts[request], starts[request + 1] - 1 - index
        assert earlier + later < self.program.max_queries, "a request has too many rows"
        token, position = max(int(inputs.token_ids[index]), 0), int(inputs.positions[index])
        past, slot = max(int(inputs.lengths[request]) - 1 - later, 0), int(inputs.slots[index])
        blocks = inputs.block_table[request].long()
        row = Row(token, position, past, slot, blocks, sampling, [], request, earlier, later)
        row = row._replace(adapter=self._adapters.get(index))
        return row if slot >= 0 and later >= 0 else row.idle()

    def _next_iteration(self, row: Row) -> Row:
        assert row.sampling is not None
        budget, stops = row.sampling.budget, row.sampling.stops
        if row.slot < 0 or len(row.sampled) == budget or row.sampled[-1] in stops:
            return row.idle()
        page, offset = divmod(row.past + 1, self._block_size)
        slot = int(row.blocks[page]) * self._block_size + offset
        return row._replace(
            token=row.sampled[-1], position=row.position + 1, past=row.past + 1, slot=slot
        )
