"""benchmarks/engine.py, with tiny models on the CPU. Only its times need a GPU."""

import json
import re
import sys
from types import SimpleNamespace

import engine
import pytest
import results
import torch
from drafters import save_pair
from engines import logits_of, prompts, running, save
from four_bit_engines import worker_of, write_gpt_oss
from harness import comparison, four_bit, remote, shapes
from harness.cases import MODELS
from harness.checkpoints import write_fp8
from harness.memory import waves
from hybrids import needs_hybrids
from models import make_model, make_other
from servers import path_with

import vllm_mpk
from vllm_mpk.engines.vllm import releases
from vllm_mpk.ir.formats import FP8
from vllm_mpk.measure.case import Case
from vllm_mpk.measure.precision import Precision
from vllm_mpk.measure.workload import random_graph
from vllm_mpk.runtime.tunings import tuning_path

pytestmark = pytest.mark.cpu


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("benchmark")
    sizes = {"dtype": torch.bfloat16, "vocab_size": 1024}  # vLLM would pad 1,000.
    mixture = make_other("qwen3_moe", moe_intermediate_size=128, **sizes)
    write_fp8(save(mixture, folder / "source"), folder / "mixture", "fp8-block")
    dense = save(make_model(**sizes), folder / "plain")
    write_fp8(dense, folder / "dense", "compressed-channel")
    return folder


def test_pairs_share_a_wave_while_they_fit_and_one_that_cannot_is_split():
    pairs = [[size, size] for size in (12, 33, 14, 60, 20)]
    assert waves(pairs, float, 78) == [[12, 12, 14, 14], [33, 33], [60], [60], [20, 20]]


@pytest.fixture(scope="module", params=["dense", "mixture"])
def seeded(request, folder):
    """Gives a checkpoint, and the graph of an engine that has its seeded weights."""
    from vllm.model_executor import model_loader

    path, loaders = str(folder / request.param), dict(model_loader._LOAD_FORMAT_TO_MODEL_LOADER)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model_loader, "_LOAD_FORMAT_TO_MODEL_LOADER", loaders)
        from harness.worker import SeededLoader

        loaders["dummy"] = SeededLoader
        with running(path, load_format="dummy", dtype="bfloat16") as served:
            return path, served.llm.collective_rpc(lambda worker: worker._decoder.graph)[0]


def test_the_random_model_has_the_engines_floor_and_stored_tuning(seeded):
    path, graph = seeded
    random = random_graph(path, "cpu", Precision())
    assert (random.weight_bytes, tuning_path(random)) == (graph.weight_bytes, tuning_path(graph))


def test_seeded_weights_fill_fp8_and_keep_the_size_of_their_inputs(seeded):
    _, graph = seeded
    quantized = [x for x, weight in graph.weights.items() if f"{x}:scales" in graph.weights]
    assert len(quantized) >= 8
    for key in quantized:
        values, scales = graph.weights[key], graph.weights[f"{key}:scales"]
        assert values.dtype == FP8 and 100 < values.float().std() < 120
        gain = values.float().std() * scales.mean() * values.shape[-1] ** 0.5
        assert scales.min() > 0 and 0.03 < gain < 1.3


@pytest.fixture
def seeded_options(monkeypatch):
    from vllm.model_executor import model_loader

    loaders = dict(model_loader._LOAD_FORMAT_TO_MODEL_LOADER)
    monkeypatch.setattr(model_loader, "_LOAD_FORMAT_TO_MODEL_LOADER", loaders)
    from harness.worker import SeededLoader

    loaders["dummy"] = SeededLoader
    return {"load_format": "dummy", "dtype": "bfloat16", "max_model_len": 64, "max_num_seqs": 2}


@pytest.mark.slow
@pytest.mark.parametrize("form", ["awq-128", "w4a16-128", "nvfp4-compressed", "mxfp4"])
def test_seeded_4_bit_weights_have_the_size_and_formats_of_a_random_models(
    form, folder, tmp_path, seeded_options
):
    four_bit.write_checkpoint(folder / "source", tmp_path, form)
    with running(str(tmp_path), **seeded_options) as served:
        graph = served.llm.collective_rpc(lambda worker: worker._decoder.graph)[0]
        model = served.llm.collective_rpc(lambda worker: worker.model_runner.get_model())[0]
    random = random_graph(str(tmp_path), "cpu", Precision())
    assert (random.weight_bytes, tuning_path(random)) == (graph.weight_bytes, tuning_path(graph))
    gate_up, down = model.model.layers[0].mlp.experts.routed_experts.dequantized
    for weight, gain in ((gate_up.float(), 1), (down.float(), 0.05)):
        assert 0.7 < weight.std() * weight.shape[-1] ** 0.5 / gain < 1.4
        assert weight.mean().abs() < weight.std() / 30


@pytest.mark.slow
def test_gpt_oss_has_the_floor_and_stored_tuning_of_its_engine(tmp_path, seeded_options):
    from harness.worker import SHARP_QUERIES, Extension

    path, _ = write_gpt_oss(make_other("gpt_oss", fresh_class=True, vocab_size=1024), tmp_path)
    with running(path, **seeded_options) as served:
        worker = worker_of(served)
        graph, model = worker._decoder.graph, worker.model_runner.get_model()
        Extension.sharpen_attention(worker)
    random = random_graph(path, "cpu", Precision())
    assert (random.weight_bytes, tuning_path(random)) == (graph.weight_bytes, tuning_path(graph))
    assert model.model.embedding.weight.std() > 0.9
    queries, keys, _ = model.model.layers[0].attn.qkv_proj.weight.float().split([384, 128, 128])
    assert queries.std() / keys.std() == pytest.approx(SHARP_QUERIES, rel=0.05)


@pytest.fixture
def on_the_cpu(tmp_path, monkeypatch):
    options = comparison.Comparison.options
    # On a CPU only the plugin's worker runs, so it stands in for stock.
    monkeypatch.setattr(
        comparison.Comparison,
        "options",
        lambda self, arm: vllm_mpk.engine_args() | options(self, arm) | {"dtype": "bfloat16"},
    )
    monkeypatch.setattr(engine, "measure_gpu", lambda: (1e6, 20 << 30))
    monkeypatch.setattr(remote, "OUTPUT_TOKENS", 4)
    monkeypatch.setattr(remote, "WARM_UP_TOKENS", 2)
    monkeypatch.setenv("PYTHONPATH", path_with())
    monkeypatch.setenv("MPK_RESULTS", str(tmp_path / "results.json"))


@pytest.mark.slow
def test_each_model_gets_its_own_options_and_outlives_anothers_failure(
    folder, on_the_cpu, tmp_path, monkeypatch, capfd
):
    models = [
        f"{folder}/dense --max-model-len 100000",
        f"{folder}/mixture --kv-cache-dtype fp8 --cases 2x9 --sweep 2x40 --turns --restart",
    ]
    for name, value in {"CACHED_TOKENS": (128,), "NEW_TOKENS": (5, 200), "ROUNDS": 1}.items():
        monkeypatch.setattr(shapes, name, value)
    flags = "--lean --repeats 1 --samplings greedy --cases 1x5 --sweep-tokens 4"
    monkeypatch.setattr(sys, "argv", ["engine.py", *models, *flags.split()])
    with pytest.raises(SystemExit, match=r"above: \S+/dense$"):
        engine.main()

    printed, errors = capfd.readouterr()
    assert re.search(r"(?s)the engine failed: .*100000", errors)
    assert printed.count("s more, alone") == 1

    run, start_up, sweep, turns = results.load(tmp_path / "results.json")
    assert [x["seconds"] > 0 for x in start_up.rows] == [True, True]
    assert [(x["case"], x["megakernel_share"] > 0) for x in sweep.rows] == [("2 x 40", True)]
    assert [(x["new"], x["megakernel_share"]) for x in turns.rows] == [(5, 1), (200, 0)]
    assert run.key[:3] == ("experts", "mixture", "FP8 KV") and run.details["moe_backend"]
    (row,) = run.rows
    experts = row["experts_per_layer"]
    assert row["case"] == "2 x 9" and 4 <= experts <= 8
    attention, expert, mlp = 256 * (512 + 256), 3 * 256 * 128, 3 * 256 * 512
    fp8 = (3 * attention + 2 * experts * expert + mlp) * (1 + 4 / 128**2)
    plain, kv = 2 * 256 * (1024 + 2 * 16), 2 * (9 + 256) * 3 * 2 * 2 * 64
    assert row["floor_ms"] == pytest.approx((fp8 + plain + kv) / 1e6)


@pytest.mark.slow
def test_speculation_records_its_acceptance_and_who_made_the_tokens(
    on_the_cpu, tmp_path, monkeypatch, capfd
):
    monkeypatch.setattr(remote, "OUTPUT_TOKENS", 12)
    pair = save_pair("eagle3", tmp_path)
    models = [
        f"{pair.target} --method eagle3 --drafter {pair.drafter} --synthetic-length 4",
        f"{pair.target} --method ngram --drafts 2",
    ]
    flags = "--lean --force --repeats 1 --samplings greedy --cases 1x5"
    monkeypatch.setattr(sys, "argv", ["engine.py", *models, *flags.split()])
    engine.main()

    synthetic, true = results.load(tmp_path / "results.json")
    assert synthetic.variant == "EAGLE-3, 3 drafts, synthetic acceptance"
    assert true.variant == "n-gram, 2 drafts, true acceptance"
    (row,), (true_row,) = synthetic.rows, true.rows
    assert row["stock_length"] == row["megakernel_length"] == 4
    assert true_row["stock_length"] == true_row["megakernel_length"] < 2
    assert row["megakernel_share"] == true_row["megakernel_share"] == 1
    assert synthetic.counters["launches that drafted"] and true.counters["launches that drafted"]
    assert "4.00 (synthetic)" in capfd.readouterr().out


@pytest.mark.slow
@pytest.mark.skipif(releases.series() < releases.FIRST_LORA, reason="adapters run on stock")
def test_both_arms_get_the_same_adapters(on_the_cpu, folder, tmp_path, monkeypatch):
    model = f"{folder}/plain --adapters 2 --no-mpk-penalties --cases 3x5"
    flags = "--lean --force --repeats 1 --samplings greedy"
    monkeypatch.setattr(sys, "argv", ["engine.py", model, *flags.split()])
    engine.main()

    (run,) = results.load(tmp_path / "results.json")
    assert run.variant == "2 LoRA adapters of rank 16"
    assert run.counters["tokens"] > run.details["tokens_on_stock"]
    assert run.counters["launches with an adapter"] == run.counters["launches"]


def shrunken(name, folder):
    """Writes a benchmark's configuration of Qwen3.5, with few and narrow layers."""
    config = json.loads((MODELS / name / "config.json").read_text())
    text, sizes = config["text_config"], {"hidden_size": 256, "intermediate_size": 256}
    sizes |= {"num_attention_heads": 4, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
    sizes |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    sizes |= {"vocab_size": 1024, "eos_token_id": 2, "layer_types": text["layer_types"][2:4]}
    text |= {key: size for key, size in sizes.items() if key in text} | {"num_hidden_layers": 2}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


@needs_hybrids
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "method"), [("qwen3.5-9b", "mtp"), ("qwen3.5-35b-a3b-fp8-block", None)]
)
def test_a_seeded_qwen3_5_keeps_a_finite_state_and_has_a_random_models_tuning(
    name, method, seeded_options, tmp_path
):
    path = shrunken(name, tmp_path)
    args = SimpleNamespace(method=method, drafter=None, drafts=3, synthetic_length=method and 2.8)
    args.kv_cache_dtype, args.mpk_pack_weights, args.lean = "auto", False, True
    args.cases, args.max_model_len, args.adapters = [Case.parse("1x39")], None, None
    args.sweep, args.sweep_tokens, args.turns = None, 0, False
    options = comparison.Comparison(path, args).options(comparison.STOCK)
    with running(path, skip_tokenizer_init=True, **options | seeded_options) as served:
        graph = served.llm.collective_rpc(lambda worker: worker._decoder.graph)[0]
        (request,) = served.generate(prompts(50), 3)
        speculation = served.status()["program"].get("speculation")
    assert 0.5 < logits_of(request).std() < 2
    random = random_graph(path, "cpu", Precision())
    assert random.weight_bytes == graph.weight_bytes
    if method:
        assert (speculation["method"], speculation["verification_only"]) == (method, None)
    else:
        assert (random.state_bytes, tuning_path(random)) == (graph.state_bytes, tuning_path(graph))
