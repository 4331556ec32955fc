"""`vllm-mpk check` with SGLang's arguments, and what SGLang's flags and models are declined for."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from drafters import make_target, save_with_drafter
from engines import save
from fp8_engines import dense_and_experts, write
from models import make_model, make_other
from servers import VLLM_MPK, run
from sglang_dry_runs import answer_to, causes_against
from sglang_servers import MARKS

from vllm_mpk.targets.gpus import KNOWN

pytestmark = [*MARKS, pytest.mark.cpu]


@pytest.fixture(scope="module")
def model():
    return make_model("qwen3", dtype=torch.bfloat16)


@pytest.fixture(scope="module")
def path(model, tmp_path_factory):
    return save(model, tmp_path_factory.mktemp("qwen3"))


@pytest.fixture(scope="module")
def apart():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield lambda *call: process.submit(*call).result()


@pytest.fixture
def answer(apart):
    def answer(path, flags="", gpu="h100"):
        return apart(answer_to, f"--dtype bfloat16 --model-path {path} {flags}".split(), gpu)

    return answer


def test_the_command_prints_the_answer_and_nothing_else(path):
    done = run([*VLLM_MPK, "check", "--model-path", path, "--executor", "mpk", "--page-size", "16"])
    assert (done.returncode, done.stderr) == (0, "")
    assert "SGLang" in done.stdout and "runs it" in done.stdout and "vLLM" not in done.stdout


def test_the_figures_are_the_checkpoints(answer, model, path):
    report = answer(path, "--max-running-requests 8 --mpk-force --mem-fraction-static 0.5")
    stored = sum(x.nbytes for x in model.parameters())
    rope_table = 2 * 64 * model.config.max_position_embeddings
    assert report["sglang"].startswith("1.") and report["fallbacks"].keys() == {"prefill", "mixed"}
    assert report["memory"]["weight_bytes"] == pytest.approx(stored + rope_table, rel=0.03)
    assert report["memory"]["usable_bytes"] == KNOWN["h100"].memory_bytes // 2
    (cause,) = answer(path, "--mem-fraction-static 0.00001")["causes"]
    assert cause.startswith("the weights take")
    narrow, wide = (answer(path, x)["fallbacks"] for x in ("--no-mpk-wide", "--mpk-force"))
    assert "than 32 tokens" in narrow["batch_size"] and "than 128 tokens" in wide["batch_size"]


@pytest.mark.parametrize(
    "form", ["online", "fp8-static", "fp8-block", "compressed-tensor", "compressed-block"]
)
def test_each_form_of_fp8_takes_what_was_foreseen_off_the_floor(answer, path, form, tmp_path):
    quantized, options, _ = write(make_model("qwen3"), tmp_path, form)
    flags = "--kv-cache-dtype fp8_e4m3" + " --quantization fp8" * bool(options)
    plain, fp8 = answer(path), answer(quantized, flags)
    assert fp8["supported"] and fp8["position_bytes"] == plain["position_bytes"] // 2
    saved = plain["weight_bytes"] - fp8["weight_bytes"]
    assert saved == pytest.approx(plain["saved_by_fp8"], rel=0.03)


def test_every_cause_is_listed_and_the_architecture_is_judged_behind_them(answer, path, tmp_path):
    flags = "--tp-size 2 --enable-fp32-lm-head --attention-backend fa4 --kv-cache-dtype fp8_e5m2"
    report = answer(path, flags)
    named = "--tp-size", "--enable-fp32-lm-head", "back end fa4", "float8_e5m2"
    assert all(x in cause for x, cause in zip(named, report["causes"], strict=True))
    assert report["architecture"]["supported"]
    assert "for Marlin" in answer(path, "--quantization fp8", "a100")["causes"][0]
    report = answer(save(make_model("qwen3", head_dim=40), tmp_path), "--tp-size 2")
    assert report["architecture"]["supported"] is False and "40" in report["causes"][1]


def test_experts_are_taken_unless_they_are_quantized(answer, tmp_path):
    assert answer(save(make_other("qwen3_moe", mlp_only_layers=[]), tmp_path))["supported"]
    path, _, _ = write(dense_and_experts(mlp_only_layers=[]), tmp_path / "fp8", "fp8-block")
    report = answer(path)
    assert "has quantized experts" in report["causes"][0] and report["architecture"]["supported"]


def test_only_chains_of_drafts_are_verified(answer, tmp_path):
    layers = {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [-1, 0, 1]}}
    target, drafter, _ = save_with_drafter(make_target(), "eagle3", tmp_path, layers)
    flags = f"--speculative-draft-model-path {drafter} --speculative-num-steps 3 "
    flags += "--speculative-num-draft-tokens 4 --speculative-algorithm EAGLE3"
    report = answer(target, f"{flags} --speculative-eagle-topk 1")
    assert report["speculation"]["drafts"] == 3 and "only verifies" in report["sglang_samples"][0]
    assert report["cautions"] == ["an EAGLE drafter in SGLang has never run on real hardware"]
    assert "a tree of drafts" in answer(target, f"{flags} --speculative-eagle-topk 2")["causes"][0]
    assert "by NGRAM" in answer(target, "--speculative-algorithm NGRAM")["causes"][0]


def test_a_patch_release_is_taken_only_with_all_its_hooks(apart):
    assert apart(causes_against, "1.0.7.post1") == []
    (cause,) = apart(causes_against, "1.0.7", "process_batch_result")
    assert cause.endswith("differs from 1.0.1: its Scheduler.process_batch_result takes (step)")
