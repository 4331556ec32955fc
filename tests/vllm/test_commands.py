"""The commands that users run, each in processes of its own."""

import json
import re

import forking
import pytest
import torch
from engines import LARGEST_STEP, ON_GPU, save
from models import make_model
from servers import VLLM, VLLM_MPK, run, serving, status
from transformers import AutoModelForCausalLM, AutoTokenizer

from vllm_mpk.cli.main import DEMO_MODEL
from vllm_mpk.engines.vllm import releases
from vllm_mpk.engines.vllm.environment import CPU_VARIABLES

pytestmark = pytest.mark.slow


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return save(make_model("qwen3", dtype=torch.bfloat16), tmp_path_factory.mktemp("qwen3"))


@pytest.mark.skipif(ON_GPU, reason="free-running text is comparable only in float32, on the CPU")
def test_smollm2_gives_transformers_greedy_tokens():
    tokenizer = AutoTokenizer.from_pretrained(DEMO_MODEL)
    model = AutoModelForCausalLM.from_pretrained(DEMO_MODEL, dtype=torch.float32)
    texts = [
        "The capital of France is",
        "def fibonacci(n):",
        "Once upon a time, in a land far away,",
    ]
    prompts = [tokenizer.encode(text) for text in texts]
    expected = [
        model.generate(torch.tensor([p]), do_sample=False, max_new_tokens=20)[0, len(p) :].tolist()
        for p in prompts
    ]
    flags = "--mpk-max-burst 7 --no-mpk-wide --no-mpk-prefill"
    with serving([*VLLM_MPK, "serve", DEMO_MODEL, *flags.split()]) as client:
        request = {"prompt": prompts, "temperature": 0, "max_tokens": 20, "return_token_ids": True}
        choices = client.post("/v1/completions", json=request).json()["choices"]
        counters = status(client)
    assert [choice["token_ids"] for choice in choices] == expected
    decoded = sum(len(tokens) - 1 for tokens in expected)
    assert counters["backend"] == "reference" and counters["tokens"] >= decoded - 3
    assert counters["bursts"]["7"] >= 2
    assert counters["tokens"] + counters["fallbacks"].get("mixed", 0) == decoded


def test_vllm_serve_answers_vllm_bench_serve(checkpoint, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(
        "executor: mpk\nmpk-force: true\nmax-model-len: 384\n"
        "kv-cache-memory-bytes: 100000000\ngpu-memory-utilization: 0.02\n"
    )
    variables = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn", forking.VARIABLE: ""}
    variables |= {} if ON_GPU else CPU_VARIABLES
    command = [*VLLM, "serve", checkpoint, "--config", str(config), "-cc.mode=0"]
    with serving([*command, "--distributed-executor-backend", "mp"], **variables) as client:
        load = "--dataset-name random --input-len 20 --output-len 16 --num-prompts 8 --ignore-eos"
        result = tmp_path / "result.json"
        done = run(
            [
                *(*VLLM, "bench", "serve", "--model", checkpoint, *load.split()),
                *("--base-url", str(client.base_url).rstrip("/"), "--max-concurrency", "4"),
                *("--save-result", "--result-filename", str(result)),
            ]
        )
        counters = status(client)
    assert done.returncode == 0, done.stderr
    report = json.loads(result.read_text())
    assert (report["completed"], report["total_output_tokens"]) == (8, 8 * 16)
    assert counters["backend"] == ("cuda" if ON_GPU else "reference")
    assert counters["tokens"] > 8 * 15 / 2 and counters["bursts"]
    if releases.series() >= releases.FIRST_WIDE:
        assert counters["program"]["max_tokens"] == LARGEST_STEP
        assert counters["prompt_tokens"] >= 8


def test_the_demo_shows_text_graph_and_counters(checkpoint):
    done = run([*VLLM_MPK, "demo", checkpoint, "--prompt", "w5 [bold]w6", "--max-tokens", "5"])
    assert done.returncode == 0, done.stderr
    assert "> w5 [bold]w6\n" in done.stdout and " tasks, " in done.stdout
    assert "4 tokens in " in done.stdout
    assert ("correctness, not speed" in done.stdout) != ON_GPU
    assert ON_GPU or not re.search(r"(?m)^W\d|WARNING|Warning|Failed", done.stdout + done.stderr)


def test_the_demo_names_what_it_cannot_run(tmp_path):
    model = make_model("qwen3", dtype=torch.bfloat16, head_dim=32)
    done = run([*VLLM_MPK, "demo", save(model, tmp_path)])
    assert done.returncode == 1 and "Traceback" not in done.stderr.rpartition("vllm-mpk: ")[2]
    assert "head size 32" in done.stderr
