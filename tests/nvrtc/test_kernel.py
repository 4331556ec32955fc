"""Building the kernel, which needs no GPU."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from adapters import adapted, seeded_slots
from cubins import cached, disassembled
from cuda.bindings import nvrtc
from harness.sharding import trace_shard
from models import (
    GEMMA4_EDGE,
    GEMMA4_EXPERTS,
    MIXTURES,
    OTHERS,
    make_gemma4,
    make_model,
    make_other,
)
from speculating import trace_round
from state_rig import make_hybrid
from storing import Layer
from transformers import AutoConfig, AutoModelForCausalLM

from vllm_mpk import UnsupportedError
from vllm_mpk.compiler import compile_program
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.frontend.trace import trace
from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.ir.formats import FP8_BLOCKS, FP8_ROWS
from vllm_mpk.ir.fp4 import NVFP4
from vllm_mpk.ir.graph import Rank
from vllm_mpk.ir.int4 import Int4, Machete
from vllm_mpk.measure.quantizing import quantize
from vllm_mpk.measure.timing import stream_source
from vllm_mpk.measure.workload import random_model
from vllm_mpk.ops.biased_routing import BiasedRouting
from vllm_mpk.ops.experts import MAX_EXPERTS, MAX_TOP_K
from vllm_mpk.ops.receive import Receive
from vllm_mpk.ops.rotary import Rotary
from vllm_mpk.runtime import build
from vllm_mpk.runtime.build import compile_kernel
from vllm_mpk.runtime.packing import PackedWeights
from vllm_mpk.targets import TARGETS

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
    assert "warning" not in report and "setmaxnreg" not in report and "wgmma" not in report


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
    routing = BiasedRouting(MAX_EXPERTS, MAX_TOP_K, groups=8, top_groups=4)
    variants = (*odd.variants, table, receive, build.Variant(routing, frozenset(routing.operands)))
    assert_no_spills(SimpleNamespace(**{**vars(odd), "variants": variants}), row_limit)


@pytest.mark.parametrize("row_limit", [slow(8), MOST_ROWS])
@pytest.mark.parametrize("name", [*map(slow, OTHERS), "float16"])
def test_every_familys_operators_compile_without_spills(name, row_limit):
    if name == "float16":
        model = make_model(dtype=torch.float16, **ODD)
    else:
        model = make_other(name, dtype=torch.bfloat16)
    assert_no_spills(program(model), row_limit)


@pytest.mark.parametrize(
    ("name", "format"),
    [("qwen3-8b", None), slow("qwen3-8b", FP8_ROWS), slow("qwen3-30b-a3b", FP8_BLOCKS)],
)
def test_wide_kernels_neither_spill_nor_serialise_their_wgmmas(name, format):
    model = quantize(real_shapes(name), lambda path: None if "lm_head" in path else format)
    wide = compile_program(trace_causal_lm(model), 132, True, Tuning(), is_wide=True)
    assert_no_spills(wide, wide.max_rows)


@each_row_limit
def test_experts_of_real_shapes_compile_without_spills(row_limit):
    assert_no_spills(program(real_shapes("qwen3-30b-a3b")), row_limit)


@pytest.mark.slow
@pytest.mark.parametrize(("options", "queries"), [(GEMMA4_EXPERTS, 1), (GEMMA4_EDGE, 4)])
def test_gemma_4_compiles_without_spills(options, queries):
    graph = trace_causal_lm(make_gemma4(dtype=torch.bfloat16, **options))
    graph = replace(graph, max_queries=queries)
    assert_no_spills(compile_program(graph, 132, True, Tuning()), MOST_ROWS)


@pytest.mark.slow
def test_adjustments_get_kernels_of_their_own_and_leave_the_others_as_they_are(tmp_path):
    graph = trace_causal_lm(real_shapes("qwen3-8b"))
    plain, adjusting = (
        compile_program(replace(graph, adjusts_logits=x), 132, True, Tuning())
        for x in (False, True)
    )
    assert [len(build.kernel_kinds(x)) for x in (plain, adjusting)] == [3, 6]
    assert build.kernel_source(adjusting, 8) == build.kernel_source(plain, 8)
    assert_converged(build.kernel_source(adjusting, MOST_ROWS, adjusts=True), tmp_path)


def test_a_spill_in_a_kernel_with_adjustments_costs_only_those(monkeypatch, caplog):
    def spilling(program, row_limit, must_store, adjusts):
        if adjusts and row_limit == MOST_ROWS:
            raise build.LocalMemoryError
        return build.Cubin(b"", was_cached=False)

    monkeypatch.setattr(build, "build", spilling)
    graph = replace(trace_causal_lm(make_model()), adjusts_logits=True)
    (cubins,) = build.build_all([compiled := compile_program(graph, 4, False, Tuning())])
    assert list(cubins) == build.kernel_kinds(compiled)[:-1] and "would spill" in caplog.text


@pytest.mark.slow
def test_gpt_oss_in_mxfp4_compiles_without_spills():
    graph = trace_causal_lm(random_model(str(MODELS / "gpt-oss-20b"), "meta"))
    assert_no_spills(compile_program(graph, 132, True, Tuning()), MOST_ROWS)


@pytest.mark.slow
@pytest.mark.parametrize("name", MIXTURES)
def test_every_mixture_can_be_compiled_to_fit(name):
    source = build.kernel_source(program(make_other(name, dtype=torch.bfloat16)), 32)
    assert "0 bytes stack frame, 0 bytes spill stores" in build.compile_to_fit(source)[1]


@pytest.mark.slow
@pytest.mark.parametrize(("experts", "top_k"), [(MAX_EXPERTS, MAX_TOP_K), (MAX_EXPERTS, 8)])
def test_the_largest_routers_fit_the_dispatchers_registers(experts, top_k):
    sizes = {"num_experts": experts, "num_experts_per_tok": top_k, "intermediate_size": 8}
    assert_no_spills(program(make_other("olmoe", dtype=torch.bfloat16, **sizes), split=False), 16)


def in_fp8(model, format):
    graph = trace_causal_lm(in_format(model, format))
    scale = torch.ones(1, device=graph.device)
    scales = {x.layer: (scale, scale) for x in graph.attentions}
    return compile_program(graph.with_fp8_kv(scales), 132, True, Tuning())


@each_row_limit
@pytest.mark.parametrize("format", [FP8_BLOCKS, slow(FP8_ROWS)], ids=lambda x: x.name)
def test_real_shapes_in_fp8_compile_without_spills(format, row_limit):
    assert_no_spills(in_fp8(real_shapes("qwen3-8b"), format), row_limit)


@pytest.mark.slow
@pytest.mark.parametrize("row_limit", [16, MOST_ROWS])
@pytest.mark.parametrize("name", ["odd", "gemma2", "qwen2_moe", "qwen3-30b-a3b"])
def test_any_model_in_fp8_can_be_compiled_to_fit(name, row_limit):
    if name == "odd":
        model = make_model("llama", dtype=torch.bfloat16, attention_bias=True, mlp_bias=True, **ODD)
    elif name == "qwen3-30b-a3b":
        model = real_shapes(name)
    else:
        model = make_other(name, dtype=torch.bfloat16)
    format = FP8_BLOCKS if name == "qwen3-30b-a3b" else FP8_ROWS
    source = build.kernel_source(in_fp8(model, format), row_limit)
    assert "0 bytes stack frame, 0 bytes spill stores" in build.compile_to_fit(source)[1]


def in_format(model, format):
    return quantize(model, lambda path: format if "proj" in path else None)


@pytest.mark.parametrize("row_limit", [slow(8), MOST_ROWS])
def test_machete_and_a_packed_head_do_not_spill_and_stay_converged(row_limit, tmp_path):
    graph = trace_causal_lm(in_format(real_shapes("qwen3-8b"), Machete.of(128, False)))
    compiled = compile_program(PackedWeights().pack(graph), 132, True, Tuning())
    assert_no_spills(compiled, row_limit)
    assert_converged(build.kernel_source(compiled, row_limit), tmp_path)


@pytest.mark.slow
def test_a_round_on_machete_with_zeros_does_not_spill():
    target = in_format(real_shapes("qwen3-8b"), Machete.of(128, True))
    graph = trace_round(target, real_shapes("llama-3.1-8b"), "parallel", 15)
    assert_no_spills(compile_program(graph, 132, True, Tuning()), 16)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "row_limit"), [(Int4.of(32, True), MOST_ROWS), (NVFP4, 16)], ids=["int4", "nvfp4"]
)
def test_4_bit_experts_that_verify_drafts_can_be_compiled_to_fit(format, row_limit, tmp_path):
    """These two have the most scales."""
    graph = trace_causal_lm(in_format(real_shapes("qwen3-30b-a3b"), format))
    compiled = compile_program(replace(graph, max_queries=4), 132, True, Tuning())
    assert_converged(build.kernel_source(compiled, row_limit), tmp_path)


@pytest.mark.slow
def test_adapters_do_not_spill_and_stay_converged(tmp_path):
    slots = seeded_slots(model := real_shapes("qwen3-8b"))
    graph = adapted(trace_causal_lm(in_format(model, FP8_BLOCKS)), slots)
    compiled = compile_program(graph, 132, True, Tuning())
    assert_no_spills(compiled, MOST_ROWS)
    assert_converged(build.kernel_source(compiled, MOST_ROWS), tmp_path)


def qwen3_5(name):
    """One layer has a gated delta net, and one has gated attention."""
    text = AutoConfig.from_pretrained(MODELS / name).text_config
    text.update({"num_hidden_layers": 2, "layer_types": text.layer_types[2:4]})
    return random_model(str(MODELS / name), "meta", text_config=text.to_dict())


@pytest.mark.parametrize(
    ("name", "drafts", "row_limit"),
    [
        ("qwen3.5-9b", 0, 8),
        slow("qwen3.5-9b", 3, 8),
        slow("qwen3.5-35b-a3b-fp8-block", 0, 8),
    ],
)
def test_gated_delta_nets_do_not_spill_and_stay_converged(name, drafts, row_limit, tmp_path):
    model = qwen3_5(name)
    drafter = real_shapes("llama-3.1-8b")
    graph = (
        trace_round(model, drafter, "autoregressive", drafts) if drafts else trace_causal_lm(model)
    )
    compiled = compile_program(graph, 132, True, Tuning())
    assert_no_spills(compiled, row_limit)
    assert_converged(build.kernel_source(compiled, row_limit), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_next", "lfm2"])
def test_state_for_the_most_drafts_can_be_compiled_to_fit(family, tmp_path):
    """The first one's attention fits only while the compiler knows that the warps are converged."""
    graph = replace(trace_causal_lm(make_hybrid(family, "cpu", torch.bfloat16)), max_queries=16)
    compiled = compile_program(graph, 132, False, Tuning())
    assert_converged(build.kernel_source(compiled, MOST_ROWS), tmp_path)


def test_an_earlier_use_of_nvrtc_changes_no_kernel():
    """In this process, a debug build would leave its options behind for the next."""
    source = build.kernel_source(program(real_shapes("qwen3-8b")), MOST_ROWS)
    expected, _ = build.compile_kernel(source)
    _, other = nvrtc.nvrtcCreateProgram(b"__global__ void other() {}", b"other.cu", 0, [], [])
    assert nvrtc.nvrtcCompileProgram(other, 2, [b"-arch=sm_90", b"-G"]) == (0,)
    assert compile_kernel(source)[0] == expected


def assert_converged(source, folder):
    """See Worker::for_each_index and ptx::cp_async_destination."""
    sass = disassembled(build.compile_to_fit(source)[0], folder)
    assert "LDGSTS" in sass and not re.search(r"BRA\.DIV|LDGSTS\S* \[R\d+\+UR", sass)


def test_the_workers_stay_converged_and_no_copy_is_miscompiled(tmp_path):
    source = build.kernel_source(in_fp8(real_shapes("qwen3-8b"), FP8_BLOCKS), MOST_ROWS)
    assert_converged(source, tmp_path)


@pytest.mark.parametrize(
    ("kind", "drafts", "row_limit"),
    [("autoregressive", 3, 8), slow("parallel", 15, 16), slow("ngram", 7, 32)],
)
def test_rounds_compile_without_spills_and_stay_converged(kind, drafts, row_limit, tmp_path):
    target = real_shapes("qwen3-8b")
    drafter = real_shapes("llama-3.1-8b")
    drafter.lm_head.weight = torch.nn.Parameter(drafter.lm_head.weight[:32000])
    compiled = compile_program(trace_round(target, drafter, kind, drafts), 132, True, Tuning())
    assert_no_spills(compiled, row_limit)
    assert_converged(build.kernel_source(compiled, row_limit), tmp_path)


@pytest.mark.slow
def test_a_wide_concat_and_a_kv_store_do_not_spill_and_stay_converged(tmp_path):
    layer = Layer(head_size=128, width=5 * 4096).bfloat16()
    compiled = compile_program(trace(layer, layer.forward, {}, Rank()), 132, True, Tuning())
    assert_no_spills(compiled, 16)
    assert_converged(build.kernel_source(compiled, 16), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma2", "phi3", "qwen3_moe"])
def test_other_families_verify_drafts_without_spills(name):
    graph = replace(trace_causal_lm(make_other(name, dtype=torch.bfloat16)), max_queries=16)
    source = build.kernel_source(compile_program(graph, 132, True, Tuning()), MOST_ROWS)
    assert "0 bytes stack frame, 0 bytes spill stores" in build.compile_to_fit(source)[1]


@each_row_limit
@pytest.mark.parametrize("name", ["qwen3-8b", slow("qwen3-30b-a3b")])
def test_a_rank_can_be_compiled_to_fit(name, row_limit):
    graph = trace_shard(real_shapes(name), Rank(1, 8))
    source = build.kernel_source(compile_program(graph, 132, True, Tuning()), row_limit)
    compiling = build.compile_to_fit if row_limit == 32 else build.compile_kernel
    assert "0 bytes stack frame, 0 bytes spill stores" in compiling(source)[1]


def ptx_of(source):
    options = [b"-arch=compute_90a", b"-default-device", f"-I{build.SOURCES}".encode()]
    _, unit = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    assert nvrtc.nvrtcCompileProgram(unit, len(options), options) == (
        nvrtc.nvrtcResult.NVRTC_SUCCESS,
    )
    ptx = bytearray(nvrtc.nvrtcGetPTXSize(unit)[1])
    nvrtc.nvrtcGetPTX(unit, ptx)
    return ptx.decode()


def test_on_one_gpu_only_the_traced_kernel_reads_clocks():
    compiled = program(make_model(dtype=torch.bfloat16))
    for traced in (False, True):
        ptx = ptx_of(build.kernel_source(compiled, 8, traced))
        assert ("%clock" in ptx, "%globaltimer" in ptx) == (traced, traced)


def test_no_activation_is_stored_with_the_sentinels_bits():
    """Each stored register is followed back to its source. That must be a cap or a constant."""
    graph = trace_shard(make_other("qwen2_moe", dtype=torch.float16), Rank(0, 2))
    ptx = ptx_of(build.kernel_source(compile_program(graph, 132, True, Tuning()), 8))
    sources = defaultdict(list)
    for opcode, register, operands in re.findall(r"([a-z][\w.]+)\s+(%\w+), ([^;]+);", ptx):
        if opcode == "min.u16x2":  # It works in place, on a copy that was made for it.
            sources[register].clear()
        sources[register].append((opcode, operands))

    def origins(operand):
        if not operand.startswith("%"):
            return {int(operand) % 2**32}
        found = set()
        for opcode, operands in sources[operand]:
            if opcode.startswith(("mov.", "cvt.u16.u32")):
                found |= origins(operands)
            elif opcode == "min.u16x2":
                found |= {f"at most {x:x}" for x in origins(operands.split(", ")[1])}
            else:
                found.add(opcode)
        return found

    stored = re.findall(r"st\.relaxed\S+\.b(?:16|32) \[\S+\], \{?([^;}]+)", ptx)
    found = set().union(*(origins(x) for values in stored for x in values.split(", ")))
    assert found == {"at most fffefffe", "at most fffeffff", 0xFFFFFFFF}  # The last is the reset.


def test_only_bodies_whose_output_is_no_activation_store_it_directly():
    files = [path for path in build.SOURCES.rglob("*.cuh") if "ptx::store(" in path.read_text()]
    bodies = {"partial_argmax", "ngram", "reset_sentinels"}
    parts = {"adjust", "elements"}  # These store the partial argmax's scores, and recurrent state.
    wide = {"wide_linear", "wide_experts", "routes"}  # A wide program polls nothing.
    assert {path.stem for path in files} == {"worker", *bodies, *parts, *wide}


def test_the_kernel_with_injected_delays_compiles():
    source = build.kernel_source(program(real_shapes("qwen3-8b")), MOST_ROWS)
    delayed = f"#define MPK_JITTER 4\n{source}"
    assert build.compile_kernel(delayed)[0] != build.compile_kernel(source)[0]


@pytest.mark.parametrize("target", TARGETS, ids=lambda x: x.name)
def test_the_stream_kernel_keeps_its_loads(target, tmp_path):
    cubin, _ = build.compile_kernel(stream_source(target), target)
    assert ("UBLKCP" if target.has_tma else "LDG.E.128") in disassembled(cubin, tmp_path)


def test_local_memory_fails_the_build():
    source = """extern "C" __global__ void spill(int* x) {
      int local[64];
      for (int i = 0; i < 64; ++i) local[x[i]] = i;
      *x = local[*x];
    }"""
    with pytest.raises(UnsupportedError, match="local memory"):
        build.compile_kernel(source)
