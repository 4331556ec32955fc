"""Describes the GPUs that a kernel can be built for. Nothing here needs a GPU, or imports torch."""

from dataclasses import replace

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.targets.gpus import Gpu, pretended_gpu
from vllm_mpk.targets.target import Target

# An "a" architecture has setmaxnreg, which moves the helper warps' spare registers to the workers.
SM90 = Target(
    capability=(9, 0),
    architecture="sm_90a",
    shared_bytes=227 * 1024,
    worker_registers=216,
    helper_registers=72,
    wide_rows=128,
    spill_bytes=0,
)

# Blackwell runs Hopper's mma.sync code. Its cards for workstations have the smallest ring.
SM100 = Target((10, 0), "sm_100a", 227 * 1024, worker_registers=216, helper_registers=72)
SM103 = replace(SM100, capability=(10, 3), architecture="sm_103a")
SM120 = replace(SM100, capability=(12, 0), architecture="sm_120a", shared_bytes=99 * 1024)

# Before Hopper, each of the twelve warps keeps an even share of the registers.
SM80 = Target((8, 0), "sm_80", 163 * 1024, worker_registers=168, helper_registers=168)
SM86 = replace(SM80, capability=(8, 6), architecture="sm_86", shared_bytes=99 * 1024)
SM89 = replace(SM86, capability=(8, 9), architecture="sm_89")

TARGETS = (SM80, SM86, SM89, SM90, SM100, SM103, SM120)


def target_for(name: str, capability: tuple[int, int]) -> Target:
    """Returns the target of a GPU with this compute capability, or refuses the GPU by its name."""
    for target in TARGETS:
        if target.capability == capability:
            return target
    found, known = "sm_{}{}".format(*capability), ", ".join(target.name for target in TARGETS)
    raise UnsupportedError(f"the GPU, {name}, is {found}, and the kernel needs one of {known}")


def target_of(gpu: Gpu | None) -> Target:
    """Without a GPU, programs are compiled as for Hopper or for the pretended card."""
    if not (gpu := gpu or pretended_gpu()):
        return SM90
    target = target_for(gpu.name, gpu.capability)
    return replace(target, architecture=SM90.architecture) if gpu.is_pretended else target
