"""Streamed output must be stock's, chunk for chunk, so that no parser can tell a burst apart."""

import asyncio
import json
import re

import pytest
from reciter import save_reciter
from servers import VLLM_MPK, serving, status, switch
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.sampling_params import RequestOutputKind

ARGUMENTS = '{"room": "hall", "level": 3}'
CALL = re.findall(r"\s?\w+|\s?[^\w\s]+", f'[{{"name": "dim", "arguments": {ARGUMENTS}}}')
THOUGHT = ["The", " hall", " is", " too", " bright", "."]
# The thoughts' lengths put the end of the reasoning at each place in a burst.
ANSWERS = [[*THOUGHT[:n], "\n", "</", "think", ">", "\n\n", "Yes"] for n in range(3, 7)]
ANSWERS.append(["Dim", "</", "think", ">", *CALL, "]"])
SCHEMA = {
    "type": "object",
    "properties": {"room": {"type": "string"}, "level": {"type": "integer"}},
}
VARYING = {"id", "item_id", "call_id", "created", "created_at", "completed_at", "signature"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    path = save_reciter(tmp_path_factory.mktemp("reciter"), ANSWERS, ["Ġ</", "</", "think"])
    flags = (
        "--served-model-name m --max-model-len 256 --max-num-seqs 4 -cc.mode=0 "
        "--kv-cache-memory-bytes 50000000 --gpu-memory-utilization 0.02 --no-enable-prefix-caching "
        "--mpk-force --mpk-max-burst 4 "
        "--reasoning-parser olmo3 --enable-auto-tool-choice --tool-call-parser xlam"
    )
    with serving([*VLLM_MPK, "serve", path, *flags.split()]) as client:
        for _ in range(8):  # On a GPU, bursts start once one is timed.
            stream(client, "completions", len(ANSWERS) - 1)
        yield client


def stream(server, route, answer, **options):
    cue = f"[{answer}]"
    messages, tool = [{"role": "user", "content": cue}], {"name": "dim", "parameters": SCHEMA}
    body = {
        "completions": {"prompt": cue, "max_tokens": 60},
        "chat/completions": {
            "messages": messages,
            "tools": [{"type": "function", "function": tool}],
        },
        "responses": {"input": cue, "tools": [{"type": "function", **tool}]},
        "messages": {
            "messages": messages,
            "max_tokens": 60,
            "tools": [{"name": "dim", "input_schema": SCHEMA}],
        },
    }[route]
    body |= {"model": "m", "temperature": 0, "stream": True, **options}
    lines = server.post(f"/v1/{route}", json=body).raise_for_status().text.splitlines()
    return [
        json.loads(line[6:], object_hook=lambda x: {k: x[k] for k in x.keys() - VARYING})
        for line in lines
        if line.startswith("data: {")
    ]


def on_both_paths(server, *args, **options):
    switch(server, False).raise_for_status()
    stock = stream(server, *args, **options)
    before = switch(server, True).raise_for_status().json()
    ours = stream(server, *args, **options)
    after = status(server)
    assert after["tokens"] - before["tokens"] > after["launches"] - before["launches"] > 0
    return stock, ours


def deltas(chunks, key):
    return [choice["delta"].get(key) for chunk in chunks for choice in chunk["choices"]]


@pytest.mark.slow
class TestAServer:
    def test_reasoning_ends_anywhere_in_a_burst(self, server):
        for answer in range(4):
            stock, ours = on_both_paths(server, "chat/completions", answer, tools=None)
            assert ours == stock and "".join(filter(None, deltas(ours, "content"))) == "\n\nYes"

    def test_a_tool_call_arrives_whole_and_once(self, server):
        stock, ours = on_both_paths(server, "chat/completions", 4)
        calls = [call["function"] for each in deltas(ours, "tool_calls") for call in each or ()]
        assert ours == stock and "".join(call.get("arguments") or "" for call in calls) == ARGUMENTS

    @pytest.mark.parametrize("route", ["completions", "responses", "messages"])
    def test_every_other_route_gives_stocks_chunks(self, server, route):
        stock, ours = on_both_paths(server, route, 4)
        assert ours == stock and len(ours) > 8

    def test_each_of_several_choices_gets_one_token_a_chunk(self, server):
        _, ours = on_both_paths(server, "completions", 4, n=3, temperature=0.1, top_k=1)
        choices = [choice for chunk in ours for choice in chunk["choices"]]
        for index in range(3):
            assert [x["text"] for x in choices if x["index"] == index] == [*ANSWERS[4], ""]


def queued(tokens, is_bursting):
    """Returns what a route gets if it comes back only after so many tokens have arrived."""
    from vllm_mpk.engines.vllm.api_server.token_queue import TokenQueue

    queue = TokenQueue(RequestOutputKind.DELTA, "a")
    queue.bursting_choices.update(["a"] * is_bursting)
    for token in range(tokens):
        choice = CompletionOutput(0, "x", [token], None, None)
        queue.put(RequestOutput("a", None, [], None, [choice], finished=False))
    outputs = [asyncio.run(queue.get()), *iter(queue.get_nowait, None)]
    return [list(output.outputs[0].token_ids) for output in outputs]


def test_a_stalled_client_costs_bounded_memory_and_loses_no_token():
    chunks = queued(1000, is_bursting=True)
    assert chunks[:64] == [[token] for token in range(64)] and chunks[64:] == [[*range(64, 1000)]]


def test_a_request_without_bursts_is_merged_as_on_stock():
    assert queued(3, is_bursting=False) == [[0, 1, 2]]
