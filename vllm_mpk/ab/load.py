"""Sends streamed requests, and notes when each chunk arrives."""

import asyncio
import json
import random
import time
import uuid
from dataclasses import dataclass, field
from itertools import accumulate, repeat
from typing import Any

from vllm_mpk.ab.prompts import Prompt
from vllm_mpk.ab.server import NETWORK_ERRORS, Models, Server


@dataclass(eq=False)
class Reply:
    prompt: Prompt
    arrivals: list[float] = field(default_factory=list)  # They are in seconds since sending.
    texts: dict[int, str] = field(default_factory=dict)  # They are keyed by the choice's index.
    max_tokens: int = 0  # This is the most that all choices together may make.
    prompt_tokens: int = 0
    tokens: int = 0  # This comes from `usage`, because a chunk may hold several tokens.
    error: str | None = None

    @property
    def text(self) -> str:
        return "".join(text for _, text in sorted(self.texts.items()))


@dataclass(frozen=True)
class Load:
    prompts: list[Prompt]
    concurrency: int
    output_len: int  # This is for requests that set no length of their own.
    caps_output: bool  # If this is set, `output_len` also shortens those that do.
    delays: list[float] | None = None  # Each request is sent so many seconds into the turn.

    def max_tokens(self, prompt: Prompt) -> int:
        wanted = prompt.settings.get("max_tokens", self.output_len)
        return min(wanted, self.output_len) if self.caps_output else wanted


def poisson_arrivals(count: int, rate: float, seed: int) -> list[float]:
    """The gaps are scaled to their expected sum, so that every turn offers exactly this rate."""
    draw = random.Random(seed)
    *arrivals, end = accumulate((draw.expovariate(1) for _ in range(count)), initial=0.0)
    return [arrival / end * count / rate for arrival in arrivals]


async def send_load(
    server: Server, models: Models, load: Load, in_flight: set[Reply]
) -> tuple[list[Reply], float]:
    """Returns the replies in the prompts' order, and the seconds that they took together.

    Each reply is in `in_flight` while it is awaited, so that the caller can watch for a stall.
    """
    slots = asyncio.Semaphore(load.concurrency)

    async def send(prompt: Prompt, delay: float) -> Reply:
        if delay:
            await asyncio.sleep(started + delay - time.perf_counter())
        max_tokens = load.max_tokens(prompt)
        reply = Reply(prompt, max_tokens=max_tokens * prompt.choices)
        async with slots:
            in_flight.add(reply)
            error = await _stream(server, _body(models, prompt, max_tokens), reply)
            in_flight.remove(reply)
        return Reply(prompt, max_tokens=reply.max_tokens, error=error) if error else reply

    started = time.perf_counter()
    replies = await asyncio.gather(*map(send, load.prompts, load.delays or repeat(0)))
    return replies, time.perf_counter() - started


def _body(models: Models, prompt: Prompt, max_tokens: int) -> dict[str, Any]:
    """A request's own settings decide its path through the server, so they are sent as they are."""
    settings = {name: value for name, value in prompt.settings.items() if name != "max_tokens"}
    if not prompt.sets_sampling:
        settings["temperature"] = 0
    if prompt.is_synthetic:  # `vllm bench serve` also overrides the model's default penalty.
        settings.update(ignore_eos=True, repetition_penalty=1.0)
    if "min_tokens" in settings:
        settings["min_tokens"] = min(settings["min_tokens"], max_tokens)
    return {
        **settings,
        "model": models.choose(settings.get("model")),
        "messages" if prompt.is_chat else "prompt": prompt.content,
        "max_completion_tokens" if prompt.is_chat else "max_tokens": max_tokens,
        "cache_salt": uuid.uuid4().hex,  # Otherwise the second arm would hit the prefix cache.
        "stream": True,
        "stream_options": {"include_usage": True},
    }


async def _stream(server: Server, body: dict[str, Any], reply: Reply) -> str | None:
    """Fills in the reply. Returns the error, if there was one."""
    url = server.url + ("/v1/chat/completions" if reply.prompt.is_chat else "/v1/completions")
    sent = time.perf_counter()
    try:
        async with server.session.post(url, json=body, headers=server.address.headers) as response:
            if not response.ok:
                return await server.refusal(response)
            async for line in response.content:
                if not line.startswith(b"data:"):
                    continue
                if (data := line[5:].strip()) == b"[DONE]":
                    break
                _record(reply, time.perf_counter() - sent, json.loads(data))
    except (*NETWORK_ERRORS, ValueError, RecursionError) as error:
        return server.explain(error)
    if not (reply.arrivals and reply.tokens):
        return "the stream ended without output or without its usage"
    return None


def _record(reply: Reply, arrival: float, chunk: Any) -> None:
    match chunk:
        case {"error": {"message": message}} | {"error": message} if message:
            raise ValueError(message)
        case {"choices": [dict(choice), *_]} if (text := _output(choice)) is not None:
            index = choice.get("index") or 0
            reply.arrivals.append(arrival)
            reply.texts[index] = reply.texts.get(index, "") + text
    match chunk:
        case {"usage": {"prompt_tokens": int(prompt_tokens), "completion_tokens": int(tokens)}}:
            reply.prompt_tokens, reply.tokens = prompt_tokens, tokens


def _output(choice: dict[str, Any]) -> str | None:
    """Returns a chunk's text, which is empty for a special token, or None if it has no token."""
    if (delta := choice.get("delta")) is None:
        return choice.get("text") or ""
    functions = [call.get("function") or {} for call in delta.get("tool_calls") or ()]
    pieces = [delta.get("reasoning") or delta.get("reasoning_content"), delta.get("content")]
    pieces += [function.get(key) for function in functions for key in ("name", "arguments")]
    text = "".join(filter(None, pieces))
    if text or functions or (delta.get("content") == "" and "role" not in delta):
        return text
    return None
