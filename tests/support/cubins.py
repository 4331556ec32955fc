"""Ways to run NVRTC less often, since each megakernel takes about four seconds to build."""

import fcntl
import os
import pickle
import subprocess
import tempfile
import weakref
from pathlib import Path

import pytest

from vllm_mpk.runtime import build, decoder
from vllm_mpk.runtime.cache import cache_folder, read_sealed, write_sealed
from vllm_mpk.targets import SM90

LOCKS = Path(tempfile.gettempdir()) / f"vllm-mpk-builds-{os.getuid()}"


def cached(compile_kernel):
    """Unlike the product's cache, this one keeps the compiler's reports, and failed builds."""

    def compile_once(source, target=SM90, spill_bytes=0):
        path = cache_folder() / "reports" / f"{build.build_key(source, target)}-{spill_bytes}"
        if not (stored := read_sealed(path)):
            try:
                outcome = compile_kernel(source, target, spill_bytes)
            except build.LocalMemoryError as error:
                outcome = error
            write_sealed(path, stored := pickle.dumps(outcome))
        if isinstance(outcome := pickle.loads(stored), Exception):
            raise outcome
        return outcome

    return compile_once


def disassembled(cubin, folder):
    import triton  # Not every environment that uses this module has it.

    (path := folder / "kernel.cubin").write_bytes(cubin)
    return subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", path], text=True)


def take_turns_to_build():
    """Workers often need one kernel at the same time. One then builds it, and the others wait."""
    build_source = build.build_source

    def build_in_turn(source, target, must_store=False):
        LOCKS.mkdir(exist_ok=True)
        with (LOCKS / build.build_key(source, target)).open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            return build_source(source, target, must_store)

    build.build_source = build_in_turn


class KernelsOnDemand(dict):
    """Builds and loads an executor's kernel of some kind when a step first needs it."""

    def __init__(self, executor):
        self._executor = weakref.proxy(executor)

    def __missing__(self, kind):
        cubin = build.build(self._executor.program, kind.row_limit, adjusts=kind.adjusts)
        return self.setdefault(kind, self._executor._load(cubin, build.ENTRY))


def decoder_on_demand(graph, *args):
    """A decoder builds all six of its kernels at once, and most tests launch one or two.

    This is for a lone rank. Loading a kernel waits for the GPU, where a peer may be waiting too.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoder, "build_all", lambda programs: [{} for _ in programs])
        made = decoder.Decoder(graph, *args)
    if made.backend == "cuda":
        for executor in made.executors:
            executor._kernels = KernelsOnDemand(executor)
    return made
