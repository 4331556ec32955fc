"""What `vllm-mpk check` says beyond its verdict: the architecture, the memory, and its advice."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from dry_runs import GPU
from engines import ON_GPU, inspect_models_in_this_process, save
from models import make_model
from packaging.version import Version

from vllm_mpk.cli import check
from vllm_mpk.engines.vllm import releases

pytestmark = pytest.mark.skipif(ON_GPU, reason="it needs vLLM on its CPU platform")
GPTQ = {"quant_method": "gptq", "bits": 8, "group_size": 128, "desc_act": False, "sym": True}
TOKEN_BYTES = 2 * 2 * 2 * 64 * 2  # These are the layers, K and V, the heads, their size, and bf16.


@pytest.fixture(scope="module")
def model():
    return make_model("qwen3", dtype=torch.bfloat16)


@pytest.fixture(scope="module")
def path(model, tmp_path_factory):
    return save(model, tmp_path_factory.mktemp("qwen3"))


@pytest.fixture
def answer():
    """Returns the JSON, with the table's text under a further key."""
    from vllm_mpk.engines.vllm.offline.dry_run import dry_run

    inspect_models_in_this_process()

    def answer(path, *flags, gpu=GPU):
        result = dry_run(arguments := [str(path), *flags], gpu)
        report = check._report(result, False, check._architecture(result, arguments))
        rows = (" ".join([name, *lines]) for name, lines in check._rows(report).items())
        return {**json.loads(json.dumps(report)), "text": " ".join(rows)}

    return answer


@pytest.mark.parametrize("activation", ["silu", "relu"])
def test_the_architecture_is_judged_behind_the_other_causes(answer, activation, tmp_path):
    config = make_model("llama", hidden_act=activation, dtype=torch.bfloat16).config
    config.architectures, config.quantization_config = ["LlamaForCausalLM"], GPTQ
    config.save_pretrained(tmp_path)
    report = answer(tmp_path, "--dtype", "bfloat16", "--enable-prompt-embeds")
    weights, embeddings, *others = report["causes"]
    if releases.series() == releases.OLDEST:  # There, prompt embeddings also need the old runner.
        assert "runner" in others.pop(0)
    assert "8-bit int weights (use" in weights and "(drop --enable-prompt-embeds)" in embeddings
    assert report["architecture"]["supported"] == (activation == "silu")
    assert ["aten.relu" in cause for cause in others] == [True] * (activation == "relu")
    assert ("Architecture supported" in report["text"]) == (activation == "silu")


def test_a_refused_release_still_judges_the_model(answer, path, monkeypatch):
    nightly = Version("{}.{}.9.dev1".format(*releases.series()))
    monkeypatch.setattr(releases, "installed", lambda: nightly)
    monkeypatch.setitem(releases._HOOKS, "vllm.config", {"Gone": ()})
    report = answer(path)
    assert "no vllm.config.Gone" in report["causes"][0] and report["architecture"]["supported"]
    assert "Architecture could not be judged" in answer(f"{path}/missing")["text"]


@pytest.mark.skipif(releases.series() < (0, 36), reason="older releases lack some features")
def test_every_remedy_names_a_feature_and_flags_that_exist():
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    from vllm_mpk.engines.vllm import support
    from vllm_mpk.engines.vllm.flags import add_serve_flags

    source = Path(support.__file__).read_text()
    assert all(source.count(f'"{feature}":') == 2 for feature in support._REMEDIES)
    named = set(re.findall(r"--\w[\w-]+", " ".join(support._REMEDIES.values())))
    assert named <= set(add_serve_flags(FlexibleArgumentParser())._option_string_actions)


def test_the_memory_is_the_checkpoints_and_each_shortage_has_its_remedy(answer, model, path):
    from vllm_mpk.engines.vllm.offline.dry_run import dry_run

    result = dry_run([path, "--max-model-len", "100", "--mpk-pack-weights"], GPU)
    fit, stored = result.memory, sum(x.nbytes for x in model.parameters())
    rope_table = 2 * 64 * model.config.max_position_embeddings
    assert fit.weight_bytes == pytest.approx(stored + rope_table, rel=0.01)
    assert fit.request_bytes == 100 * TOKEN_BYTES
    assert fit.copied_bytes == result.packing.copied_bytes

    def causes(usable, **changes):
        return " ".join(replace(fit, usable_bytes=usable, **changes).causes())

    needed = fit.weight_bytes + fit.copied_bytes + fit.request_bytes
    assert causes(needed) == "" and "drop --mpk-pack-weights" in causes(needed - 1)
    assert "lower --max-model-len" in causes(fit.weight_bytes + fit.request_bytes - 1)
    assert "raise --tensor-parallel-size" in causes(fit.weight_bytes - 1)
    assert "lower --kv-cache-memory-bytes" in causes(needed, given_cache_bytes=needed)
    assert "lower --max-model-len" in causes(needed, given_cache_bytes=fit.request_bytes - 1)


def test_a_server_that_does_not_fit_is_declined_and_ranks_share_the_weights(answer, model, path):
    stored = sum(x.nbytes for x in model.parameters())
    gpu = GPU._replace(memory_bytes=2 * stored)
    flags = "--max-model-len", "100", "--gpu-memory-utilization", "0.45"
    alone, shared = answer(path, *flags, gpu=gpu), answer(path, *flags, "-tp", "2", gpu=gpu)
    assert not alone["supported"] and "the weights take" in alone["causes"][0]
    assert alone["architecture"]["supported"] and shared["supported"]
    left = int(0.9 * stored) - shared["memory"]["weight_bytes"]
    assert shared["memory"]["kv_cache_tokens"] == left // (TOKEN_BYTES // 2)
    assert re.search(
        r"runs it.* Caution .*tensor parallelism .* never run .* Floor", shared["text"]
    )


def test_cautions_and_gains_follow_the_deployment(answer, path):
    plain, method = answer(path), "ngram" if releases.series() > releases.OLDEST else None
    assert (plain["cautions"], plain["drafter_to_try"]) == ([], method)
    needed = plain["memory"]["weight_bytes"] + 100 * TOKEN_BYTES
    gpu = GPU._replace(name="H100 NVL", peak_bytes_per_second=1e9, memory_bytes=needed)
    flags = "--max-model-len", "100", "--gpu-memory-utilization", "1"  # Its default has varied.
    slow = answer(path, "--enable-lora", "--no-mpk-lora", *flags, gpu=gpu)
    fp8 = answer(path, "--quantization", "fp8", *flags, gpu=gpu)
    saved = slow["floor_ms"] - fp8["floor_ms"]
    assert saved < slow["fp8_floor_ms_saved"] < saved * 1.03  # It leaves out a scale for each row.
    assert fp8["fp8_floor_ms_saved"] is None and "FP8 --quantization fp8 would" in slow["text"]
    card, memory, lora = slow["cautions"]
    assert "H100 NVL has never run" in card and "LoRA" in lora and "may not start" in memory
