"""Runs an encoded program as the megakernel."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from vllm_mpk import _C
from vllm_mpk.compiler.inspection import operator_bodies
from vllm_mpk.compiler.program import Program
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ops.sampling import Sampling
from vllm_mpk.ops.wide_linear import INPUT_BOX_ROWS
from vllm_mpk.runtime.build import ENTRY, Cubin, KernelKind, build, row_limits
from vllm_mpk.runtime.driver import Kernel
from vllm_mpk.runtime.executor import (
    Burst,
    Executor,
    Rounds,
    RoundSettings,
    StepInputs,
    probe_flags,
    shared_bytes,
)
from vllm_mpk.runtime.peers import Peers
from vllm_mpk.runtime.shared_memory import DeviceHandle, DeviceMemory
from vllm_mpk.runtime.tensor_maps import encode_tensor_map

PROBE_ENTRY = "probe_peers"  # A rank's cubins hold this kernel too.
TIMED_EVERY = 8  # Only one burst in this many is timed, since that costs a few microseconds.
TRACED_STEPS = 20  # The last is kept, when caches and clocks have settled.
_SETTINGS = list(Sampling._fields[:-1])  # The adjustment comes last, and has a struct of its own.


class CudaExecutor(Executor):
    adjusting = (False, True)
    shared_memory = DeviceMemory
    encode_tensor_map = staticmethod(encode_tensor_map)

    def __init__(
        self,
        program: Program,
        cubins: Mapping[KernelKind, Cubin],
        device: torch.device,
        workspace: torch.Tensor | None = None,
    ) -> None:
        size = shared_bytes(program)
        super().__init__(
            program, device, self.shared_memory(size, device) if size else None, workspace
        )
        self._device, self._sms = device, program.count("sms")
        self._kernel_limits, sections = row_limits(program), program.sections
        self.row_limits = self._kernel_limits
        if program.is_wide:  # Its one kernel has a main loop for each multiple of these rows.
            self.row_limits = (*range(INPUT_BOX_ROWS, program.count("rows") + 1, INPUT_BOX_ROWS),)
        self._bindings = np.zeros(sections.operators["operands"].shape, _C.BINDING)
        counted_events = program.count("counted_events")
        maps = sum(len(x.boxes()) for x in operator_bodies(program)) if program.is_wide else 0
        self.memory = {
            "tasks": self._upload(sections.tasks),
            "queue_starts": self._upload(sections.queue_starts),
            "signals": self._upload(sections.signals),
            "bindings": self._upload(self._bindings),
            "counters": self._upload(np.zeros((counted_events, _C.COUNTER_STRIDE), "u4")),
            "epochs": self._upload(np.zeros(self._sms, "u4")),
            "pools": self._upload(np.zeros((program.count("pools"), _C.COUNTER_STRIDE), "u4")),
            "claims": torch.zeros(2, dtype=torch.int64, device=device),
            "tensor_maps": torch.zeros(maps, _C.TENSOR_MAP_BYTES, dtype=torch.uint8, device=device),
            # Host memory stays readable after a trap.
            "faults": self._pinned(self._faults.nbytes),
        }
        self._faults = self.memory["faults"].numpy().view(_C.FAULT)
        self._launch = np.zeros(1, _C.WIDE_LAUNCH if program.is_wide else _C.LAUNCH)
        for field, tensor in self.memory.items():
            self._launch[field] = tensor.data_ptr()
        self._launch["counted_events"] = counted_events
        self.use_adapters(())
        self._launch["end_event"] = end = program.count("end_event")
        self._launch["end_count"] = np.count_nonzero(sections.signals == end)
        self._timer = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        self._bursts = self._timed_iterations = 0
        self._traced_kernels: dict[int, Kernel] = {}
        self.load(cubins)

    def load(self, cubins: Mapping[KernelKind, Cubin]) -> None:
        """An executor may be made with none, while they are still being built."""
        self._kernels = {kind: self._load(cubin, ENTRY) for kind, cubin in cubins.items()}
        if self.shared and cubins:
            self._probe = self._load(cubins[KernelKind(self.row_limits[-1])], PROBE_ENTRY)

    @property
    def claims(self) -> int:
        return int(self.memory["claims"][0])

    @property
    def experts_read(self) -> int:
        return int(self.memory["claims"][1])

    def bind(
        self, externals: Mapping[str, torch.Tensor], inputs: StepInputs, block_size: int
    ) -> None:
        operators = zip(operator_bodies(self.program), self.resolve(externals), strict=True)
        maps: list[bytes] = []
        for bindings, (body, operands) in zip(self._bindings, operators, strict=True):
            boxes = body.boxes()
            for name, binding, tensor in zip(body.operands, bindings, operands, strict=False):
                if tensor is not None:
                    self._require_readable(tensor, is_strided=name in body.strided)
                    binding["address"] = tensor.data_ptr()
                    binding["strides"] = (*tensor.stride(), 0, 0)[:3]
                    if name in boxes:
                        binding["address"] = self.memory["tensor_maps"][len(maps)].data_ptr()
                        maps.append(self.encode_tensor_map(tensor, boxes[name]))
        if maps:
            encoded = self._upload(np.frombuffer(b"".join(maps), "u1")).view(len(maps), -1)
            self.memory["tensor_maps"][: len(maps)] = encoded
            self._launch["num_tensor_maps"] = len(maps)
        self.memory["bindings"].copy_(self._upload(self._bindings))
        step = self._launch["step"]
        for field, tensor in inputs._asdict().items():
            owner = self._launch["speculation"] if field == "query_starts" else step
            owner[field] = 0 if tensor is None else tensor.data_ptr()
        step["block_table_stride"], step["block_size"] = inputs.block_table.stride(0), block_size
        self._bound = [*externals.values(), *inputs]  # The kernel holds only their addresses.

    def use_adapters(self, slots: Sequence[int | None]) -> None:
        adapters, active = self._launch["adapters"], sorted({x for x in slots if x is not None})
        adapters["count"], adapters["by_row"] = len(active), _C.NO_ADAPTER
        adapters["active"][0, : len(active)] = active
        adapters["by_row"][0, : len(slots)] = [_C.NO_ADAPTER if x is None else x for x in slots]

    def unbind(self) -> None:
        self._bound = []

    def connect(self, peers: Peers, handles: Sequence[DeviceHandle]) -> None:
        assert isinstance(self.shared, DeviceMemory)
        self._peers, own, fields = peers, self.arrivals.data_ptr(), self._launch["peers"]
        fields["offsets"][0, : len(handles)] = [self.shared.open(x) - own for x in handles]
        fields["arrivals"], fields["rank"] = own, self.program.rank.index
        fields["probes"] = probe_flags(self.arrivals).data_ptr()
        self._pass_timeout(peers)
        self._require_residency()
        self._probe.launch(1, _C.MAX_RANKS)
        self._synchronize()

    def _pass_timeout(self, peers: Peers) -> None:
        ticks = min(peers.timeout_seconds * 1e9 / _C.TICK_NANOSECONDS, 2**31)
        self._launch["peers"]["timeout_ticks"] = math.ceil(ticks)

    def _run(
        self, rows: int, requests: int, samplings: Sequence[Sampling], burst: Burst | None
    ) -> None:
        step = self._launch["step"]
        step["rows"], step["burst"] = rows, burst.tokens.shape[1] if burst else 0
        if self.program.max_queries > 1:
            self._launch["speculation"]["requests"] = requests
        if self._peers:
            self._pass_timeout(self._peers)
        adjustments = {row: x.adjustment for row, x in enumerate(samplings) if x.adjustment}
        kept = burst.logits.data_ptr() if burst and burst.logits is not None else 0
        kernel = self._kernels[KernelKind(self._row_limit(rows), adjusts=bool(adjustments or kept))]
        if burst is None:
            return kernel.launch(self._sms, _C.BLOCK_THREADS)
        step["sampled"], step["counts"] = burst.tokens.data_ptr(), burst.counts.data_ptr()
        unused = (-1,) * _C.MAX_STOPS
        step["sampling"][0][_SETTINGS][:rows] = [
            sampling._replace(stops=(*sampling.stops, *unused)[: _C.MAX_STOPS])[: len(_SETTINGS)]
            for sampling in samplings
        ]
        if adjustments or kept:  # The other kernels never read these fields.
            fields = self._launch["adjustments"]
            mask = sum(1 << row for row in adjustments).to_bytes(fields["rows"].nbytes, "little")
            fields["rows"][0] = np.frombuffer(mask, "<u4")
            for row, adjustment in adjustments.items():
                fields["by_row"][0, row] = adjustment
            fields["kept_logits"] = kept
        self._launch_timed(kernel, burst.tokens.shape[1])

    def _run_rounds(self, settings: RoundSettings, results: Rounds) -> None:
        speculation = self._launch["speculation"]
        for field in ("tokens", "counts", "accepted", "drafts"):
            speculation[field] = getattr(results, field).data_ptr()
        speculation["is_synthetic"] = bool(settings.acceptance)
        speculation["acceptance"][0, : len(settings.acceptance)] = settings.acceptance
        speculation["history_rows"][0, : len(settings.history_rows)] = settings.history_rows
        # Every row is sampled as in a burst, into memory that only the kernel reads.
        by_row = [x for x in settings.samplings for _ in range(self.program.max_queries)]
        rows, rounds = len(by_row), settings.rounds
        draws = results.tokens.new_empty(rows, rounds), results.counts.new_empty(rows)
        self._run(rows, len(settings.samplings), by_row, Burst(*draws, results.last))

    def _launch_timed(self, kernel: Kernel, iterations: int) -> None:
        """A time is picked up once its launch has finished, so nothing waits."""
        start, stop = self._timer
        if self._timed_iterations and stop.query():
            self.token_seconds = start.elapsed_time(stop) / 1e3 / self._timed_iterations
            self._timed_iterations = 0
        if timed := not self._timed_iterations and self._bursts % TIMED_EVERY == 0:
            start.record()
        kernel.launch(self._sms, _C.BLOCK_THREADS)
        if timed:
            stop.record()
            self._timed_iterations = iterations
        self._bursts += 1

    def trace(self, rows: int) -> NDArray[np.void]:
        """Runs a step on the traced kernel, and returns a span for each task and worker warp."""
        if (limit := self._row_limit(rows)) not in self._traced_kernels:
            self._traced_kernels[limit] = self._load(build(self.program, limit, traced=True), ENTRY)
        kernel = self._traced_kernels[limit]
        spans = self._upload(np.zeros((self.program.count("tasks"), _C.WORKER_WARPS), _C.SPAN))
        self._launch["spans"], step = spans.data_ptr(), self._launch["step"]
        step["rows"], step["burst"] = rows, 0
        self._await_peers()  # On a shared GPU, loading a kernel waits for those that run.
        for _ in range(TRACED_STEPS):
            kernel.launch(self._sms, _C.BLOCK_THREADS)
        self._await_peers()
        return spans.cpu().numpy().view(_C.SPAN).reshape(-1, _C.WORKER_WARPS)

    def forget(self) -> None:
        super().forget()
        self.memory["claims"].zero_()
        self._bursts = self._timed_iterations = 0

    def _row_limit(self, rows: int) -> int:
        return next(limit for limit in self._kernel_limits if rows <= limit)

    def _load(self, cubin: Cubin, entry: str) -> Kernel:
        size = self.program.target.shared_bytes
        return Kernel(cubin.code, entry, self._launch, self._device, size)

    def _pinned(self, size: int) -> torch.Tensor:
        return torch.zeros(size, dtype=torch.uint8, pin_memory=True)

    def _synchronize(self) -> None:
        torch.cuda.current_stream(self._device).synchronize()

    def _require_residency(self) -> None:
        """Launches with empty queues, since peers would wait for a real launch that is refused."""
        empty = torch.zeros_like(self.memory["queue_starts"])
        self._launch["queue_starts"] = empty.data_ptr()
        try:
            self._kernels[KernelKind(self.row_limits[-1])].launch(self._sms, _C.BLOCK_THREADS)
        finally:
            self._launch["queue_starts"] = self.memory["queue_starts"].data_ptr()

    def _await_peers(self) -> None:
        if self._peers:
            self._peers.gather(None)

    def _upload(self, array: NDArray[Any]) -> torch.Tensor:
        return torch.frombuffer(bytearray(array.tobytes()), dtype=torch.uint8).to(self._device)

    def _require_readable(self, tensor: torch.Tensor, is_strided: bool) -> None:
        *outer, inner = tensor.stride()
        offsets = [tensor.data_ptr(), *(stride * tensor.itemsize for stride in outer)]
        has_rows = inner == 1 and not any(x % 16 for x in offsets)
        if tensor.device != self.workspace.device or not (has_rows or is_strided):
            raise UnsupportedError(
                f"a tensor of shape {list(tensor.shape)} and strides {list(tensor.stride())} on "
                f"{tensor.device} does not have contiguous, 16-byte aligned rows on {self._device}"
            )
