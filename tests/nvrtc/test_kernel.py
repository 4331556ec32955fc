"""Building the kernel, which needs no GPU, and its bounded waits, which do."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from cubins import cached
from cuda.bindings import nvrtc
from harness.sharding import trace_shard
from models import MIXTURES, OTHERS, make_model, make_other
from rig import Rig
from servers import SUPPORT
from transformers import AutoConfig, AutoModelForCausalLM

from vllm_mpk import UnsupportedError
from vllm_mpk.compiler import compile_program
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.ir.graph import Rank
from vllm_mpk.ops.receive import Receive
from vllm_mpk.ops.rotary import Rotary
from vllm_mpk.runtime import build

MODELS = Path(__file__).parents[2] / "benchmarks" / "models"
ODD = {"hidden_size": 1096, "intermediate_size": 2056, "num_key_value_heads": 1, "head_dim": 128}


@pytest.fixture(autouse=True)
def compile_each_source_once(monkeypatch):
    monkeypatch.setattr(build, "compile_kernel", cached(build.compile_kernel))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def program(model, split=True, **choices):
    return compile_program(trace_causal_lm(model), 132, split, Tuning(**choices))


def real_shapes(name):
    config = AutoConfig.from_pretrained(MODELS / name, num_hidden_layers=1)
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def assert_no_spills(program, row_limit, traced=False):
    cubin, report = build.compile_kernel(build.kernel_source(program, row_limit, traced))
    assert cubin.startswith(b"\x7fELF")
    assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in report
    assert "warning" not in report and "setmaxnreg" not in report


# A build takes four seconds. The fast tier has the row limit that is shortest of registers.
*FEWER_ROWS, MOST_ROWS = build.ROW_LIMITS
each_row_limit = pytest.mark.parametrize("row_limit", [*map(slow, FEWER_ROWS), MOST_ROWS])


@each_row_limit
@pytest.mark.parametrize(("split", "traced"), [slow(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("name", ["qwen3-8b", slow("llama-3.2-1b")])
def test_real_shapes_compile_without_spills(name, split, traced, row_limit):
    assert_no_spills(program(real_shapes(name), split), row_limit, traced)


@pytest.mark.slow
@each_row_limit
def test_a_tuned_kernel_compiles_without_spills(row_limit):
    choices = {"poll_pause_ns": 100, "lookahead_stages": 0, "max_splits": 8, "ring_stages": 9}
    assert_no_spills(program(real_shapes("qwen3-8b"), fused_norms=False, **choices), row_limit)


@each_row_limit
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {"attention_bias": True}),
        slow("llama", {"attention_bias": True, "mlp_bias": True}),
    ],
)
def test_odd_shapes_with_every_option_compile_without_spills(family, options, row_limit):
    odd = program(make_model(family, dtype=torch.bfloat16, **ODD, **options))
    table = build.Variant(Rotary(128, 1.0), frozenset({"table", "output"}))
    receive = build.Variant(Receive(1096), frozenset(Receive.operands))
    variants = (*odd.variants, table, receive)
    assert_no_spills(SimpleNamespace(**{**vars(odd), "variants": variants}), row_limit)


@pytest.mark.parametrize("row_limit", [slow(8), MOST_ROWS])
@pytest.mark.parametrize("name", [*map(slow, OTHERS), "float16"])
def test_every_familys_operators_compile_without_spills(name, row_limit):
    if name == "float16":
        model = make_model(dtype=torch.float16, **ODD)
    else:
        model = make_other(name, dtype=torch.bfloat16)
    assert_no_spills(program(model), row_limit)


@each_row_limit
def test_experts_of_real_shapes_compile_without_spills(row_limit):
    assert_no_spills(program(real_shapes("qwen3-30b-a3b")), row_limit)


@pytest.mark.slow
@pytest.mark.parametrize("name", MIXTURES)
def test_every_mixture_can_be_compiled_to_fit(name):
    source = build.kernel_source(program(make_other(name, dtype=torch.bfloat16)), 32)
    assert "0 bytes stack frame, 0 bytes spill stores" in build.compile_to_fit(source)[1]


@each_row_limit
@pytest.mark.parametrize("name", ["qwen3-8b", slow("qwen3-30b-a3b")])
def test_a_rank_can_be_compiled_to_fit(name, row_limit):
    graph = trace_shard(real_shapes(name), Rank(1, 8))
    source = build.kernel_source(compile_program(graph, 132, True, Tuning()), row_limit)
    compiling = build.compile_to_fit if row_limit == 32 else build.compile_kernel
    assert "0 bytes stack frame, 0 bytes spill stores" in compiling(source)[1]


def test_only_the_traced_kernel_reads_clocks():
    compiled = program(make_model(dtype=torch.bfloat16))
    options = [b"-arch=compute_90a", b"-default-device", f"-I{build.SOURCES}".encode()]
    for traced in (False, True):
        source = build.kernel_source(compiled, 8, traced).encode()
        _, unit = nvrtc.nvrtcCreateProgram(source, b"kernel.cu", 0, [], [])
        nvrtc.nvrtcCompileProgram(unit, len(options), options)
        ptx = bytearray(nvrtc.nvrtcGetPTXSize(unit)[1])
        nvrtc.nvrtcGetPTX(unit, ptx)
        assert (b"%clock" in ptx, b"%globaltimer" in ptx) == (traced, traced)


def test_the_kernel_with_injected_delays_compiles():
    source = build.kernel_source(program(real_shapes("qwen3-8b")), MOST_ROWS)
    delayed = f"#define MPK_JITTER 4\n{source}"
    assert build.compile_kernel(delayed)[0] != build.compile_kernel(source)[0]


def test_the_stream_kernel_compiles():
    cubin, _ = build.compile_kernel((build.SOURCES / "stream.cu").read_text())
    assert b".text.stream" in cubin


def test_local_memory_fails_the_build():
    source = """extern "C" __global__ void spill(int* x) {
      int local[64];
      for (int i = 0; i < 64; ++i) local[x[i]] = i;
      *x = local[*x];
    }"""
    with pytest.raises(UnsupportedError, match="local memory"):
        build.compile_kernel(source)


DROPS = {
    "signal": 'executor.memory["counters"].view(torch.int32)[0] -= 1',
    # Word 4 starts the first operator's second binding, the embedding's output.
    "data": 'executor.memory["bindings"].view(torch.int64)[4] = elsewhere.data_ptr()',
}
DROPPED_DEPENDENCY = """
import torch
from models import make_model
from rig import Rig

rig = Rig(make_model(device="cuda")).start([5])
executor = rig.decoder.executors[0]
elsewhere = executor.workspace.clone()
{drop}
try:
    rig.step().logits.cpu()
except RuntimeError:
    print(rig.decoder.fault())
"""


@pytest.mark.gpu
@pytest.mark.parametrize("drop", DROPS.values(), ids=DROPS)
def test_a_dropped_dependency_ends_in_a_named_time_out(drop):
    # The trap costs a process its CUDA context, so it gets one of its own.
    command = [sys.executable, "-c", DROPPED_DEPENDENCY.format(drop=drop)]
    done = subprocess.run(
        command,
        cwd=SUPPORT,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert "The megakernel timed out: SM" in done.stdout, done.stderr
    assert "waited for event" in done.stdout


@pytest.mark.gpu
def test_more_blocks_than_can_be_resident_are_refused():
    sms = torch.cuda.get_device_properties(0).multi_processor_count
    with pytest.raises(UnsupportedError, match=f"{sms + 1} blocks cannot all be resident"):
        Rig(make_model(device="cuda"), sms + 1).start([5]).step()


@pytest.mark.gpu
def test_a_competing_stream_only_delays_a_step():
    rig = Rig(make_model(device="cuda")).start([5, 700])
    expected, matrix = rig.step().logits, torch.ones(8192, 8192, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(20):
            matrix @ matrix
    assert all(torch.equal(rig.step().logits, expected) for _ in range(50))


@pytest.mark.gpu
def test_delayed_blocks_and_counters_that_wrap_change_no_bit():
    stress = [sys.executable, Path(__file__).parents[2] / "benchmarks/stress.py", "--steps", "3000"]
    assert "3,000 steps, all bit-identical" in subprocess.check_output(stress, text=True)
