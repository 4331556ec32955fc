"""Loads a server as `vllm bench serve` does, with that command's arrivals, client and statistics.

The prompts are random token ids, so neither side needs a tokenizer.
"""

import asyncio
from typing import NamedTuple

import aiohttp
import numpy as np
from results import Row
from vllm.benchmarks.datasets import SampleRequest
from vllm.benchmarks.lib.endpoint_request_func import (
    RequestFuncInput,
    RequestFuncOutput,
    async_request_openai_completions,
)
from vllm.benchmarks.serve import calculate_metrics, get_request


class Traffic(NamedTuple):
    rate: float
    requests: int
    input_len: int
    output_len: int

    def send(self, url: str, model: str, vocabulary: int, drain_seconds: float) -> Row:
        """Equal traffic has the same prompts and arrivals. Any other shares no prefix with it.

        Requests that are still open `drain_seconds` after the last arrival are cut off.
        """
        seed = [round(1e3 * self.rate), self.requests, self.output_len]
        ids = np.random.default_rng(seed).integers(vocabulary, size=(self.requests, self.input_len))
        prompts = [SampleRequest(x, self.input_len, self.output_len) for x in ids.tolist()]
        np.random.seed(seed)  # vLLM draws the gaps from this generator.
        replies = asyncio.run(self._replies(url, model, prompts, drain_seconds))
        if not replies:
            raise TimeoutError(f"no request was answered at {self.rate:g} a second")
        for reply in replies:
            if not reply.success or reply.output_tokens != self.output_len:
                raise RuntimeError(f"a request got {reply.output_tokens} tokens: {reply.error}")
        metrics, _ = calculate_metrics(prompts, replies, self.requests / self.rate, None, [99], {})
        row: Row = {
            "rate": self.rate,
            "requests": self.requests,
            "median_tpot_ms": float(metrics.median_tpot_ms),
            "p99_itl_ms": float(dict(metrics.percentiles_itl_ms)[99]),
            "median_ttft_ms": float(metrics.median_ttft_ms),
            "p99_ttft_ms": float(dict(metrics.percentiles_ttft_ms)[99]),
            "peak_positions": self._peak_positions(replies),
        }
        unfinished = self.requests - len(replies)
        return row | {"unfinished": unfinished} if unfinished else row

    async def _replies(
        self, url: str, model: str, prompts: list[SampleRequest], drain_seconds: float
    ) -> list[RequestFuncOutput]:
        tasks, settings = [], {"ignore_eos": True, "extra_body": {"temperature": 0}}
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            async for sample, _ in get_request(prompts, self.rate):
                request = RequestFuncInput(
                    sample.prompt, url, self.input_len, self.output_len, model, **settings
                )
                tasks.append(
                    asyncio.create_task(async_request_openai_completions(request, session))
                )
            done, late = await asyncio.wait(tasks, timeout=drain_seconds)
            for task in late:
                task.cancel()
            await asyncio.gather(*late, return_exceptions=True)
        return [task.result() for task in done]

    def _peak_positions(self, replies: list[RequestFuncOutput]) -> int:
        """Gives the most KV positions that decoding requests held, at any request's first token."""
        firsts = np.array([x.start_time + x.ttft for x in replies])
        spans = np.array([max(x.latency - x.ttft, 1e-6) for x in replies])
        progress = (firsts[:, None] - firsts) / spans
        held = (self.input_len + progress * self.output_len) * ((progress >= 0) & (progress <= 1))
        return round(held.sum(1).max())
