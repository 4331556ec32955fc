"""Sends streamed requests, and notes when each chunk arrives."""

import asyncio
import json
import time
import uuid
from dataclasses import dataclass, field
from typing import Any

from vllm_mpk.ab.prompts import Prompt
from vllm_mpk.ab.server import NETWORK_ERRORS, Server


@dataclass
class Reply:
    prompt: Prompt
    arrivals: list[float] = field(default_factory=list)  # of chunks, in seconds since sending
    text: str = ""
    prompt_tokens: int = 0
    tokens: int = 0  # from usage, since a chunk may hold several
    error: str | None = None


@dataclass(frozen=True)
class Load:
    prompts: list[Prompt]
    concurrency: int
    output_len: int


async def send_load(server: Server, model: str, load: Load) -> tuple[list[Reply], float]:
    """The replies in the prompts' order, and the seconds that they took together."""
    slots = asyncio.Semaphore(load.concurrency)

    async def send(prompt: Prompt) -> Reply:
        async with slots:
            return await _send(server, prompt, _body(model, prompt, load.output_len))

    started = time.perf_counter()
    replies = await asyncio.gather(*map(send, load.prompts))
    return replies, time.perf_counter() - started


def _body(model: str, prompt: Prompt, output_len: int) -> dict[str, Any]:
    return {
        "model": model,
        "messages" if prompt.is_chat else "prompt": prompt.content,
        "max_completion_tokens" if prompt.is_chat else "max_tokens": output_len,
        "ignore_eos": prompt.is_synthetic,
        "temperature": 0,
        "repetition_penalty": 1.0,  # as `vllm bench serve` sends, over the model's own default
        "cache_salt": uuid.uuid4().hex,  # or the second arm would find the first one's prefixes
        "stream": True,
        "stream_options": {"include_usage": True},
    }


async def _send(server: Server, prompt: Prompt, body: dict[str, Any]) -> Reply:
    url = server.url + ("/v1/chat/completions" if prompt.is_chat else "/v1/completions")
    reply, sent = Reply(prompt), time.perf_counter()
    try:
        async with server.session.post(url, json=body, headers=server.address.headers) as response:
            if not response.ok:
                return Reply(prompt, error=await server.refusal(response))
            async for line in response.content:
                if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                    _take(reply, time.perf_counter() - sent, json.loads(data))
    except (*NETWORK_ERRORS, ValueError) as error:
        return Reply(prompt, error=server.explain(error))
    if not (reply.arrivals and reply.tokens):
        return Reply(prompt, error="the stream ended without output or without its usage")
    return reply


def _take(reply: Reply, arrival: float, chunk: Any) -> None:
    match chunk:
        case {"error": {"message": message}} | {"error": message} if message:
            raise ValueError(message)
        case {"choices": [choice, *_]} if (text := _output(choice)) is not None:
            reply.arrivals.append(arrival)
            reply.text += text
    match chunk:
        case {"usage": {"prompt_tokens": int(prompt_tokens), "completion_tokens": int(tokens)}}:
            reply.prompt_tokens, reply.tokens = prompt_tokens, tokens


def _output(choice: dict[str, Any]) -> str | None:
    """A chunk's text, which is empty for a special token, or None if it carries no token."""
    if (delta := choice.get("delta")) is None:
        return choice.get("text") or ""
    text = "".join(delta.get(key) or "" for key in ("reasoning", "content"))
    if text or delta.get("tool_calls") or (delta.get("content") == "" and "role" not in delta):
        return text
    return None
