"""`vllm-mpk ab` against a scripted server, for what a real one cannot be made to do."""

import asyncio
import json
import math
import os
import re
import signal
import socket
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
from fastapi.responses import JSONResponse, Response, StreamingResponse
from scripted_server import KEY, error, event
from servers import PLAIN, VLLM_MPK, run

from vllm_mpk.ab import plan
from vllm_mpk.ab.load import poisson_arrivals
from vllm_mpk.cli.main import main

LOAD = ["--concurrency", "2", "--rounds", "4", "--output-len", "9"]
# Each arm has a probe and a warm-up before the first round. Then each turn is 6 requests.
UNTIMED = 2 + 2 * 6
TOKEN = event({"choices": [{"text": "a"}]})


@pytest.fixture
def clock(monkeypatch):
    """The run's clock stands still, but for what a test adds, and `step` at each look."""
    clock = SimpleNamespace(now=0, step=0)

    def monotonic():
        clock.now += clock.step
        return clock.now

    monkeypatch.setattr("vllm_mpk.ab.experiment.monotonic", monotonic)
    return clock


def without_plugin(server):
    server.on_route = lambda path: "/mpk/" in path and error("not found", 404)


def as_released(server):
    """The first release's status has no count of flips."""

    def status(path):
        keys = {"enabled": server.engines[0].enabled, "declined": None, "tokens": server.tokens}
        return "/mpk/" in path and JSONResponse({**keys, "fallbacks": server.fallbacks})

    server.on_route = status


def endless(chunk):
    async def chunks():
        yield TOKEN
        while True:
            yield chunk
            await asyncio.sleep(0.001)

    return StreamingResponse(chunks())


@pytest.fixture
def ab(server, tmp_path, monkeypatch, capsys):
    """Runs the command in this process. Returns its exit status, all it printed, and its report."""

    monkeypatch.setenv("VLLM_API_KEY", KEY)
    # Drawing the plots takes longer than a run. The subprocesses below draw them.
    monkeypatch.setattr("vllm_mpk.ab.page._plots", lambda report: b"")

    def ab(*flags, url=server.url, load=LOAD):
        command = ["vllm-mpk", "ab", "--url", url, "--out", tmp_path / "out", *load, *flags]
        monkeypatch.setattr(sys, "argv", list(map(str, command)))
        with pytest.raises(SystemExit) as exited:
            main()
        printed = "".join(capsys.readouterr())
        files = {path.name: path.read_text() for path in tmp_path.glob("out/*")}
        assert not any("secret" in text for text in (printed, *files.values()))
        return exited.value.code, printed, json.loads(files.get("report.json", "null"))

    return ab


@pytest.mark.parametrize("enabled", [True, False])
def test_rounds_are_balanced_paired_and_uncached(server, ab, enabled):
    server.flip(enabled)
    flags = ["--rounds", "3", "--min-speedup", "1e-9", *([] if enabled else ["--allow-enable"])]
    status, _, report = ab(*flags, url=server.url + "/v1/")
    assert (status, server.each("enabled"), report["problems"]) == (0, [enabled] * 2, [])
    turns = [server.requests[i : i + 6] for i in range(UNTIMED, len(server.requests), 6)]
    assert [turn[0]["enabled"] for turn in turns] == [False, True, True, False] * 2
    prompts = [sorted(request["prompt"] for request in turn) for turn in turns]
    assert prompts[0::2] == prompts[1::2] and prompts[0] != prompts[2]
    assert len({request["cache_salt"] for request in server.requests}) == len(server.requests)
    assert {request["temperature"] for request in server.requests} == {0}
    (level,) = report["levels"]
    assert [arm["output_tokens"] for arm in level["arms"]] == [24 * 9] * 2  # Each had 3 chunks.
    assert [arm["counters"]["megakernel_share"] for arm in level["arms"]] == [0, 1]
    assert (level["agreement"]["identical"], level["agreement"]["compared"]) == (0, 24)
    assert not any("other traffic" in note for note in report["notes"])


@pytest.mark.parametrize("change", [lambda server: None, as_released, without_plugin])
def test_two_urls_leave_the_switch_alone(server, ab, change):
    change(server)
    status, printed, report = ab("--url", server.url, "--min-speedup", "1000")
    assert (status, server.each("flips")) == (3, [0, 0]) and "--min-speedup 1000 missed" in printed
    assert report["levels"][0]["agreement"]["identical"] == 24
    assert ("without the plugin" in printed) == (change is without_plugin)


def test_failed_requests_are_shown_and_fail_the_gate(server, ab):
    answers = {
        1: error(f"no room for {KEY}"),
        2: Response(TOKEN + event({"error": {"message": "engine died"}})),
        3: Response(b"data: " + b"[" * 100_000),
        7: Response(TOKEN),
        8: Response(b"data: {]\n\n"),
    }
    server.on_request = lambda number: answers.get(number - UNTIMED)
    status, printed, report = ab("--min-speedup", "1e-9")
    assert status == 3 and [arm["failed"] for arm in report["levels"][0]["arms"]] == [3, 2]
    for text in ("HTTP 500: no room for ***", "engine died", "its usage", "Failed requests: 5"):
        assert text in printed


def test_at_a_rate_requests_arrive_on_time_though_none_is_answered(server, ab):
    """Each turn's five requests are held until the last has come."""
    times = []

    async def held(last):
        yield TOKEN
        while len(server.requests) < last:
            await asyncio.sleep(0.001)
        usage = {"prompt_tokens": 1, "completion_tokens": 2}
        yield TOKEN + event({"choices": [], "usage": usage})

    def hold(number):
        if number > 2:
            times.append(time.perf_counter())
            last = 2 + 5 * math.ceil((number - 2) / 5)
            return error("full") if number == 13 else StreamingResponse(held(last))

    server.on_request = hold
    load = ["--request-rate", "22.5", "--turn-seconds", "0.2", "--rounds", "2"]
    status, printed, report = ab("--min-speedup", "1e9", load=load)
    assert status == 3 and "at request rate 22.5 the interval starts" in printed
    assert report["plan"].items() > {"axis": "request_rate", "turn_seconds": 0.2}.items()
    ((level,), (failure,)) = report["levels"], report["failures"]
    assert level["request_rate"] == failure["request_rate"] == 22.5
    assert [arm["completed"] for arm in level["arms"]] == [9, 10]
    # A busy machine can only delay a request, so this is a lower bound on the four timed turns.
    spans = [poisson_arrivals(5, 22.5, seed)[-1] for seed in (0, 1)]
    assert times[-1] - times[9] > 2 * sum(spans) > 0.4


def test_an_idle_megakernel_fails_the_gate(server, ab):
    server.fallback_reason = "batch_size"
    status, printed, _ = ab("--min-speedup", "1e-9")
    assert status == 3 and "made none of the megakernel arm's tokens (batch_size)" in printed


def test_other_traffic_shows_and_fails_nothing(server, ab):
    def meddle(number):
        server.tokens += 500 * (number == UNTIMED + 14)

    server.on_request = meddle
    status, printed, report = ab("--min-speedup", "1e-9")
    assert [x["foreign_tokens"] for x in report["levels"][0]["rounds"]] == [0, 500 - 6, 0, 0]
    assert status == 0 and "other traffic" in printed


@pytest.mark.parametrize(
    ("request_number", "enabled", "rounds"),
    [(25, False, 2), (25, True, 2), (31, False, 2), (48, False, 3)],
    ids=["off in stock's turn", "on in stock's turn", "off in the other", "off in the last"],
)
def test_an_operators_flip_ends_the_run_and_stands(server, ab, request_number, enabled, rounds):
    server.on_request = lambda number: number == UNTIMED + request_number and server.flip(enabled)
    status, printed, report = ab()
    assert (status, server.each("enabled")) == (1, [enabled] * 2) and "curl" not in printed
    assert len(report["levels"][0]["rounds"]) == rounds and "someone else" in report["stopped"]
    assert len(server.requests) < UNTIMED + request_number + 6


def test_a_roll_back_just_ahead_of_the_last_flip_stands_too(server, ab, monkeypatch):
    monkeypatch.setattr("vllm_mpk.ab.switch.RETRY_PAUSES", (0, 0))

    def roll_back(index, flip):
        if flip and len(server.requests) == UNTIMED + 48:
            server.engines[index].enable(False)

    server.on_engine_call = roll_back
    status, _, report = ab()
    assert (status, server.each("enabled")) == (1, [False] * 2)
    assert "someone else" in report["stopped"]


@pytest.mark.parametrize("change", [lambda server: None, as_released])
def test_with_two_urls_a_flip_that_was_undone_ends_the_run(server, ab, change):
    change(server)
    flips = {UNTIMED + 14: False, UNTIMED + 16: True}
    server.on_request = lambda number: number in flips and server.flip(flips[number])
    status, _, report = ab("--url", server.url)
    assert (status, len(report["levels"][0]["rounds"])) == (1, 1)
    assert "someone else" in report["stopped"]


def test_a_switch_that_cannot_be_restored_is_explained(server, ab, monkeypatch):
    def refuse(path):
        return path.endswith("enable") and len(server.requests) > UNTIMED + 24 and error(KEY)

    monkeypatch.setattr("vllm_mpk.ab.switch.RETRY_PAUSES", (0, 0))
    server.on_route = refuse
    status, printed, report = ab()
    assert (status, len(report["levels"][0]["rounds"]), server.each("enabled")[0]) == (1, 2, False)
    (advice,) = (line for line in printed.splitlines() if line.startswith("curl "))
    assert f"{server.url}/v1/mpk/enable" in advice and """'{"enabled": true}'""" in advice


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_restores_the_switch_though_no_one_reads_the_output(server, tmp_path, number):
    def stop(request):
        if request == UNTIMED + 25:  # This is stock's turn in the third round.
            process.stdout.close()
            os.kill(process.pid, number)

    server.on_request = stop
    command = [*VLLM_MPK, "ab", "--url", server.url, "--api-key", KEY, "--out", tmp_path, *LOAD]
    process = subprocess.Popen(
        ["env", "--default-signal", *command, "--rounds", "1000"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    assert process.wait(300) == 128 + number and all(server.each("enabled"))
    report = json.loads((tmp_path / "report.json").read_text())
    assert len(report["levels"][0]["rounds"]) >= 2 and number.name in report["stopped"]


def test_quick_cuts_the_output_and_the_rounds_to_its_budget(server, ab, clock):
    server.on_request = lambda number: setattr(clock, "now", plan.QUICK.budget_seconds + 1)
    status, printed, report = ab("--quick", load=[])
    assert status == 0 and "had time for 2 of 12 rounds" in printed
    assert report["plan"]["output_len"] == plan.SHORTEST_OUTPUT


@pytest.mark.parametrize(
    ("flags", "step", "chunk"),
    [
        (["--quick"], 40, b""),
        (["--quick"], 40, b": keep-alive\n\n"),
        ([], 400, b": keep-alive\n\n"),
        ([], 400, event({"choices": [{"text": ""}]})),
    ],
)
def test_a_stalled_stream_ends_the_run_in_time(server, ab, clock, flags, step, chunk):
    def stall(number):
        if number == (9 if flags else 21):  # This is stock's turn in the third round.
            clock.step = step
            return endless(chunk)

    server.on_request = stall
    status, _, report = ab("--concurrency", "1", *flags)
    assert (status, server.each("enabled")) == (1, [True] * 2) and "stalled" in report["stopped"]
    assert len(report["levels"][0]["rounds"]) == 2
    assert not flags or clock.now <= plan.QUICK.deadline_seconds + step


def test_at_its_deadline_quick_abandons_a_live_stream_and_keeps_whole_pairs(server, ab, clock):
    def be_late(number):
        if number == 11:  # This starts the fourth round.
            clock.now = plan.QUICK.deadline_seconds + 1
            return endless(TOKEN)

    def use_up_most_of_the_time(path):
        if len(server.requests) == 10 and "/mpk/" in path:
            clock.now = plan.QUICK.deadline_seconds

    server.on_request, server.on_route = be_late, use_up_most_of_the_time
    status, printed, _ = ab("--concurrency", "1", "--quick")
    assert (status, server.each("enabled")) == (0, [True] * 2) and "2 of 4 rounds" in printed


REQUESTS = [
    {"prompt": "bare"},
    {"prompt": "own", "top_p": 0.9, "n": 2, "max_tokens": 200, "min_tokens": 150, "logprobs": 1},
    {"prompt": "lora", "model": "adapter", "stream": False, "extra_body": {"bad_words": ["a"]}},
    {"messages": [{"role": "user", "content": "chat"}], "model": "gpt-4o", "max_tokens": 5},
]


@pytest.fixture
def sent(server, ab, tmp_path):
    """Runs REQUESTS. Returns the last body that the server got for each, and the report."""

    def sent(*flags):
        (path := tmp_path / "requests.json").write_text(json.dumps(REQUESTS))
        load = ["--concurrency", "4", "--rounds", "2"]
        status, _, report = ab("--prompts", path, *flags, load=load)
        assert status == 0
        bodies = {body.pop("prompt", "chat"): body for body in server.requests}
        for body in bodies.values():
            assert body.pop("stream") and body.pop("stream_options") and body.pop("cache_salt")
            del body["enabled"]
        return bodies, report

    return sent


def test_each_request_keeps_its_own_settings(sent):
    bodies, report = sent()
    greedy = {"model": "base", "temperature": 0}
    assert bodies == {
        "bare": {**greedy, "max_tokens": 128},
        "own": {"model": "base", "top_p": 0.9, "n": 2}
        | {"max_tokens": 200, "min_tokens": 150, "logprobs": 1},
        "lora": {**greedy, "model": "adapter", "bad_words": ["a"], "max_tokens": 128},
        "chat": {**greedy, "messages": REQUESTS[3]["messages"], "max_completion_tokens": 5},
    }
    (level,) = report["levels"]
    assert level["agreement"]["compared"] == 18  # The six sampled answers cannot be compared.
    assert not any(round_["foreign_tokens"] for round_ in level["rounds"])
    assert "Requests that name the model gpt-4o went to base." in report["notes"]


def test_flags_override_a_requests_length_and_model(sent):
    bodies, _ = sent("--output-len", "9", "--model", "base")
    assert (bodies["own"]["max_tokens"], bodies["own"]["min_tokens"]) == (9, 9)
    assert (bodies["chat"]["max_completion_tokens"], bodies["lora"]["model"]) == (5, "base")


def test_a_rate_that_would_not_fit_in_memory_is_refused(server, ab):
    status, printed, _ = ab("--request-rate", "1", "1e300", load=[])
    assert (status, server.requests) == (1, []) and "over 100,000 requests" in printed


def test_the_openai_key_is_never_sent(server, ab, monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    status, printed, _ = ab()
    assert (status, server.authorizations) == (1, {None}) and "Set VLLM_API_KEY" in printed


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (None, ["--api-key", "another-secret"], "HTTP 401"),
        (None, ["--model", "other"], "does not serve other. It serves base, adapter."),
        (None, ["--url", "http://me:a/secret@127.0.0.1"], "--url must look like"),
        (None, ["--prompts", "missing.jsonl"], "cannot read missing.jsonl"),
        (None, ["--turn-seconds", "5"], "needs --request-rate"),
        (None, ["--out", __file__], "as a folder"),
        (without_plugin, [], "--executor mpk"),
        (as_released, ["--allow-enable"], "Upgrade the server"),
        (lambda x: setattr(x.engines[0], "declined", "quantised weights"), [], "quantised weights"),
        (lambda x: x.flip(False), [], "switched off on .* --allow-enable"),
        (
            lambda x: x.engines[1].enable(False, 0),
            ["--allow-enable"],
            'another run.*"enabled": true',
        ),
    ],
)
def test_what_cannot_run_gets_one_line_and_touches_nothing(server, ab, change, flags, message):
    if change:
        change(server)
    flips = server.each("flips")
    status, printed, report = ab(*flags)
    assert (status, report, server.each("flips"), server.requests) == (1, None, flips, [])
    assert re.search(message, printed) and printed.count("\n") == 1


def test_a_server_that_fails_every_request_is_restored(server, ab):
    server.on_request = lambda number: error("no chat template")
    status, printed, _ = ab()
    assert (status, server.requests[0]["enabled"], all(server.each("enabled"))) == (1, False, True)
    assert "no chat template" in printed


def test_an_unreachable_server_is_named_without_its_password(ab):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{deaf.getsockname()[1]}"
        status, printed, _ = ab(url=f"http://me:my%20secret@{host}")
    assert status == 1 and printed.startswith(f"vllm-mpk: cannot reach http://{host}: ")


def test_it_runs_without_torch_vllm_and_transformers(server, tmp_path):
    hide = "import sys; sys.modules.update(torch=None, vllm=None, transformers=None)"
    script = f"{hide}; from vllm_mpk.cli.main import main; main()"
    command = [sys.executable, "-c", script, "ab", "--url", server.url, "--out", tmp_path, *LOAD]
    done = run(command, env={**PLAIN, "VLLM_API_KEY": KEY})
    assert done.returncode == 0 and (tmp_path / "report.html").exists(), done.stderr
