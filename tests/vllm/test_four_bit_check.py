"""`vllm-mpk check` and `vllm-mpk build` on 4-bit models, and on what packing would bring."""

import json
from pathlib import Path

import pytest
from dry_runs import GPU, ROTATION, dry_run
from engines import ON_GPU, running
from four_bit_engines import worker_of, write
from fp8_engines import dense_and_experts
from models import make_model

from vllm_mpk.cli import check
from vllm_mpk.compiler import compile_programs
from vllm_mpk.runtime.build import ROW_LIMITS, kernel_source
from vllm_mpk.runtime.tunings import load_tuning
from vllm_mpk.targets.gpus import KNOWN

pytestmark = pytest.mark.skipif(ON_GPU, reason="it needs vLLM on its CPU platform")
MODELS = Path(__file__).parents[2] / "benchmarks/models"
ONE_LAYER = "--hf-overrides", '{"num_hidden_layers": 1, "layer_types": ["full_attention"]}'
LAYER_WEIGHTS, HEAD_WEIGHTS = 4096 * (6144 + 4096 + 3 * 12288), 4096 * 151936
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}


@pytest.fixture(autouse=True)
def v2_runner(monkeypatch):
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "1")


def printed(result, capsys):
    check.print_rows(
        check._rows(report := check._report(result, False, check._architecture(result, [])))
    )
    return json.loads(json.dumps(report)), " ".join(capsys.readouterr().out.split())


def compressed(weights, activations=None, **more):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    settings = {"format": "pack-quantized", "config_groups": {"group_0": group}}
    return {"quant_method": "compressed-tensors", "ignore": ["re:.*gate$"], **settings, **more}


@pytest.mark.parametrize(
    "form",
    [
        "awq-128",
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in ("gptq-64", "w4a16-32", "nvfp4-modelopt", "nvfp4-compressed", "mxfp4")
        ),
    ],
)
def test_a_dry_run_has_the_kernels_and_the_copies_of_an_engine(form, tmp_path):
    path, _, _ = write(dense_and_experts(), tmp_path, form)
    options = {"dtype": "bfloat16", "max_model_len": 64, "max_num_seqs": 2}
    with running(path, {"pack_weights": True}, **options) as engine:
        graph, copied = worker_of(engine)._decoder.graph, engine.status()["program"]["copied_bytes"]
    needed = compile_programs(graph, GPU.sms, load_tuning(graph, GPU))

    (Path(path) / "model.safetensors").unlink()
    result = dry_run(path, "--dtype", "bfloat16", "--mpk-pack-weights", "--max-model-len", "64")
    assert result.causes == [] and result.weight_bytes == graph.weight_bytes
    assert {"four_bit": result.copied_bytes, "packed": result.packing.copied_bytes} == copied
    ours, engines = (
        [kernel_source(x, ROW_LIMITS[0]) for x in y] for y in (result.programs, needed)
    )
    assert ours == engines


def test_check_shows_a_copy_only_where_machete_is_not_used(capsys):
    in_4_bits = LAYER_WEIGHTS // 2 + LAYER_WEIGHTS // 128 * 2
    result = dry_run(MODELS / "qwen3-8b-w4a16", *ONE_LAYER)
    report, text = printed(result, capsys)
    assert result.weight_bytes == in_4_bits + 2 * HEAD_WEIGHTS
    assert report["copied_bytes"] == 0 and "Copy" not in text

    result = dry_run(MODELS / "qwen3-8b-w4a16", *ONE_LAYER, "--linear-backend", "marlin")
    report, text = printed(result, capsys)
    assert report["copied_bytes"] == in_4_bits and "Copy 99.5 MB on a GPU" in text

    result = dry_run(MODELS / "qwen3-8b-w4a16", *ONE_LAYER, gpu=KNOWN["rtx-5090"]._replace(sms=6))
    assert result.copied_bytes == in_4_bits


def test_check_says_what_packing_would_gain_and_cost(capsys):
    plain = 2 * (LAYER_WEIGHTS + HEAD_WEIGHTS)
    off, text = printed(dry_run(MODELS / "qwen3-8b", *ONE_LAYER), capsys)
    size, saved = off["packing"]["copied_bytes"], off["packing"]["floor_ms_saved"]
    assert 0.75 < size / plain < 0.76 and saved == round(GPU.floor_ms(plain - size), 4)
    assert f"Packing off: --mpk-pack-weights would take {saved:.2f} ms off the floor" in text
    assert f"for {size / 1e9:.2f} GB" in text

    on, text = printed(dry_run(MODELS / "qwen3-8b", *ONE_LAYER, "--mpk-pack-weights"), capsys)
    assert on["packing"] == {**off["packing"], "enabled": True} and "Packing on" in text
    assert on["floor_ms"] == pytest.approx(off["floor_ms"] - saved, abs=2e-4)

    (cause,) = dry_run(MODELS / "qwen3-8b-awq", *ONE_LAYER, "--mpk-pack-weights").causes
    assert "only bfloat16 weights, and the model's dtype is torch.float16" in cause


@pytest.mark.parametrize(
    ("quantization", "cause"),
    [
        ({**GPTQ, "bits": 8}, "8-bit int weights"),
        ({**GPTQ, "dynamic": {"+:.*o_proj": {"bits": 8}}}, "8-bit int weights"),
        (compressed({**INT4, "num_bits": 3}), "3-bit int weights"),
        (compressed({**INT4, "group_size": 16}), "groups of 16 weights"),
        (compressed(INT4, {"num_bits": 8, "type": "int"}), "and 8-bit activations"),
        (compressed({**INT4, "type": "float"}), "neither NVFP4 nor MXFP4"),
        (compressed(INT4, transform_config={"config_groups": {"r": ROTATION}}), "a transform"),
    ],
)
def test_an_unreadable_4_bit_form_is_declined_by_name(quantization, cause, tmp_path):
    config = dense_and_experts().config
    config.architectures, config.quantization_config = ["Qwen3MoeForCausalLM"], quantization
    config.save_pretrained(tmp_path)
    (found,) = dry_run(tmp_path, "--dtype", "bfloat16").causes
    assert cause in found


def test_a_quantized_embedding_is_declined_by_name(tmp_path):
    config = make_model(num_hidden_layers=1, tie_word_embeddings=False).config
    config.architectures, config.quantization_config = ["Qwen3ForCausalLM"], compressed(INT4)
    config.quantization_config["config_groups"]["group_0"]["targets"].append("re:.*embed_tokens")
    config.save_pretrained(tmp_path)
    (found,) = dry_run(tmp_path, "--dtype", "bfloat16").causes
    assert "model.embed_tokens is a quantized embedding" in found
