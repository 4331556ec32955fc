"""The status, switch and metrics of a real server, with several engines and API processes."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from threading import Event

import httpx
import psutil
import pytest
import torch
from engines import ON_GPU, prompts, save
from models import make_model
from prometheus_client.parser import text_string_to_metric_families
from servers import PLAIN, VLLM_MPK, path_with, run, serving, status, switch

pytestmark = [pytest.mark.slow, pytest.mark.smoke]
ROOT = Path(__file__).parents[2]
ADMIN_KEY = "the-admins-own"
ENGINES = 1 if ON_GPU else 2
SMALL = "--max-model-len 128 --max-num-seqs 8 --kv-cache-memory-bytes 50000000 -cc.mode=0"
SMALL += " --no-mpk-prefill"
SHARING = {"VLLM_CPU_SIM_MULTI_NUMA": "1"}  # on a CPU, engines otherwise need a NUMA node each


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The checkpoint, the log, and an operator's own endpoint plugin."""
    folder = tmp_path_factory.mktemp("server")
    save(make_model("qwen3", dtype=torch.bfloat16), folder / "model")
    (info := folder / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[vllm.endpoint_plugins]\nmine = extensions:Endpoint\n")
    return folder


@pytest.fixture(scope="module")
def started(folder):
    """The server, and its status after a first request, before anyone has flipped its switch."""
    flags = (
        f"{SMALL} --gpu-memory-utilization 0.02 --served-model-name tiny --api-key secret "
        f"--data-parallel-size {ENGINES} --api-server-count 2 --middleware extensions.stamp "
        "--middleware starlette.middleware.gzip.GZipMiddleware --mpk-force --mpk-max-burst 3 "
        f"--mpk-start-disabled --mpk-admin-key {ADMIN_KEY} "
        '--allowed-origins ["*","https://console.example"]'
    )
    paths = path_with(folder)
    variables = {**SHARING, "PYTHONPATH": paths, "VLLM_PLUGINS": "mpk,mine"}
    command = [*VLLM_MPK, "serve", folder / "model", *flags.split()]
    with (folder / "log").open("w") as log, serving(command, log, **variables) as client:
        client.headers.update({"Authorization": "Bearer secret", "Connection": "close"})
        client.headers["X-MPK-Admin-Key"] = ADMIN_KEY
        complete(client, [5, 6], 3, 0)
        first = status(client)
        flip(client, True)
        yield client, first


@pytest.fixture
def server(started):
    return started[0]


def complete(server, prompt, tokens, engine):
    request = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    response = server.post(
        "/v1/completions",
        json={**request, "return_token_ids": True},
        headers={"X-data-parallel-rank": str(engine % ENGINES)},
    )
    return response.raise_for_status().json()["choices"][0]["token_ids"]


@contextmanager
def suspended(process):
    process.suspend()
    try:
        yield
    finally:
        process.resume()


def flip(server, enabled):
    return switch(server, enabled).raise_for_status().json()


def scrape(server, **options):
    text = server.get("/metrics", **options).raise_for_status().text
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def value(samples, name, **labels):
    (sample,) = (x for x in samples if x.name == name and x.labels.items() >= labels.items())
    return sample.value


def test_the_routes_need_the_api_key(server):
    with httpx.Client(base_url=server.base_url) as stranger:
        assert stranger.get("/v1/mpk/status").status_code == 401
        assert switch(stranger, False).status_code == 401
    assert status(server)["enabled"]


def test_a_server_can_start_with_its_switch_off(started):
    _, first = started
    assert not any(x["enabled"] or x["configured"] or x["declined"] for x in first["engines"])
    assert (first["tokens"], first["fallbacks"], first["flips"]) == (0, {"disabled": 2}, 0)
    assert first["steps"] == {"megakernel": 0, "stock": 2, "prefill": 1}


def test_only_the_admin_key_flips_the_switch_and_nothing_shows_it(server, folder):
    flips = status(server)["flips"]
    with httpx.Client(base_url=server.base_url, headers={"Authorization": "Bearer secret"}) as user:
        assert status(user)["needs_admin_key"]
        response = switch(user, False)
        assert response.status_code == 403 and "is missing" in response.json()["error"]["message"]
        for key in ("secret", "", ADMIN_KEY[:-1]):
            user.headers["X-MPK-Admin-Key"] = key
            assert switch(user, False).status_code == 403
    assert status(server)["flips"] == flips
    log = (folder / "log").read_text()
    assert "non-default args" in log and "and it is wrong" in log
    for text in (log, server.get("/v1/mpk/status").text, server.get("/metrics").text):
        assert ADMIN_KEY[:-1] not in text


def test_the_commands_flip_the_switch_and_sum_up_the_status(server):
    def command(*words, **variables):
        env = {**PLAIN, "VLLM_API_KEY": "secret", "COLUMNS": "200", **variables}
        return run([*VLLM_MPK, *words, "--url", str(server.base_url)], env=env)

    refused = command("switch", "off")
    assert refused.returncode == 1 and "MPK_ADMIN_KEY" in refused.stderr
    assert command("switch", "off", MPK_ADMIN_KEY=ADMIN_KEY).returncode == 0
    assert not any(engine["enabled"] for engine in status(server)["engines"])
    assert command("switch", "on", "--admin-key", ADMIN_KEY).returncode == 0
    complete(server, [5, 6], 3, 0)
    now, printed = status(server), command("status").stdout
    for pattern in (
        r"Switch +on\s+a flip needs the admin key",
        r"Versions +vllm-mpk \d.*, vllm 0\.\d+",
        r"Settings +--mpk-max-burst 3 --mpk-force --mpk-start-disabled",
        rf"% on the megakernel \({now['tokens']:,} of",
        rf"megakernel: [\d.]+% \([\d.]+ s in {now['launches']:,} steps? of",
        rf"{now['fallbacks']['disabled']:,} disabled: the switch is off",
    ):
        assert re.search(pattern, printed)


@pytest.mark.parametrize("path", ["megakernel", "stock"])
def test_a_requests_time_goes_to_the_paths_that_it_took(server, path):
    before, sent = flip(server, path == "megakernel"), time.perf_counter()
    complete(server, [5, 6, 7], 40, 0)
    after, waited = status(server), time.perf_counter() - sent
    flip(server, True)
    steps, seconds = (
        {name: x - before[key][name] for name, x in after[key].items() if x != before[key][name]}
        for key in ("steps", "step_seconds")
    )
    launches = after["launches"] - before["launches"]
    assert steps == {"prefill": 1, path: launches if path == "megakernel" else 39}
    assert seconds.keys() == steps.keys() and sum(seconds.values()) < waited
    assert ON_GPU or seconds[path] > waited / 20  # On a GPU, HTTP may take most of the time.


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b'{"enabled": "false"}', "enabled: Input should be a valid boolean"),
        (b'{"enabled": 0}', "enabled: Input should be a valid boolean"),
        (b'{"enable": false}', "enabled: Field required"),
        (b'{"enabled": false, "engine": 1}', "engine: Extra inputs"),
        (b"[false]", "should be an object"),
        (b"enabled=false", "Invalid JSON"),
        (b"\xff", "Invalid JSON"),
        (b"", "Invalid JSON"),
    ],
)
def test_a_wrong_body_is_named_and_changes_nothing(server, body, cause):
    response = server.post("/v1/mpk/enable", content=body)
    assert response.status_code == 400 and cause in response.json()["error"]["message"]
    assert status(server)["enabled"]


def test_the_operators_middleware_and_plugins_work(server):
    assert server.get("/v1/mine").json() == "mine"
    assert "x-process" in server.get("/v1/mpk/status").headers
    assert server.get("/metrics").headers["content-encoding"] == "gzip"


def test_the_switch_and_the_status_cover_every_engine(server):
    def made(enabled):
        before = flip(server, enabled)
        assert [x["enabled"] for x in (before, *before["engines"])] == [enabled] * (1 + ENGINES)
        for engine in range(ENGINES):
            complete(server, [5, 6, 7], 5 + engine, engine)
        after = status(server)
        pairs = zip((before, *before["engines"]), (after, *after["engines"]), strict=True)
        return [b["tokens"] - a["tokens"] for a, b in pairs]

    each = [4 + engine for engine in range(ENGINES)]
    assert made(False) == [0] * (1 + ENGINES) and made(True) == [sum(each), *each]
    assert status(server)["fallbacks"]["disabled"] >= sum(each)


def test_each_engine_decides_a_conditional_flip_by_its_own_count(server):
    def flip_if(enabled, counts):
        return server.post("/v1/mpk/enable", json={"enabled": enabled, "if_flips": counts})

    seen = [engine["flips"] for engine in status(server)["engines"]]
    borrowed = flip_if(False, seen).raise_for_status().json()
    assert (borrowed["enabled"], borrowed["configured"]) == (False, True)
    flip(server, False)  # This roll-back changes nothing but the count.
    assert flip_if(True, [count + 1 for count in seen]).status_code == 409
    assert not any(engine["enabled"] for engine in status(server)["engines"])
    flip_if(True, [*seen[:-1], seen[-1] + 2])
    assert [x["enabled"] for x in status(server)["engines"]] == [False] * (ENGINES - 1) + [True]
    flip(server, True)


def test_only_a_named_origin_flips_the_switch_and_the_log_says_who(server, folder):
    for origin, code in {"https://foreign.example": 403, "https://console.example": 200}.items():
        headers = {"Origin": origin, "User-Agent": origin}
        response = server.post("/v1/mpk/enable", content='{"enabled": false}', headers=headers)
        assert (response.status_code, status(server)["enabled"]) == (code, code == 403)
    flip(server, True)
    line = r"""switch to {"enabled":false} for 127\.0\.0\.1:\d+ \('https://(\w+)"""
    assert re.findall(line, (folder / "log").read_text()) == ["console"]


def test_every_api_process_gives_every_engines_metrics(server):
    complete(server, [5, 6, 7], 8, 0)
    engines, first = status(server)["engines"], server.get("/metrics")
    # The API processes share a socket, so only stopping one makes sure that the other answers.
    with suspended(psutil.Process(int(first.headers["x-process"]))):
        second = server.get("/metrics")
    pages = {response.headers["x-process"]: response.text for response in (first, second)}
    assert len(pages) == 2
    for text in pages.values():
        samples = [x for family in text_string_to_metric_families(text) for x in family.samples]
        for engine in engines:
            labels = {"model_name": "tiny", "engine": str(engine["engine"])}
            bursts = {int(length): count for length, count in engine["bursts"].items()}
            expected = {
                "enabled": 1,
                "declined": 0,
                "tokens_total": engine["tokens"],
                "launches_total": engine["launches"],
                "burst_length_count": sum(bursts.values()),
                "burst_length_sum": sum(length * count for length, count in bursts.items()),
            }
            assert {x: value(samples, f"vllm:mpk_{x}", **labels) for x in expected} == expected
            for reason in ("disabled", "lora"):
                count = value(samples, "vllm:mpk_fallbacks_total", reason=reason, **labels)
                assert count == engine["fallbacks"].get(reason, 0)
            for path, steps in engine["steps"].items():
                assert value(samples, "vllm:mpk_step_seconds_count", path=path, **labels) == steps
                seconds = value(samples, "vllm:mpk_step_seconds_sum", path=path, **labels)
                assert seconds == pytest.approx(engine["step_seconds"][path])
            short = value(samples, "vllm:mpk_burst_length_bucket", le="1.0", **labels)
            assert short == bursts.get(1, 0)
        assert value(samples, "vllm:generation_tokens_total", engine="0") > engines[0]["tokens"] > 0


def test_prometheus_the_dashboard_and_the_alerts_find_their_metrics(server):
    as_prometheus = {"Accept": "application/openmetrics-text;version=1.0.0,text/plain;q=0.5"}
    names = {sample.name for sample in scrape(server, headers=as_prometheus)}
    panels = json.loads((ROOT / "docs/grafana.json").read_text())["panels"]
    queries = " ".join(target["expr"] for panel in panels for target in panel["targets"])
    queries += (ROOT / "docs/alerts.yml").read_text()
    assert {"vllm:mpk_tokens_total"} < set(re.findall(r"vllm:\w+", queries)) <= names


def test_a_stuck_engine_does_not_take_vllms_metrics_down(server):
    api = psutil.Process(int(server.get("/health").headers["x-process"]))
    engine = next(x for x in api.parent().children() if "EngineCo" in x.name())
    with suspended(engine):
        names = {sample.name for sample in scrape(server)}
    assert "vllm:generation_tokens_total" in names and "vllm:mpk_enabled" not in names
    assert value(scrape(server), "vllm:mpk_enabled", engine="0") == 1


def test_a_hundred_flips_under_load_lose_no_request(server):
    loads, tokens, done = prompts(5, 9, 20, 33), 90 if ON_GPU else 24, Event()
    expected = [complete(server, prompt, tokens, 0) for prompt in loads]

    def keep_asking(index):
        answers = []
        while not done.is_set():
            answers.append(complete(server, loads[index], tokens, index))
        return answers

    before = status(server)
    with ThreadPoolExecutor(len(loads)) as threads:
        users = threads.map(keep_asking, range(len(loads)))
        try:
            for flips in range(100):
                assert flip(server, flips % 2 == 1)["enabled"] == (flips % 2 == 1)
                done.wait(0.02)
        finally:
            done.set()
    for answers, answer in zip(users, expected, strict=True):
        assert {len(x) for x in answers} == {tokens}
        assert ON_GPU or all(x == answer for x in answers)  # bf16 text parts at near ties
    after = status(server)
    assert after["tokens"] > before["tokens"] + 10
    assert after["fallbacks"]["disabled"] > before["fallbacks"].get("disabled", 0) + 10


def test_one_line_an_engine_says_what_was_compiled(server, folder):
    lines = re.findall(r"Compiled the decode step.*", (folder / "log").read_text())
    assert len(lines) == ENGINES and f"{status(server)['program']['tasks']} tasks" in lines[0]


def test_a_declined_server_says_why_it_cannot_be_switched_on(tmp_path):
    path = save(make_model("qwen3", dtype=torch.bfloat16, head_dim=32), tmp_path)
    flags = f"{SMALL} --gpu-memory-utilization 0.02 --mpk-fallback".split()
    with serving([*VLLM_MPK, "serve", path, *flags]) as client:
        response = switch(client, True)
        assert response.status_code == 409 and "head size 32" in response.json()["error"]["message"]
        assert len(complete(client, [5, 6], 3, 0)) == 3 and not flip(client, False)["enabled"]
        assert value(scrape(client), "vllm:mpk_fallbacks_total", reason="unsupported") == 2
        assert value(scrape(client), "vllm:mpk_declined") == 1
