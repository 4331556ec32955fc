"""Each target's kernels, compiled for its own architecture. That needs no GPU."""

import re
from dataclasses import replace

import pytest
from cubins import cached, disassembled

from vllm_mpk import UnsupportedError
from vllm_mpk.compiler import compile_program
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.measure.specimens import SPECIMENS
from vllm_mpk.runtime import build
from vllm_mpk.targets import SM80, SM90, TARGETS
from vllm_mpk.targets.target import STAGE_BYTES

# The A100 has the fewest registers and instructions, so it gets every specimen. The others share
# them out. Each has its row limit.
KERNELS = {
    "sm_80": {**{x.name: 8 for x in SPECIMENS}, "bf16": 32},
    "sm_86": {"FP8": 8},
    "sm_89": {"FP8": 16, "experts": 8},
    "sm_100": {"experts": 32},
    "sm_103": {"gated delta net": 8},
    "sm_120": {"4-bit and packed": 8, "bf16": 32},
}
LONGEST_STAGE = 20480  # 4-bit groups of 32 with zero points make this one.


@pytest.fixture(autouse=True)
def compile_each_source_once(monkeypatch):
    monkeypatch.setattr(build, "compile_kernel", cached(build.compile_kernel))


@pytest.mark.parametrize(
    "target", {x.shared_bytes: x for x in TARGETS}.values(), ids=lambda x: x.name
)
def test_the_ring_fits_shared_memory_at_its_tightest(target):
    """Of the stage sizes that give one length of ring, the longest leaves the least room."""
    sizes = range(STAGE_BYTES, LONGEST_STAGE + 1)
    rest = "FLOAT16 0, RANKS 1, ROW_LIMIT 32, MAX_QUERIES 4, DRAFTS 3, LOOKAHEAD_STAGES 0"
    for stages, size in {target.max_ring_stages(size): size for size in sizes}.items():
        macros = [f"{name} {value}" for name, value in target.defines(size).items()]
        macros += [f"MPK_{x}" for x in (*rest.split(", "), f"RING_STAGES {stages}")]
        source = "".join(f"#define {x}\n" for x in (*macros, "MPK_OPERAND_SLOTS 16"))
        source += '#include "runtime/shared.cuh"\nextern "C" __global__ void empty() {}'
        assert stages >= 2 and build.compile_kernel(source, target)


def test_every_other_target_has_kernels_here():
    assert {SM90.name, *KERNELS} == {x.name for x in TARGETS}


@pytest.mark.slow
@pytest.mark.parametrize(("sm", "name"), [(sm, x) for sm in KERNELS for x in KERNELS[sm]])
def test_a_kernel_does_not_spill_and_stays_converged(sm, name, tmp_path):
    """Without setmaxnreg most kernels need the lean form, so the first attempt is skipped."""
    (target,) = (x for x in TARGETS if x.name == sm)
    (graph,) = (x.graph("meta") for x in SPECIMENS if x.name == name)
    program = compile_program(graph, 108, name == "bf16", Tuning(), target)
    lean = "#define MPK_LEAN\n" * (target.worker_registers == target.helper_registers)
    source = lean + build.kernel_source(program, KERNELS[sm][name])
    cubin, report = build.compile_kernel(source, target)
    assert f"for '{target.architecture}'" in report and "warning" not in report
    assert "0 bytes stack frame, 0 bytes spill stores" in report

    sass = disassembled(cubin, tmp_path)
    assert ("UBLKCP" in sass) == target.has_tma and "BPT.TRAP" in sass
    assert not re.search(r"BRA\.DIV|CALL\.ABS|LDGSTS\S* \[R\d+\+UR", sass)


def test_only_other_targets_may_use_a_little_local_memory():
    source = """extern "C" __global__ void spill(int* x) {
      int local[WORDS];
      for (int i = 0; i < WORDS; ++i) local[x[i]] = i;
      *x = local[*x];
    }"""
    assert build.local_bytes(build.compile_to_fit(source.replace("WORDS", "64"), SM80)[1]) == 256
    for target, words in ((SM90, "64"), (SM80, "256")):
        with pytest.raises(UnsupportedError, match="local memory"):
            build.compile_to_fit(source.replace("WORDS", words), target)


def test_a_compiler_that_lacks_the_architecture_is_named():
    with pytest.raises(UnsupportedError, match=r"NVRTC \d+\.\d cannot compile for sm_990a"):
        build.compile_kernel("", replace(SM90, architecture="sm_990a"))
