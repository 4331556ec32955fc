"""Each target's kernels, compiled for its own architecture. That needs no GPU."""

import re
from dataclasses import replace
from itertools import product

import pytest
from cubins import cached, disassembled

from vllm_mpk import UnsupportedError
from vllm_mpk.compiler import compile_program
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.measure.specimens import SPECIMENS
from vllm_mpk.ops.attention import HEAD_SIZES, Attention
from vllm_mpk.runtime import build
from vllm_mpk.targets import SM80, SM90, SM120, TARGETS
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


def compile_sizes(target, stage_bytes, spares_scratch, text):
    """Compiles only the text's static assertions, with the longest queues."""
    rows, queries = (8, 1) if spares_scratch else (32, 4)
    rest = {"FLOAT16": 0, "RANKS": 1, "LOOKAHEAD_STAGES": 0, "POLL_PAUSE_NS": 0}
    rest |= {"ROW_LIMIT": rows, "MAX_QUERIES": queries, "DRAFTS": queries - 1, "OPERAND_SLOTS": 16}
    rest["RING_STAGES"] = target.max_ring_stages(stage_bytes, spares_scratch)
    macros = target.defines(stage_bytes, spares_scratch) | {f"MPK_{x}": rest[x] for x in rest}
    source = "".join(f"#define {name} {value}\n" for name, value in macros.items())
    return build.compile_kernel(f'{source}{text}\nextern "C" __global__ void empty() {{}}', target)


@pytest.mark.parametrize(
    ("target", "spares_scratch"),
    [*((x, False) for x in {x.shared_bytes: x for x in TARGETS}.values()), (SM120, True)],
    ids=lambda x: getattr(x, "name", None),
)
def test_the_ring_fits_shared_memory_at_its_tightest(target, spares_scratch):
    """Of the stage sizes that give one length of ring, the longest leaves the least room."""
    sizes = range(STAGE_BYTES, LONGEST_STAGE + 1)
    for stages, size in {target.max_ring_stages(x, spares_scratch): x for x in sizes}.items():
        assert stages >= 2
        assert compile_sizes(target, size, spares_scratch, '#include "runtime/shared.cuh"')


def test_attention_that_claims_to_fit_the_small_scratch_space_does():
    lines = ['#include "attention/decode.cuh"']
    for size, heads in product(HEAD_SIZES, range(1, 9)):
        body = Attention(heads=heads, group_size=heads, head_size=size, scale=1)
        if body.fits_small_scratch():
            values = {f"k{x.title().replace('_', '')}": y for x, y in body.constants().items()}
            values["key_scale"] = 0
            fields = "".join(f"static constexpr int {x} = {int(y)};" for x, y in values.items())
            op = f"Op{len(lines)}"
            scratch = f"mpk::DecodeAttention<{op}>::Scratch"
            lines.append(f"struct {op} {{ {fields} }};")
            lines.append(f"static_assert(sizeof({scratch}) <= mpk::kScratchBytes);")
    assert len(lines) > 20 and compile_sizes(SM120, STAGE_BYTES, True, "\n".join(lines))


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
