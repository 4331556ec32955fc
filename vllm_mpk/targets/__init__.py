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
    max_rows=32,
    wide_rows=128,
)

TARGETS = (SM90,)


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
