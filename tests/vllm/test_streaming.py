"""A burst is streamed one token a chunk, so that no parser can tell it from single steps.

The reference is the model's script, since stock itself merges chunks on a busy machine.
"""

import asyncio
import json
import re
from types import SimpleNamespace

import pytest
from reciter import save_reciter
from servers import VLLM_MPK, path_with, serving, status
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.sampling_params import RequestOutputKind
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_mpk.engines.vllm.flags import add_serve_flags

ARGUMENTS = '{"room": "hall", "level": 3}'
CALL = re.findall(r"\s?\w+|\s?[^\w\s]+", f'[{{"name": "dim", "arguments": {ARGUMENTS}}}')
THOUGHT = ["The", " hall", " is", " too", " bright", "."]
# The parser looks for the vocabulary's own "</", "think" and ">", which the first answer gets.
ANSWERS = [[*THOUGHT, "</", "think", ">", *CALL, "]"]]
# The other thoughts' lengths put the end of the reasoning at each place in a burst.
ANSWERS += [[*THOUGHT[:n], "\n", "</", "think", ">", "\n\n", "Yes"] for n in range(3, 7)]
SCHEMA = {
    "type": "object",
    "properties": {"room": {"type": "string"}, "level": {"type": "integer"}},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    path = save_reciter(tmp_path_factory.mktemp("reciter"), ANSWERS, ["Ġ</", "</", "think"])
    flags = (
        "--served-model-name m --max-model-len 256 --max-num-seqs 4 -cc.mode=0 "
        "--kv-cache-memory-bytes 50000000 --gpu-memory-utilization 0.02 --no-enable-prefix-caching "
        "--api-server-count 2 --mpk-force --mpk-max-burst 4 --no-mpk-prefill "
        "--worker-extension-cls long_bursts.Extension "
        "--reasoning-parser olmo3 --enable-auto-tool-choice --tool-call-parser xlam"
    )
    with serving([*VLLM_MPK, "serve", path, *flags.split()], PYTHONPATH=path_with()) as client:
        for _ in range(8):  # On a GPU, bursts start once one is timed.
            stream(client, "completions", 0)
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
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def in_bursts(server, *args, **options):
    before, chunks, after = status(server), stream(server, *args, **options), status(server)
    assert after["tokens"] - before["tokens"] > after["launches"] - before["launches"] > 0
    return chunks


def parsed(chunk):
    """Gives the kind and the text of what a chunk adds, on any route that has parsers."""
    match chunk:
        case {"choices": [{"delta": delta}]}:
            yield from ((kind, delta.get(kind)) for kind in ("reasoning", "content"))
            for call in delta.get("tool_calls") or ():
                yield "arguments", call["function"].get("arguments")
        case {"type": "response.reasoning_text.delta", "delta": x} | {"delta": {"thinking": x}}:
            yield "reasoning", x
        case {"type": "response.output_text.delta", "delta": x} | {"delta": {"text": x}}:
            yield "content", x
        case {"type": "response.function_call_arguments.delta", "delta": x}:
            yield "arguments", x
        case {"delta": {"partial_json": x}}:
            yield "arguments", x


def pieces(chunks, wanted):
    return [text for chunk in chunks for kind, text in parsed(chunk) if kind == wanted and text]


@pytest.mark.slow
@pytest.mark.smoke
class TestAServer:
    @pytest.mark.parametrize("route", ["chat/completions", "responses", "messages"])
    def test_reasoning_ends_anywhere_in_a_burst(self, server, route):
        for answer in range(1, len(ANSWERS)):
            chunks = in_bursts(server, route, answer)
            assert pieces(chunks, "reasoning") == ANSWERS[answer][:-5]
            assert "".join(pieces(chunks, "content")) == "\n\nYes"

    @pytest.mark.parametrize("route", ["chat/completions", "responses", "messages"])
    def test_a_tool_call_arrives_whole_and_once(self, server, route):
        assert "".join(pieces(in_bursts(server, route, 0), "arguments")) == ARGUMENTS

    @pytest.mark.parametrize("n", [1, 3])
    def test_each_choice_gets_one_token_a_chunk(self, server, n):
        chunks = in_bursts(server, "completions", 0, n=n, temperature=0.1, top_k=1)
        choices = [choice for chunk in chunks for choice in chunk["choices"]]
        for index in range(n):
            texts = [choice["text"] for choice in choices if choice["index"] == index]
            assert "".join(texts) == "".join(ANSWERS[0])
            # While later choices are still being added, earlier ones take single steps, which vLLM
            # may merge as it does on stock.
            last = len(ANSWERS[0]) if n == 1 else 8
            assert texts[-last - 1 :] == [*ANSWERS[0][-last:], ""]


def queued(tokens, is_bursting):
    """Returns what a route gets if it comes back only after so many tokens have arrived."""
    from vllm_mpk.engines.vllm.api_server.token_queue import TokenQueue

    queue = TokenQueue(RequestOutputKind.DELTA, "a")
    queue.has_bursts = is_bursting
    for token in range(tokens):
        choice = CompletionOutput(0, "x", [token], None, None)
        queue.put(RequestOutput("a", None, [], None, [choice], finished=False))
    outputs = [asyncio.run(queue.get()), *iter(queue.get_nowait, None)]
    return [list(output.outputs[0].token_ids) for output in outputs]


def test_a_slow_route_still_gets_one_token_a_chunk():
    assert queued(1000, is_bursting=True) == [[token] for token in range(1000)]


@pytest.mark.parametrize("parser", [None, "tool_call_parser", "reasoning_parser"])
def test_only_a_server_without_parsers_merges_a_long_backlog(parser, monkeypatch):
    from vllm.config import StructuredOutputsConfig

    from vllm_mpk.engines.vllm.api_server import middleware, token_queue

    args = add_serve_flags(FlexibleArgumentParser()).parse_args([])
    outputs = StructuredOutputsConfig()
    if parser:
        setattr(args if parser == "tool_call_parser" else outputs, parser, "mine")
    model = SimpleNamespace(hf_config=SimpleNamespace(model_type="qwen3"))
    config = SimpleNamespace(structured_outputs_config=outputs, model_config=model)
    monkeypatch.setattr(token_queue.TokenQueue, "may_merge", False)
    state = SimpleNamespace(args=args, engine_client=SimpleNamespace(vllm_config=config))
    middleware._allow_merging_without_parsers(state)
    chunks = queued(1000, is_bursting=True)
    assert len(chunks) == (1000 if parser else 65)
    assert [token for chunk in chunks for token in chunk] == [*range(1000)]


def test_a_request_without_bursts_is_merged_as_on_stock():
    assert queued(3, is_bursting=False) == [[0, 1, 2]]
