"""The sizes that Python and CUDA must agree on. CUDA gets them from `Target.defines`.

An SM's shared memory is laid out alike on every target, and only the ring's length differs:

    | stage | stage | ... | stage |  scratch  | queues and barriers |
    <---------- the ring --------->

A kernel `spares_scratch` if all of its bodies fit SMALL_SCRATCH_BYTES. A short ring then gets the
rest of the scratch space, if that makes room for one more stage.
"""

from dataclasses import dataclass
from typing import NamedTuple

STAGE_DATA_BYTES = 16384  # A stage holds this much of a weight or of the KV cache.
STAGE_BYTES = STAGE_DATA_BYTES + 576  # The rest is padding against bank conflicts, and scales.
SCRATCH_BYTES = 37 * 1024  # The running task's workers share this.
SMALL_SCRATCH_BYTES = 19 * 1024  # It still holds a GEMM's partial sums for eight rows.
SHORT_RING = 3  # A ring of at most this many stages cannot hide memory's latency.
QUEUE_BYTES = 7760  # The queues take at most this, with 16 operands a task.
BARRIER_BYTES = 16  # Each stage has a full and an empty barrier.

# A kernel for wide steps has more rows to keep, and streams their activations through the scratch
# space. Its stages start on a multiple of TMA's swizzle.
WIDE_STAGE_BYTES = STAGE_DATA_BYTES + 1024
WIDE_SCRATCH_BYTES = 64 * 1024
WIDE_QUEUE_BYTES = 10 * 1024

BLOCK_K = 1024  # A stage holds this many columns of each of a GEMM's weight rows.
ATTENTION_OUTPUTS = 32 * 128  # A worker warp's registers hold those of 32 queries of 128 columns.


class MmaShape(NamedTuple):
    """One tensor-core instruction multiplies [m, k] activations by [n, k] weights."""

    m: int
    n: int
    k: int


MMA_SYNC = MmaShape(m=16, n=8, k=16)


@dataclass(frozen=True)
class Target:
    """One generation of GPUs. Its cards may differ in their SMs and bandwidth (see gpus.py)."""

    capability: tuple[int, int]
    architecture: str  # NVRTC compiles for this.
    shared_bytes: int  # One CTA may use this much shared memory.
    worker_registers: int  # Each thread of a worker warp has this many.
    helper_registers: int  # Each thread of the other warps has this many.
    wide_rows: int = 0  # A wide step has up to this many rows. Those need wgmma.
    # A kernel that cannot avoid local memory may use this much a thread. Hopper's can avoid it.
    spill_bytes: int = 512
    mma: MmaShape = MMA_SYNC  # GEMMs and attention use this shape.
    block_n: int = 64  # A GEMM keeps accumulators for this many weight rows at once.

    @property
    def name(self) -> str:
        return "sm_{}{}".format(*self.capability)

    @property
    def instruction_set(self) -> int:
        """The kernel uses this generation's instructions. sm_86 and Blackwell add none to it."""
        return max(10 * x + y for x, y in ((8, 0), (8, 9), (9, 0)) if (x, y) <= self.capability)

    @property
    def has_tma(self) -> bool:
        """Without cp.async.bulk, the loader fills the ring by cp.async."""
        return self.capability >= (9, 0)

    @property
    def has_wgmma(self) -> bool:
        return self.capability == (9, 0)

    @property
    def attention_outputs(self) -> int:
        """Workers that get no registers from the other warps attend for half as many queries."""
        return ATTENTION_OUTPUTS // (2 if self.worker_registers == self.helper_registers else 1)

    def stage_pitch(self, stage_bytes: int) -> int:
        """Stages start this far apart. cp.async is fastest if it fills whole lines of the banks."""
        return stage_bytes + -stage_bytes % (64 if self.has_tma else 128)

    def max_ring_stages(self, stage_bytes: int = STAGE_BYTES, spares_scratch: bool = False) -> int:
        return self._stages_beside(self._scratch_bytes(stage_bytes, spares_scratch), stage_bytes)

    def _scratch_bytes(self, stage_bytes: int, spares_scratch: bool) -> int:
        """A small scratch space costs the sampler a pass, so it must buy a stage that is needed."""
        stages = self._stages_beside(SCRATCH_BYTES, stage_bytes)
        gains_a_stage = self._stages_beside(SMALL_SCRATCH_BYTES, stage_bytes) > stages
        is_small = spares_scratch and stages <= SHORT_RING and gains_a_stage
        return SMALL_SCRATCH_BYTES if is_small else SCRATCH_BYTES

    def _stages_beside(self, scratch_bytes: int, stage_bytes: int) -> int:
        ring_bytes = self.shared_bytes - scratch_bytes - QUEUE_BYTES
        return ring_bytes // (self.stage_pitch(stage_bytes) + BARRIER_BYTES)

    def wide_defines(self) -> dict[str, int]:
        """Returns the macros that differ in a kernel for wide steps."""
        ring_bytes = self.shared_bytes - WIDE_SCRATCH_BYTES - WIDE_QUEUE_BYTES
        return {
            "MPK_WIDE": 1,
            "MPK_LOOKAHEAD_STAGES": 0,  # Prefetching boxes into L2 costs an H200 2 to 10%.
            "MPK_STAGE_BYTES": WIDE_STAGE_BYTES,
            "MPK_SCRATCH_BYTES": WIDE_SCRATCH_BYTES,
            "MPK_RING_STAGES": ring_bytes // WIDE_STAGE_BYTES,
        }

    def defines(
        self, stage_bytes: int = STAGE_BYTES, spares_scratch: bool = False
    ) -> dict[str, int]:
        """Returns the macros that the kernel's headers take their sizes from."""
        scratch_bytes = self._scratch_bytes(stage_bytes, spares_scratch)
        return {
            "MPK_SM": self.instruction_set,
            "MPK_SHARED_BYTES": self.shared_bytes,
            "MPK_STAGE_BYTES": self.stage_pitch(stage_bytes),
            "MPK_SCRATCH_BYTES": scratch_bytes,
            **({"MPK_SMALL_SCRATCH": 1} if scratch_bytes == SMALL_SCRATCH_BYTES else {}),
            "MPK_HAS_TMA": int(self.has_tma),
            "MPK_MMA_M": self.mma.m,
            "MPK_MMA_N": self.mma.n,
            "MPK_MMA_K": self.mma.k,
            "MPK_BLOCK_N": self.block_n,
            "MPK_BLOCK_K": BLOCK_K,
            "MPK_WORKER_REGISTERS": self.worker_registers,
            "MPK_HELPER_REGISTERS": self.helper_registers,
        }
