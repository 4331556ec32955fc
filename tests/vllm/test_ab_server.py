"""`vllm-mpk ab` against a real server."""

import json
import signal
import subprocess
from pathlib import Path

import pytest
import torch
from engines import ON_GPU, save
from models import make_model
from servers import VLLM_MPK, run, serving, status, switch

pytestmark = pytest.mark.slow
KEY = "sk-very-secret"
ADMIN_KEY = "the-admins-own"
LOAD = ["--rounds", "2", "--output-len", "6"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    checkpoint = save(make_model("qwen3", dtype=torch.bfloat16), tmp_path_factory.mktemp("qwen3"))
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    Path(checkpoint, "chat_template.jinja").write_text(template)
    flags = ["--api-key", KEY, "--max-model-len", "256", "--no-mpk-wide", "--no-mpk-prefill"]
    if ON_GPU:
        flags += ["--mpk-force", "-cc.mode=0", "--kv-cache-memory-bytes", "100000000"]
        flags += ["--gpu-memory-utilization", "0.02"]
    with serving([*VLLM_MPK, "serve", checkpoint, *flags], MPK_ADMIN_KEY=ADMIN_KEY) as client:
        client.headers["X-MPK-Admin-Key"] = ADMIN_KEY
        client.headers["Authorization"] = f"Bearer {KEY}"
        yield client


def command(server, out, *flags):
    keys = ["--api-key", KEY, "--admin-key", ADMIN_KEY]
    return [*VLLM_MPK, "ab", "--url", str(server.base_url), *keys, "--out", out, *flags]


def report_in(folder):
    return json.loads((folder / "report.json").read_text())


def metric(server, name):
    lines = server.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name + "{"))


def test_one_server_is_compared_with_itself_and_restored(server, tmp_path):
    done = run(command(server, tmp_path, *LOAD, "--concurrency", "1", "2", "--input-len", "140"))
    assert done.returncode == 0, done.stderr
    report = report_in(tmp_path)
    assert status(server)["enabled"] and report["problems"] == []
    assert ("correctness, not speed" in done.stdout) != ON_GPU
    assert [level["concurrency"] for level in report["levels"]] == [1, 2]
    for level in report["levels"]:
        requests = 2 * 3 * level["concurrency"]
        stock, megakernel = (arm["counters"] for arm in level["arms"])
        assert stock["fallbacks"] == {"disabled": requests * 5}
        assert megakernel["megakernel_share"] > 0.5
        assert {(arm["input_tokens"], arm["output_tokens"]) for arm in level["arms"]} == {
            (requests * 140, requests * 6)
        }
        assert ON_GPU or level["agreement"]["identical"] == requests
        assert not any(round_["foreign_tokens"] for round_ in level["rounds"])
    assert metric(server, "vllm:prefix_cache_queries_total") > 0
    assert metric(server, "vllm:prefix_cache_hits_total") == 0


def test_a_rate_of_arrivals_gives_percentiles(server, tmp_path):
    flags = ["--request-rate", "8", "--turn-seconds", "0.5", "--input-len", "8"]
    done = run(command(server, tmp_path, *LOAD, *flags))
    assert done.returncode == 0 and "Req/s" in done.stdout, done.stderr
    (level,) = report_in(tmp_path)["levels"]
    assert level["request_rate"] == 8 and level["arms"][1]["counters"]["megakernel_tokens"]
    for arm in level["arms"]:
        assert arm["completed"] == 8 and arm["ttft_ms"]["p99"] > arm["ttft_ms"]["median"]
    assert "at request rate 8" in (tmp_path / "report.html").read_text()


def test_own_prompts_go_to_both_apis_and_one_too_long_is_named(server, tmp_path):
    entries = [
        {"prompt": "w5 w6"},
        {"messages": [{"role": "user", "content": "w7 w8 w9"}]},
        {"prompt": "w5 " * 300},
    ]
    (prompts := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, entries)))
    flags = ["--url", f"{server.base_url}/v1", "--prompts", prompts, "--min-speedup", "1e-9"]
    done = run(command(server, tmp_path, *LOAD, "--concurrency", "1", *flags))
    assert done.returncode == 3 and "line 3: HTTP 400" in done.stdout, done.stderr
    for arm in report_in(tmp_path)["levels"][0]["arms"]:
        assert (arm["completed"], arm["failed"], arm["input_tokens"]) == (4, 2, 2 * (2 + 3))


def test_a_requests_own_settings_choose_its_path(server, tmp_path):
    table = "prompt,ignore_eos,n,max_tokens,allowed_token_ids\nw5 w6,true,2,4,[7]\n"
    (prompts := tmp_path / "prompts.csv").write_text(table)
    before = status(server)
    done = run(command(server, tmp_path, *LOAD, "--concurrency", "1", "--prompts", prompts))
    assert done.returncode == 0, done.stderr
    (level,) = report_in(tmp_path)["levels"]
    assert [arm["output_tokens"] for arm in level["arms"]] == [6 * 2 * 4] * 2
    # Allowed tokens need vLLM's sampler, so the megakernel ran but never sampled.
    after = status(server)
    assert after["launches"] > before["launches"] and after["bursts"] == before["bursts"]
    assert after["engine_sampled"]["token_lists"] > 0


@pytest.mark.parametrize(
    ("key", "message"), [("", "needs its admin key"), ("no-one's", "is wrong")]
)
def test_without_the_admin_key_a_run_ends_in_one_line(server, tmp_path, key, message):
    flips, done = status(server)["flips"], run(command(server, tmp_path, "--admin-key", key))
    assert (done.returncode, status(server)["flips"]) == (1, flips)
    (line,) = filter(None, done.stderr.splitlines())
    assert message in line


def test_a_roll_back_during_a_run_stands(server, tmp_path):
    flags = [*LOAD, "--concurrency", "1", "--input-len", "8", "--rounds", "1000"]
    try:
        with subprocess.Popen(command(server, tmp_path, *flags), stderr=subprocess.PIPE) as process:
            assert any(b"round 2/" in line for line in process.stderr)  # Stock goes next.
            switch(server, False).raise_for_status()
            assert b"someone else flipped the switch" in process.stderr.read()
        assert process.returncode == 1 and not status(server)["enabled"]
    finally:
        switch(server, True)


def test_ctrl_c_restores_the_switch_and_keeps_the_rounds(server, tmp_path):
    flags = [*LOAD, "--concurrency", "1", "--input-len", "8", "--rounds", "1000", "--allow-enable"]
    switch(server, False).raise_for_status()
    try:
        with subprocess.Popen(command(server, tmp_path, *flags), stderr=subprocess.PIPE) as process:
            assert any(b"round 3/" in line for line in process.stderr)  # It ends switched on.
            process.send_signal(signal.SIGINT)
            assert b"Traceback" not in process.stderr.read()
        assert process.returncode == 130 and not status(server)["enabled"]
    finally:
        switch(server, True)
    assert len(report_in(tmp_path)["levels"][0]["rounds"]) >= 3
