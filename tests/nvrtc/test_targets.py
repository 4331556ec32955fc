"""Each target's kernels, compiled for its own architecture. That needs no GPU."""

import pytest
from cubins import cached

from vllm_mpk.runtime import build
from vllm_mpk.targets import TARGETS
from vllm_mpk.targets.target import STAGE_ALIGNMENT, STAGE_BYTES

each_target = pytest.mark.parametrize("target", TARGETS, ids=lambda x: x.name)
LONGEST_STAGE = 20480  # 4-bit groups of 32 with zero points make this one.


@pytest.fixture(autouse=True)
def compile_each_source_once(monkeypatch):
    monkeypatch.setattr(build, "compile_kernel", cached(build.compile_kernel))


@pytest.mark.parametrize(
    "target", {x.shared_bytes: x for x in TARGETS}.values(), ids=lambda x: x.name
)
def test_the_ring_fits_shared_memory_at_its_tightest(target):
    """Of the stage sizes that give one length of ring, the longest leaves the least room."""
    sizes = range(STAGE_BYTES, LONGEST_STAGE + 1, STAGE_ALIGNMENT)
    rest = "FLOAT16 0, RANKS 1, ROW_LIMIT 32, MAX_QUERIES 4, DRAFTS 3, LOOKAHEAD_STAGES 0"
    for stages, size in {target.max_ring_stages(size): size for size in sizes}.items():
        macros = [f"{name} {value}" for name, value in target.defines(size).items()]
        macros += [f"MPK_{x}" for x in (*rest.split(", "), f"RING_STAGES {stages}")]
        source = "".join(f"#define {x}\n" for x in (*macros, "MPK_OPERAND_SLOTS 16"))
        source += '#include "runtime/shared.cuh"\nextern "C" __global__ void empty() {}'
        assert stages >= 2 and build.compile_kernel(source, target)
