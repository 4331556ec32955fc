"""What both executors share: the workspace, and operands resolved to tensors."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from vllm_mpk import _C
from vllm_mpk.compiler.program import Program
from vllm_mpk.compiler.sections import Result
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ops.sampling import Sampling
from vllm_mpk.runtime.peers import Peers
from vllm_mpk.runtime.shared_memory import DeviceMemory, HostMemory

SENTINEL_BYTE = _C.SENTINEL & 0xFF  # Repeated, it is a NaN in every float format.
ARRIVAL_BYTES = _C.MAX_RANKS * _C.COUNTER_STRIDE * 4  # They precede a shared workspace.
CAUSES_FIRST = (_C.PEER_WAIT, _C.EVENT_WAIT, _C.RING_WAIT, _C.QUEUE_WAIT)  # Each stalls the next.
INPUT_DTYPES = (torch.int32, torch.int64, torch.int32, torch.int64, torch.int32, torch.int32)


class StepInputs(NamedTuple):
    """Tensors that the caller refills before each step. A row with a negative slot is padding.

    A row is one new token. Each request has one, or else the rows that `query_starts` gives it.
    """

    token_ids: torch.Tensor  # int32
    positions: torch.Tensor  # int64
    lengths: torch.Tensor  # int32, by request, with the new tokens
    slots: torch.Tensor  # int64
    block_table: torch.Tensor  # int32, [requests, blocks]
    query_starts: torch.Tensor | None = None  # int32, with one more entry for the last one's end

    @staticmethod
    def empty(blocks: int, device: torch.device, rows: int = _C.MAX_ROWS) -> "StepInputs":
        """Allocates inputs for so many requests, with one row each."""
        shapes = [(rows,)] * 4 + [(rows, blocks)]
        pairs = zip(shapes, INPUT_DTYPES, strict=False)
        return StepInputs(*(torch.zeros(x, dtype=dtype, device=device) for x, dtype in pairs))


class Outputs(NamedTuple):
    """Views of the workspace, which the next step overwrites. An absent one has no columns."""

    logits: torch.Tensor
    hidden: torch.Tensor
    residual: torch.Tensor
    named: Mapping[str, torch.Tensor]


class Burst(NamedTuple):
    """Only the first `counts` of each row's tokens are written."""

    tokens: torch.Tensor  # int64, [rows, the largest budget]
    counts: torch.Tensor  # int32
    last: Outputs  # These are the final iteration's, for the rows that reached it.
    logits: torch.Tensor | None = None  # If asked for, [rows, the largest budget, vocabulary]


class RoundSettings(NamedTuple):
    """Every request has a row for its last token, and one for each draft."""

    samplings: Sequence[Sampling]  # A request starts no round past its budget or a stop token.
    rounds: int
    acceptance: Sequence[float]  # If given, draft j is accepted at this rate once the earlier are.
    history_rows: Sequence[int]  # These are the requests' rows of the token history, for n-gram.


class Rounds(NamedTuple):
    """Only the first `counts` of each request's tokens are written."""

    tokens: torch.Tensor  # int64, [requests, rounds * (drafts + 1)]
    counts: torch.Tensor  # int32
    accepted: torch.Tensor  # int32, [requests, rounds], with -1 for a round that it did not run
    drafts: torch.Tensor  # int64, [requests, drafts], for the next step
    last: Outputs  # These are the target's in the final round, for the requests that reached it.


def shared_bytes(program: Program) -> int:
    """Returns how much memory the rank's peers must be able to map."""
    return ARRIVAL_BYTES + program.count("workspace_bytes") if program.rank.count > 1 else 0


def arrival_flags(shared: torch.Tensor) -> torch.Tensor:
    """A shared memory starts with a cache line for each rank. This is the first word of each."""
    return shared[:ARRIVAL_BYTES].view(torch.int32)[:: _C.COUNTER_STRIDE]


def probe_flags(shared: torch.Tensor) -> torch.Tensor:
    """This is the second word of each."""
    return shared[:ARRIVAL_BYTES].view(torch.int32)[1 :: _C.COUNTER_STRIDE]


class Executor(ABC):
    row_limits: tuple[int, ...]  # Batches of these sizes between them run all of its code.
    adjusting: tuple[bool, ...] = (True,)  # So do bursts that do and do not have adjustments.
    token_seconds: float | None = None  # An iteration of a recent burst took this long.

    def __init__(
        self,
        program: Program,
        device: torch.device,
        shared: DeviceMemory | HostMemory | None,
        workspace: torch.Tensor | None = None,
    ) -> None:
        """Programs that poll nothing keep nothing between steps, so they may share a workspace."""
        self.program, self.shared = program, shared
        self._peers: Peers | None = None
        self.iterations = 0
        self._faults = np.zeros(_C.WAIT_KINDS, _C.FAULT)  # They are never cleared.
        if shared:
            self.arrivals, self.workspace = shared.tensor().tensor_split([ARRIVAL_BYTES])
            self.arrivals.zero_()
        elif workspace is not None:
            self.workspace = workspace
        else:
            size = program.count("workspace_bytes")
            self.workspace = torch.empty(size, dtype=torch.uint8, device=device)
        self.workspace.fill_(SENTINEL_BYTE)
        self.buffers = [
            self._buffer(
                *(int(buffer[field]) for field in ("offset", "pitch", "width", "element_bytes"))
            )
            for buffer in program.sections.buffers
        ]
        self._outputs = list(map(self._outputs_of, range(program.count("rows") + 1)))

    @property
    @abstractmethod
    def claims(self) -> int:
        """Counts the tasks that were dispatched at run time, to whichever SM was free."""

    @property
    @abstractmethod
    def experts_read(self) -> int:
        """An expert counts once for a layer and iteration, however many rows chose it."""

    @abstractmethod
    def bind(
        self, externals: Mapping[str, torch.Tensor], inputs: StepInputs, block_size: int
    ) -> None:
        """Points the program at weights, caches and inputs. Call it again whenever one moves."""

    @abstractmethod
    def use_adapters(self, slots: Sequence[int | None]) -> None:
        """Gives the rows of later steps these adapters. Any further rows have none."""

    @abstractmethod
    def unbind(self) -> None:
        """Lets go of the bound tensors."""

    @abstractmethod
    def connect(self, peers: Peers, handles: Sequence[Any]) -> None:
        """Maps every rank's `shared` memory by its handle, and sets a probe flag in each."""

    def require_probes(self) -> None:
        """Call it once all ranks have connected. Stores to a mapping may silently be lost."""
        arrived = probe_flags(self.arrivals)[: self.program.rank.count].tolist()
        if not all(arrived):
            raise UnsupportedError(
                f"peer access does not work: a store from rank {arrived.index(0)} did not arrive"
            )

    @abstractmethod
    def _run(
        self, rows: int, requests: int, samplings: Sequence[Sampling], burst: Burst | None
    ) -> None: ...

    @abstractmethod
    def _run_rounds(self, settings: RoundSettings, results: Rounds) -> None: ...

    def step(self, rows: int, requests: int | None = None) -> Outputs:
        self._run(rows, requests or rows, (), None)
        self.iterations += 1
        return self._outputs[rows]

    def burst(self, samplings: Sequence[Sampling], keeps_logits: bool = False) -> Burst:
        rows, iterations = len(samplings), max(sampling.budget for sampling in samplings)
        # The tensors are new, since an engine may still be copying the last burst's to the host.
        tokens = self.workspace.new_empty((rows, iterations), dtype=torch.int64)
        burst = Burst(tokens, tokens.new_empty(rows, dtype=torch.int32), self._outputs[rows])
        if keeps_logits:  # The kernel writes whole vectors of 16 bytes.
            size = self.program.logits.size
            padded = burst.last.logits.new_empty(rows, iterations, size + -size % 8)
            burst = burst._replace(logits=padded[..., :size])
        self._run(rows, rows, samplings, burst)
        self.iterations += iterations
        return burst

    def speculate(self, settings: RoundSettings) -> Rounds:
        requests, drafts = len(settings.samplings), self.program.drafts
        new = self.workspace.new_empty
        results = Rounds(
            tokens=new((requests, settings.rounds * (drafts + 1)), dtype=torch.int64),
            counts=new(requests, dtype=torch.int32),
            accepted=new((requests, settings.rounds), dtype=torch.int32),
            drafts=new((requests, drafts), dtype=torch.int64),
            last=self._outputs[requests * (drafts + 1)],
        )
        self._run_rounds(settings, results)
        self.iterations += settings.rounds
        return results

    def forget(self) -> None:
        """Leaves the steps so far out of the counts and timings."""
        self.iterations, self.token_seconds = 0, None

    def fault(self) -> str | None:
        """Describes the wait that ran out and stopped an earlier step, if one did."""
        if not (expired := [x for x in CAUSES_FIRST if self._faults["wait"][x]]):
            return None
        wait, sm, task, event = self._faults[expired[0]].item()
        if wait == _C.EVENT_WAIT and task == _C.NONE:
            awaited = f"event {event}, which ends an iteration"
        elif wait == _C.EVENT_WAIT:
            body = self.program.variants[self.program.sections.tasks["body"][task]].body
            awaited = f"event {event}, which starts task {task} ({type(body).__name__})"
        elif wait == _C.PEER_WAIT:
            what = "to start the step" if task == _C.NONE else f"to send its piece to task {task}"
            awaited = f"rank {event} {what}"
        else:
            awaited = {_C.QUEUE_WAIT: "its task queue", _C.RING_WAIT: "its ring"}[wait]
        rank = self.program.rank
        waiter = f"SM {sm} of rank {rank.index}" if rank.count > 1 else f"SM {sm}"
        return f"The megakernel timed out: {waiter} waited for {awaited}."

    def resolve(self, externals: Mapping[str, torch.Tensor]) -> list[list[torch.Tensor | None]]:
        """Returns every operator's operands, by slot."""

        def view(buffer: int, external: int, start: int, size: int) -> torch.Tensor | None:
            if buffer != _C.NONE:
                return self.buffers[buffer][:, start : start + size]
            if external != _C.NONE:
                return externals[self.program.externals[external]][start : start + size]
            return None

        operands = self.program.sections.operators["operands"]
        fields = operands[["buffer", "external", "start", "size"]].tolist()
        return [[view(*operand) for operand in operator] for operator in fields]

    def _buffer(self, offset: int, pitch: int, width: int, element_bytes: int) -> torch.Tensor:
        dtype = torch.float32 if element_bytes == 4 else self.program.dtype
        shape = self.program.count("rows"), width
        return self.workspace[offset:].view(dtype).as_strided(shape, (pitch, 1))

    def _outputs_of(self, rows: int) -> Outputs:
        def view(result: Result) -> torch.Tensor:
            return self.buffers[result.buffer][:rows, result.start : result.start + result.size]

        program = self.program
        named = {name: view(result) for name, result in program.named.items()}
        return Outputs(view(program.logits), view(program.hidden), view(program.residual), named)
