"""The switch's route in front of real supervisors: who may flip it, and what the log says."""

import logging

import pytest
import torch
from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from fastapi.testclient import TestClient

from vllm_mpk.serving.http import make_router
from vllm_mpk.serving.supervisor import Supervisor

LOGGER = logging.getLogger(__name__)
CONSOLE = "https://console.example"


@pytest.fixture
def client():
    supervisors = [Supervisor("vLLM", LOGGER, None) for _ in range(2)]

    async def engines(flip):
        return [
            ({"accepted": engine.enable(*flip.arguments(index))} if flip else {})
            | engine.status(torch.device("cpu"))
            for index, engine in enumerate(supervisors)
        ]

    app = FastAPI()
    app.add_middleware(CORSMiddleware, allow_origins=["*", "null", CONSOLE])
    app.include_router(make_router(engines, LOGGER))
    return TestClient(app, client=("192.0.2.7", 4711), headers={"User-Agent": "curl/8"})


@pytest.mark.parametrize(
    ("origin", "host", "is_obeyed"),
    [
        (None, "gpu.example:8000", True),  # This is curl.
        (CONSOLE, "gpu.example:8000", True),
        ("http://localhost:8000", "localhost:8000", True),  # This is /docs.
        ("http://192.0.2.1:8000", "192.0.2.1:8000", True),
        ("http://[::1]:8000", "[::1]:8000", True),
        ("https://foreign.example", "localhost:8000", False),
        (CONSOLE + ".foreign.example", "localhost:8000", False),
        ("http://localhost:3000", "localhost:8000", False),
        ("https://192.0.2.1", "192.0.2.1", False),
        ("http://foreign.example:8000", "foreign.example:8000", False),  # This is DNS rebinding.
        ("http://127.0.0.1.foreign.example", "127.0.0.1.foreign.example", False),
        ("null", "localhost:8000", False),
        ("", "localhost:8000", False),
    ],
)
def test_a_page_needs_a_named_origin_or_the_servers_own(client, origin, host, is_obeyed):
    headers = {"Host": host, "Content-Type": "text/plain"}  # A browser sends this without asking.
    if origin is not None:
        headers["Origin"] = origin
    response = client.post("/v1/mpk/enable", content='{"enabled": false}', headers=headers)
    assert response.status_code == (200 if is_obeyed else 403)
    assert client.get("/v1/mpk/status").json()["enabled"] != is_obeyed


def test_flips_and_refusals_are_logged_with_their_client(client, caplog):
    with caplog.at_level(logging.INFO, LOGGER.name):
        client.post("/v1/mpk/enable", json={"enabled": False})
        client.post("/v1/mpk/enable", json={"enabled": True}, headers={"Origin": "null"})
    flip, refusal = caplog.messages
    assert flip.endswith("""to {"enabled":false} for 192.0.2.7:4711 ('curl/8').""")
    assert refusal.startswith("Refused a flip for 192.0.2.7:4711") and "page at null" in refusal


@pytest.mark.parametrize(
    ("if_flips", "code", "enabled"),
    [
        ([0, 0], 200, [False, False]),
        ([1, 1], 409, [True, True]),
        ([0, 1], 409, [False, True]),
        ([0], 400, [True, True]),
        ([], 400, [True, True]),
        ([0, 2**64], 400, [True, True]),
        (0, 400, [True, True]),
    ],
)
def test_a_conditional_flip_needs_each_engines_count(client, if_flips, code, enabled):
    response = client.post("/v1/mpk/enable", json={"enabled": False, "if_flips": if_flips})
    status = client.get("/v1/mpk/status").json()
    assert (response.status_code, [x["enabled"] for x in status["engines"]]) == (code, enabled)
    assert status["configured"] and status["flips"] == enabled.count(False)
    assert code != 409 or response.json()["accepted"] == [not x for x in enabled]
