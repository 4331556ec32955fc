"""Runs the megakernel's own CUDA source on the CPU. docs/development.md says what that shows."""

import ctypes
import functools
import itertools
import mmap
import os
import re
import struct
import subprocess
import weakref
from collections import defaultdict
from contextlib import contextmanager
from ctypes import c_char_p, c_uint64, c_void_p

import pytest
import torch

from emulator.compiling import library
from vllm_mpk import _C
from vllm_mpk.runtime import decoder
from vllm_mpk.runtime.build import Cubin, kernel_kinds, kernel_source
from vllm_mpk.runtime.cuda import CudaExecutor
from vllm_mpk.runtime.shared_memory import DeviceMemory
from vllm_mpk.runtime.tensor_maps import Layout

ROUNDS_AT_ONCE = 200  # Between them, other ranks run and Python sees Ctrl-C.
DEADLOCK_ROUNDS = 10_000  # A lone rank is deadlocked after this many without progress.
SOURCE_LINE = re.compile(r"(?:\w+/\w+\.cuh|kernel\.cu):\d+")


class EmulatorError(RuntimeError):
    """The kernel trapped, crashed, deadlocked or broke one of the GPU's rules."""


@contextmanager
def emulating():
    """A decoder that is made on the CPU in here runs on the emulator, for all of its life."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoder, "ReferenceExecutor", EmulatedExecutor)
        yield


class InProcessMemory(DeviceMemory):
    """Emulated ranks are threads of one process, so an address serves as a handle."""

    def __init__(self, size, device):
        self._tensor = torch.empty(size, dtype=torch.uint8)
        self.handle = self._tensor.data_ptr()

    def tensor(self):
        return self._tensor

    def open(self, peer):
        return peer


class EmulatedExecutor(CudaExecutor):
    shared_memory = InProcessMemory

    def __init__(self, program, workspace=None):
        if program.dtype not in decoder.DTYPES["cuda"]:
            raise TypeError(f"the megakernel does not run in {program.dtype}")
        sources = {
            x: Cubin(kernel_source(program, x.row_limit, adjusts=x.adjusts).encode(), False)
            for x in kernel_kinds(program)
        }
        super().__init__(program, sources, torch.device("cpu"), workspace)

    @staticmethod
    def encode_tensor_map(matrix, box_rows):
        """The result is machine.h's Matrix, within the limits of cuTensorMapEncodeTiled."""
        layout = Layout.of(matrix, box_rows)
        assert not any(x % 16 for x in (matrix.data_ptr(), *layout.strides))
        assert all(1 <= x <= 256 for x in layout.box)
        sizes, strides, box = ([*x, 1, 1, 1][:4] for x in layout)
        fields = matrix.data_ptr(), matrix.dim(), *sizes, *strides, *box
        return struct.pack("14Q", *fields).ljust(_C.TENSOR_MAP_BYTES)

    def _load(self, cubin, entry):
        return EmulatedKernel(cubin.code.decode(), entry, self)

    def _launch_timed(self, kernel, iterations):
        kernel.launch(self._sms, _C.BLOCK_THREADS)

    def _pinned(self, size):
        return torch.zeros(size, dtype=torch.uint8)

    def _synchronize(self):
        """A launch returns when it has finished."""

    def _require_residency(self):
        """Any number of blocks is resident."""


class EmulatedKernel:
    """It is built at its first launch. Each launch has another seed, and so another schedule."""

    def __init__(self, source, entry, executor):
        self._source, self._entry, self._executor = source, entry, weakref.proxy(executor)
        self._seeds = itertools.count(int(os.environ.get("MPK_EMULATOR_SEED", 0)) << 32)
        self._memory = None

    @functools.cached_property
    def _library(self):
        # The machine's state is global, and PyDLL keeps the GIL through a call.
        loaded = ctypes.PyDLL(str(library(self._source, self._entry)))
        loaded.memory_bytes.restype = c_uint64
        loaded.start_grid.restype, loaded.run_grid.restype = c_void_p, c_char_p
        return loaded

    def launch(self, blocks, threads):
        executor, machine = self._executor, self._library
        shape = blocks, threads, executor.program.target.shared_bytes
        if self._memory is None:
            self._memory = mmap.mmap(-1, machine.memory_bytes(*shape), mmap.MAP_PRIVATE)
        memory = ctypes.byref(ctypes.c_char.from_buffer(self._memory))
        argument, seed = executor._launch.ctypes, c_uint64(next(self._seeds))
        grid = c_void_p(machine.start_grid(machine.enter, argument, memory, *shape, seed))
        patience = DEADLOCK_ROUNDS * executor.program.rank.count**2
        try:
            while (report := machine.run_grid(grid, ROUNDS_AT_ONCE, patience)) is None:
                if executor._peers:
                    executor._peers.pause(is_waiting=True)
        finally:
            machine.free_grid(grid)
        if report:
            cause, *stacks = report.decode().splitlines()
            lines = [cause, executor.fault(), *self._described(stacks)]
            raise EmulatorError("\n".join(filter(None, lines)))

    def _described(self, stacks):
        """Each stack is an SM, a warp and code addresses. Warps at one place share a line."""
        places = defaultdict(lambda: defaultdict(list))
        for sm, warp, *addresses in map(str.split, stacks):
            places[tuple(hex(int(x)) for x in addresses)][sm].append(warp)
        for addresses, sms in places.items():
            command = ["addr2line", "--inlines", "-e", self._library._name, *addresses]
            lines = SOURCE_LINE.findall(subprocess.check_output(command, text=True))
            who = "; ".join(f"SM {sm} warp {','.join(warps)}" for sm, warps in sms.items())
            yield f"{who}:\n    " + " < ".join(dict.fromkeys(lines))
