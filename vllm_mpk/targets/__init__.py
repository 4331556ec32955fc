"""Describes the GPUs that a kernel can be built for. Nothing here needs a GPU, or imports torch."""

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.targets.target import MmaShape, Target

# Hopper needs the "a" of its architecture for setmaxnreg, without which the workers spill.
SM90 = Target(
    capability=(9, 0),
    architecture="sm_90a",
    shared_bytes=227 * 1024,
    has_tma=True,
    mma=MmaShape(m=16, n=8, k=16),
    block_n=64,
    # An even share, 168, would leave the workers on the edge of spilling.
    worker_registers=216,
    helper_registers=72,
)

TARGETS = (SM90,)


def target_for(name: str, capability: tuple[int, int]) -> Target:
    """Returns the target of a GPU with this compute capability, or refuses the GPU by its name."""
    for target in TARGETS:
        if target.capability == capability:
            return target
    known = " or ".join(_sm(target.capability) for target in TARGETS)
    raise UnsupportedError(f"the GPU, {name}, is {_sm(capability)}, and the kernel needs {known}")


def _sm(capability: tuple[int, int]) -> str:
    return "sm_{}{}".format(*capability)
