"""`vllm-mpk status` and `switch` against a scripted server, in states that are hard to come by."""

import json
import re
import sys
from collections import Counter

import pytest
from fastapi.responses import JSONResponse, RedirectResponse
from scripted_server import KEY, error
from servers import PLAIN, run

from vllm_mpk.cli.main import main


@pytest.fixture
def command(server, monkeypatch, capsys):
    """Runs it in this process. Returns its exit status, and all that it printed on one line."""
    monkeypatch.setenv("VLLM_API_KEY", KEY)

    def command(*words):
        monkeypatch.setattr(sys, "argv", ["vllm-mpk", *words, "--url", server.url])
        with pytest.raises(SystemExit) as exited:
            main()
        printed = " ".join("".join(capsys.readouterr()).split())
        assert "secret" not in printed
        return exited.value.code, printed

    return command


def test_the_summary_has_the_share_and_the_top_reasons(server, command):
    assert "Decode tokens none yet" in command("status")[1]
    server.tokens, server.fallbacks = 3000, Counter(lora=5, mixed=700, newer=200, slower=95)
    code, printed = command("status")
    assert code == 0 and "75.0% on the megakernel (3,000 of 4,000)" in printed
    assert re.search("700 mixed: it has .* 200 newer 95 slower", printed) and "lora" not in printed
    assert json.loads(command("status", "--json")[1])["fallbacks"]["lora"] == 5


def test_a_borrowed_switch_is_shown_and_a_flip_overrides_it(server, command):
    server.engines[1].enable(False, if_flips=0)
    assert "on in 1 of 2 engines borrowed, as by `ab`: it belongs on" in command("status")[1]
    assert command("switch", "off")[0] == 0
    assert server.each("enabled") == server.each("configured") == [False] * 2


def test_a_declined_server_is_explained_and_stays_off(server, command):
    for engine in server.engines:
        engine.withdraw("new \x1b[2Jweights")
    assert "Switch off declined: new [2Jweights" in command("status")[1]
    code, printed = command("switch", "on")
    assert code == 1 and "was declined" in printed and not any(server.each("enabled"))


@pytest.mark.parametrize("words", [["status"], ["switch", "off"]])
@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (error("not found", 404), "has no megakernel switch"),
        (JSONResponse(["a proxy's"]), "has no megakernel switch"),
        (error(KEY), "HTTP 500: ***"),
    ],
)
def test_another_answer_is_a_failure(server, command, words, answer, message):
    server.on_route = lambda path: answer
    code, printed = command(*words)
    assert code == 1 and message in printed


def test_the_admin_key_follows_no_redirect(server, command):
    server.on_route = lambda path: RedirectResponse("/moved") if "/mpk/" in path else error("sent")
    code, printed = command("switch", "off", "--admin-key", "admin-secret")
    assert code == 1 and "HTTP 307" in printed


def test_it_runs_without_torch_and_vllm(server):
    hide = "import sys; sys.modules.update(torch=None, vllm=None, fastapi=None)"
    script = f"{hide}; from vllm_mpk.cli.main import main; main()"
    words = [sys.executable, "-c", script, "status", "--url", server.url]
    done = run(words, env={**PLAIN, "VLLM_API_KEY": KEY})
    assert done.returncode == 0 and "2 engines" in done.stdout, done.stderr
