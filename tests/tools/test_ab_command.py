"""`vllm-mpk ab` against a fake server, for what a real one cannot be made to do."""

import asyncio
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections import Counter

import pytest
from aiohttp import web
from servers import PLAIN, VLLM_MPK, run

from vllm_mpk.ab import plan
from vllm_mpk.cli.main import main

KEY = "sk-very/secret"
LOAD = ["--concurrency", "2", "--rounds", "4", "--output-len", "9"]
# What comes before the first round: a probe and a warm-up an arm. Then each turn is 6 requests.
UNTIMED = 2 + 2 * 6


class Fake:
    """Sends a token, then the rest in bursts of four. `on_request` may answer in its place."""

    def __init__(self):
        self.status = {"enabled": True, "backend": "cuda", "device": "H100", "declined": None}
        self.status.update(tokens=0, fallbacks=Counter())
        self.has_plugin, self.has_switch, self.fallback = True, True, None
        self.requests, self.flips = [], []
        self.on_request = lambda number: None

    async def handle(self, request):
        if (sent := request.headers.get("Authorization")) != f"Bearer {KEY}":
            return web.json_response({"error": f"bad key {sent}"}, status=401)
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": "fake"}]})
        if request.path == "/v1/completions":
            return await self.complete(request)
        if not self.has_plugin:
            raise web.HTTPNotFound
        if request.path == "/v1/mpk/enable":
            if not self.has_switch:
                return error(f"no engine for {KEY}")
            self.flips.append((await request.json())["enabled"])
            self.status["enabled"] = self.flips[-1]
        return web.json_response(self.status)

    async def complete(self, request):
        body, enabled = await request.json(), self.status["enabled"]
        self.requests.append({**body, "enabled": enabled})
        if (answer := self.on_request(len(self.requests) - UNTIMED)) is not None:
            return answer
        response = web.StreamResponse()
        await response.prepare(request)
        tokens = body["max_tokens"]
        for _ in range(1 + tokens // 4):
            await response.write(event({"choices": [{"text": f"{enabled} {KEY} "}]}))
            await asyncio.sleep(0.002)
        if reason := self.fallback if enabled else "disabled":
            self.status["fallbacks"][reason] += tokens - 1
        else:
            self.status["tokens"] += tokens - 1
        usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": tokens}
        await response.write(event({"choices": [], "usage": usage}) + b"data: [DONE]\n\n")
        return response


def event(chunk):
    return f"data: {json.dumps(chunk)}\n\n".encode()


def error(message):
    return web.json_response({"error": {"message": message}}, status=500)


@pytest.fixture
def fake():
    fake, loop = Fake(), asyncio.new_event_loop()
    runner = web.ServerRunner(web.Server(fake.handle, loop=loop))
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    fake.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    (thread := threading.Thread(target=loop.run_forever)).start()
    yield fake
    asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture
def ab(fake, tmp_path, monkeypatch, capsys):
    """Runs the command in this process. Returns its exit status, all it printed, and its report."""

    def ab(*flags, url=fake.url, load=LOAD):
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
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
def test_rounds_are_balanced_paired_and_uncached(fake, ab, enabled):
    fake.status["enabled"] = enabled
    status, _, report = ab("--rounds", "3", "--min-speedup", "1e-9", url=fake.url + "/v1/")
    assert (status, fake.status["enabled"], report["problems"]) == (0, enabled, [])
    turns = [fake.requests[i : i + 6] for i in range(UNTIMED, len(fake.requests), 6)]
    assert [turn[0]["enabled"] for turn in turns] == [False, True, True, False] * 2
    prompts = [sorted(request["prompt"] for request in turn) for turn in turns]
    assert prompts[0::2] == prompts[1::2] and prompts[0] != prompts[2]
    assert len({request["cache_salt"] for request in fake.requests}) == len(fake.requests)
    assert {request["temperature"] for request in fake.requests} == {0}
    (level,) = report["levels"]
    assert [arm["output_tokens"] for arm in level["arms"]] == [24 * 9] * 2  # from 3 chunks each
    assert [arm["counters"]["megakernel_share"] for arm in level["arms"]] == [0, 1]
    assert (level["agreement"]["identical"], level["agreement"]["compared"]) == (0, 24)
    assert not any("other traffic" in note for note in report["notes"])


@pytest.mark.parametrize("has_plugin", [True, False])
def test_two_urls_leave_the_switch_alone(fake, ab, has_plugin):
    fake.has_plugin = has_plugin
    status, printed, report = ab("--url", fake.url, "--min-speedup", "1000")
    assert (status, fake.flips) == (3, []) and "--min-speedup 1000 missed" in printed
    assert report["levels"][0]["agreement"]["identical"] == 24
    assert ("without the plugin" in printed) != has_plugin


def test_failed_requests_are_shown_and_fail_the_gate(fake, ab):
    token = event({"choices": [{"text": "a"}]})
    answers = {
        1: error(f"no room for {KEY}"),
        2: web.Response(body=token + event({"error": {"message": "engine died"}})),
        7: web.Response(body=token),
        8: web.Response(body=b"data: {]\n\n"),
    }
    fake.on_request = answers.get
    status, printed, report = ab("--min-speedup", "1e-9")
    assert status == 3 and [arm["failed"] for arm in report["levels"][0]["arms"]] == [2, 2]
    for text in ("HTTP 500: no room for ***", "engine died", "its usage", "Failed requests: 4"):
        assert text in printed


def test_an_idle_megakernel_fails_the_gate(fake, ab):
    fake.fallback = "batch_size"
    status, printed, _ = ab("--min-speedup", "1e-9")
    assert status == 3 and "made none of the megakernel arm's tokens (batch_size)" in printed


def test_a_flip_that_was_undone_and_other_traffic_both_show(fake, ab):
    def meddle(number):
        if number in (8, 10):  # within the megakernel's first turn
            fake.status["enabled"] = number == 10
        if number == 14:
            fake.status["tokens"] += 500

    fake.on_request = meddle
    status, printed, report = ab("--min-speedup", "1e-9")
    rounds = report["levels"][0]["rounds"]
    assert [round_["switch_flipped"] for round_ in rounds] == [True, False, False, False]
    assert [round_["foreign_tokens"] for round_ in rounds] == [0, 500 - 6, 0, 0]
    assert status == 3 and "flipped the switch in 1 of 4" in printed and "other traffic" in printed


def test_a_switch_that_cannot_be_restored_is_explained(fake, ab):
    fake.on_request = lambda number: setattr(fake, "has_switch", number < 25)
    status, printed, report = ab()
    assert (status, len(report["levels"][0]["rounds"]), fake.status["enabled"]) == (1, 2, False)
    (advice,) = (line for line in printed.splitlines() if line.startswith("curl "))
    assert f"{fake.url}/v1/mpk/enable" in advice and """'{"enabled": true}'""" in advice


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_restores_the_switch_though_no_one_reads_the_output(fake, tmp_path, number):
    def stop(request):
        if request == 25:  # stock's turn in the third round
            process.stdout.close()
            os.kill(process.pid, number)

    fake.on_request = stop
    command = [*VLLM_MPK, "ab", "--url", fake.url, "--api-key", KEY, "--out", tmp_path, *LOAD]
    process = subprocess.Popen(
        ["env", "--default-signal", *command, "--rounds", "1000"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    assert process.wait(300) == 128 + number and fake.status["enabled"]
    report = json.loads((tmp_path / "report.json").read_text())
    assert len(report["levels"][0]["rounds"]) >= 2 and number.name in report["stopped"]


def test_quick_cuts_the_output_and_the_rounds_to_its_budget(fake, ab, monkeypatch):
    clock = itertools.count(step=plan.QUICK_SECONDS)  # every look at it uses the whole budget
    monkeypatch.setattr("vllm_mpk.ab.experiment.monotonic", lambda: next(clock))
    status, printed, report = ab("--quick", load=[])
    assert status == 0 and "had time for 2 of 12 rounds" in printed
    assert report["plan"]["output_len"] == plan.SHORTEST_OUTPUT


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        ({}, ["--api-key", "another-secret"], "HTTP 401"),
        ({}, ["--model", "other"], "does not serve other. It serves fake."),
        ({}, ["--url", "http://me:a/secret@127.0.0.1"], "--url must look like"),
        ({}, ["--prompts", "missing.jsonl"], "cannot read missing.jsonl"),
        ({}, ["--out", __file__], "as a folder"),
        ({"has_plugin": False}, [], "--executor mpk"),
        ({"status": {"enabled": False, "declined": "quantised weights"}}, [], "quantised weights"),
    ],
)
def test_what_cannot_run_gets_one_line_and_touches_nothing(fake, ab, change, flags, message):
    vars(fake).update(change)
    status, printed, report = ab(*flags)
    assert (status, report, fake.flips, fake.requests) == (1, None, [], [])
    assert message in printed and printed.count("\n") == 1


def test_a_server_that_fails_every_request_is_restored(fake, ab):
    fake.on_request = lambda number: error("no chat template")
    status, printed, _ = ab()
    assert (status, fake.flips[0], fake.status["enabled"]) == (1, False, True)
    assert "no chat template" in printed


def test_an_unreachable_server_is_named_without_its_password(ab):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{deaf.getsockname()[1]}"
        status, printed, _ = ab(url=f"http://me:my%20secret@{host}")
    assert status == 1 and printed.startswith(f"vllm-mpk: cannot reach http://{host}: ")


def test_it_runs_without_torch_vllm_and_transformers(fake, tmp_path):
    hide = "import sys; sys.modules.update(torch=None, vllm=None, transformers=None)"
    script = f"{hide}; from vllm_mpk.cli.main import main; main()"
    command = [sys.executable, "-c", script, "ab", "--url", fake.url, "--out", tmp_path, *LOAD]
    done = run(command, env={**PLAIN, "OPENAI_API_KEY": KEY})
    assert done.returncode == 0 and (tmp_path / "report.html").exists(), done.stderr
