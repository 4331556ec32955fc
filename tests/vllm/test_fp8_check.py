"""`vllm-mpk check` and `vllm-mpk build` on quantised models, of which they get no weights."""

import json
from pathlib import Path

import dry_runs
import pytest
from dry_runs import GPU, ROTATION
from engines import ON_GPU, running
from fp8_engines import dense_and_experts, write
from harness.checkpoints import FORMS

from vllm_mpk.compiler import compile_programs
from vllm_mpk.runtime.build import ROW_LIMITS, kernel_source
from vllm_mpk.runtime.tunings import load_tuning
from vllm_mpk.targets.gpus import KNOWN

pytestmark = pytest.mark.skipif(ON_GPU, reason="it needs vLLM on its CPU platform")
FP8 = {"num_bits": 8, "type": "float", "strategy": "channel"}
PER_TOKEN = {**FP8, "strategy": "token", "dynamic": True}
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


@pytest.fixture(autouse=True)
def v2_runner(monkeypatch):
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "1")


def dry_run(path, *flags):
    return dry_runs.dry_run(path, "--dtype", "bfloat16", *flags)


def config_only(folder, quantization=None, **sizes):
    config = dense_and_experts(**sizes).config
    config.architectures = ["Qwen3MoeForCausalLM"]
    if quantization:
        config.quantization_config = quantization
    config.save_pretrained(folder)
    return folder


def compressed(weights, activations, **more):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    settings = {"format": "float-quantized", "config_groups": {"group_0": group}}
    return {"quant_method": "compressed-tensors", "ignore": ["re:.*gate$"], **settings, **more}


def modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"], **more}


@pytest.mark.parametrize(
    "form", [x if x == "fp8-static" else pytest.param(x, marks=pytest.mark.slow) for x in FORMS]
)
def test_a_dry_run_has_the_kernels_and_the_floor_of_an_engine(form, tmp_path):
    path, options, _ = write(dense_and_experts(), tmp_path, form)
    with running(path, dtype="bfloat16", **options) as engine:
        (graph,) = engine.llm.collective_rpc(lambda worker: worker._decoder.graph)
    needed = compile_programs(graph, GPU.sms, load_tuning(graph, GPU))

    (Path(path) / "model.safetensors").unlink()
    flags = [f"--{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in options.items()]
    result = dry_run(path, "--no-mpk-wide", *flags)
    assert result.causes == [] and result.weight_bytes == graph.weight_bytes
    ours, engines = (
        [kernel_source(x, ROW_LIMITS[0]) for x in y] for y in (result.programs, needed)
    )
    assert ours == engines


def test_each_card_has_copies_of_what_vllm_would_repack_there(tmp_path):
    def on(card, quantization, *flags):
        path, gpu = config_only(tmp_path, quantization), KNOWN[card]._replace(sms=6)
        return dry_runs.dry_run(path, "--dtype", "bfloat16", *flags, gpu=gpu)

    projections, experts = 256 * (2 * (512 + 256) + 3 * 512), 256 * 4 * 3 * 256
    for card, weights in {"b200": 0, "l4": projections, "a100": projections + experts}.items():
        result = on(card, {**BLOCKS, "modules_to_not_convert": ["model.layers.0.mlp.gate"]})
        assert result.causes == [] and result.copied_bytes == weights + 4 * weights // 128**2
    causes = on("a10", None, "--quantization", "fp8_per_tensor").causes
    assert len(causes) == 2 and all("use an FP8 checkpoint" in x for x in causes), causes


@pytest.mark.smoke
def test_a_floor_counts_a_byte_for_each_weight_and_four_for_each_scale(tmp_path):
    result = dry_run(
        config_only(tmp_path, {**BLOCKS, "ignored_layers": ["model.layers.0.mlp.gate"]})
    )
    attention, two_experts, dense = 2 * (512 + 256), 2 * 3 * 256, 3 * 512
    in_fp8, in_bf16 = 256 * (attention + two_experts + dense), 256 * (4 + 1024)
    assert result.weight_bytes == in_fp8 + 4 * in_fp8 // 128**2 + 2 * in_bf16


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fp8", "fp8_per_channel"])
def test_ranks_that_would_agree_on_their_scales_are_checked_alone(method, tmp_path):
    assert dry_run(config_only(tmp_path), "-tp", "2", "--quantization", method).causes == []


@pytest.mark.slow
def test_the_remedy_for_ranks_that_split_a_block_of_experts_works(tmp_path):
    path = config_only(tmp_path, BLOCKS, moe_intermediate_size=384)
    (cause,) = dry_run(path, "-tp", "2").causes
    assert "blocks of 64 x 64" in cause and "--moe-backend deep_gemm" in cause
    assert dry_run(path, "-tp", "2", "--moe-backend", "deep_gemm").causes == []


@pytest.mark.parametrize(
    ("quantization", "flags", "cause"),
    [
        (None, "--quantization experts_int8", "a method that is not fp8"),
        ({**BLOCKS, "weight_block_size": [64, 64]}, "", "blocks of 64 x 64"),
        (None, "--quantization fp8 --linear-backend marlin", "--linear-backend cutlass"),
        (None, "--quantization fp8 --moe-backend marlin", "--moe-backend triton"),
        (compressed({**FP8, "type": "int"}, {**PER_TOKEN, "type": "int"}), "", "8-bit int"),
        (compressed({**FP8, "strategy": "group", "group_size": 32}, None), "", "groups of 32"),
        (compressed(FP8, None), "", "weight-only FP8"),
        (
            compressed(FP8, PER_TOKEN, transform_config={"config_groups": {"r": ROTATION}}),
            "",
            "o_proj has a transform",
        ),
        (
            modelopt("MIXED_PRECISION", quantized_layers={"x": {"quant_algo": "MXFP8"}}),
            "",
            "weights in MXFP8",
        ),
        (None, "--quantization mxfp8", "mxfp8"),
        (None, '--quantization fp8_per_tensor --quantization-config {"moe":"mxfp8"}', "mxfp8"),
    ],
)
def test_an_unreadable_form_is_declined_by_name(quantization, flags, cause, tmp_path):
    (found,) = dry_run(config_only(tmp_path, quantization), *flags.split()).causes
    assert cause in found
