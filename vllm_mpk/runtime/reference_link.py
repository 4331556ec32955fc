"""The reference executor's link to its peers. It does in host memory what peers.cuh does."""

import time
from collections.abc import Callable
from typing import NoReturn

import torch

from vllm_mpk import _C
from vllm_mpk.compiler.program import Program
from vllm_mpk.compiler.verify.accesses import Region, decode, pushed_buffers
from vllm_mpk.runtime.executor import ARRIVAL_BYTES, arrival_flags, probe_flags
from vllm_mpk.runtime.peers import Peers

LONGEST_POLL_SECONDS = 1.0  # A longer gap was a pause of this process, which does not count.


class Link:
    def __init__(
        self,
        program: Program,
        peers: Peers,
        memories: list[torch.Tensor],
        time_out: Callable[[int, int, int], NoReturn],
    ) -> None:
        """`memories` has each rank's flags and workspace."""
        self._program, self._peers, self._time_out = program, peers, time_out
        self._memories, self._rank, self._epoch = memories, program.rank.index, 0
        self._arrivals = [arrival_flags(x)[: len(memories)] for x in memories]
        for memory in memories:
            probe_flags(memory)[self._rank] = 1
        accesses = decode(program.sections, program.variants)
        pushed = pushed_buffers(accesses)
        self._pieces = {
            access.task: [self._bits(x) for x in access.reads.values() if x.buffer in pushed]
            for access in accesses
        }

    def meet(self) -> None:
        """This is the barrier across ranks, which starts each iteration."""
        self._epoch += 1
        for arrivals in self._arrivals:
            arrivals[self._rank] = self._epoch

        def late_rank() -> int | None:
            reached = self._arrivals[self._rank].tolist()
            return next((rank for rank, x in enumerate(reached) if x < self._epoch), None)

        self._await(_C.NONE, late_rank)

    def push(self, piece: torch.Tensor) -> None:
        """Copies a piece from this rank's workspace to the same place in the others."""
        piece.masked_fill_(piece.isnan(), torch.nan)  # Another NaN could be the sentinel.
        place = piece.shape, piece.stride(), piece.storage_offset()
        for rank, memory in enumerate(self._memories):
            if rank != self._rank:
                memory.view(piece.dtype).as_strided(*place).copy_(piece)

    def lets_run(self, task: int, rows: int) -> bool:
        """Says whether all of the task's pieces have arrived."""
        self._peers.pause(is_waiting=False)
        return self._late_rank(task, rows) is None

    def await_any(self, tasks: list[int], rows: int) -> list[int]:
        """Returns the tasks, once one of them has all its pieces."""

        def late_rank() -> int | None:
            late = [self._late_rank(task, rows) for task in tasks]
            return None if None in late else late[0]

        self._await(tasks[0], late_rank)
        return tasks

    def _await(self, task: int, late_rank: Callable[[], int | None]) -> None:
        waited, last_poll = 0.0, time.monotonic()
        while (rank := late_rank()) is not None:
            if waited >= self._peers.timeout_seconds:
                self._time_out(_C.PEER_WAIT, task, rank)
            self._peers.pause(is_waiting=True)
            now = time.monotonic()
            waited += min(now - last_poll, LONGEST_POLL_SECONDS)
            last_poll = now

    def _late_rank(self, task: int, rows: int) -> int | None:
        late = (senders[(bits[:rows] == -1).any(0)] for bits, senders in self._pieces[task])
        return min((int(ranks[0]) for ranks in late if len(ranks)), default=None)

    def _bits(self, region: Region) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns a region as integers, and the rank that pushes each of its columns."""
        fields = ["offset", "pitch", "width", "element_bytes"]
        offset, pitch, width, size = self._program.sections.buffers[region.buffer][fields].item()
        memory = self._memories[self._rank][ARRIVAL_BYTES + offset :]
        rows = memory.view({2: torch.int16, 4: torch.int32}[size])
        bits = rows.as_strided((self._program.count("rows"), width), (pitch, 1))[
            :, region.begin : region.end
        ]
        return bits, torch.arange(region.begin, region.end) * len(self._memories) // width
