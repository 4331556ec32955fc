"""One vLLM engine under test, driven as its API server drives it. Each lives in its own process."""

import asyncio
import itertools
import random
import statistics
import time
from typing import Any

import torch
import vllm
from cases import OUTPUT_TOKENS
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM

from vllm_mpk.measure.case import Case

SPARE_POSITIONS = 64  # a row's last block is part empty
ARRIVALS = 100
ARRIVAL_GAP_SECONDS = (0.03, 0.09)
ARRIVAL_PROMPT, ARRIVAL_TOKENS = 39, 128


def kv_cache_bytes(arguments: Any, cases: list[Case]) -> int:
    """Enough for the cases and the model's longest context, so that engines can share the GPU."""
    model, ranks = arguments.create_model_config(), vllm.config.ParallelConfig()
    heads = model.get_num_layers(ranks) * model.get_num_kv_heads(ranks)
    needs = [sum(case.contexts) + case.rows * (OUTPUT_TOKENS + SPARE_POSITIONS) for case in cases]
    positions = max(model.max_model_len, *needs)
    return (positions + 1024) * 2 * heads * model.get_head_size() * model.dtype.itemsize


class Arm:
    def __init__(self, model: str, cases: list[Case], options: dict[str, Any]) -> None:
        arguments = vllm.AsyncEngineArgs(
            model, load_format="dummy", skip_tokenizer_init=True, **options
        )
        arguments.kv_cache_memory_bytes = kv_cache_bytes(arguments, cases)
        arguments.gpu_memory_utilization = 0.01  # it would only check that this much is free
        self._engine = AsyncLLM.from_engine_args(
            arguments, usage_context=UsageContext.OPENAI_API_SERVER
        )
        self._run = asyncio.Runner().run
        self._requests = itertools.count()

    def setup(self) -> str:
        card = vllm.platforms.current_platform.get_device_name()
        return f"{card}, vLLM {vllm.__version__}, torch {torch.__version__}"

    def ms_per_token(self, case: Case, settings: dict[str, Any], tokens: int) -> float:
        """A run of one token is taken off, which leaves only decode steps."""

        async def seconds(count: int) -> float:
            batch = (self._request(context, count, settings) for context in case.contexts)
            started = time.perf_counter()
            await asyncio.gather(*batch)
            return time.perf_counter() - started

        return (self._run(seconds(1 + tokens)) - self._run(seconds(1))) / tokens * 1e3

    def median_first_token_ms(self) -> float:
        """Requests arrive at seeded times, while earlier ones are still decoding."""

        async def stream() -> list[float]:
            gaps, requests = random.Random(0), []
            for _ in range(ARRIVALS):
                request = self._request(ARRIVAL_PROMPT, ARRIVAL_TOKENS, {"temperature": 0})
                requests.append(asyncio.create_task(request))
                await asyncio.sleep(gaps.uniform(*ARRIVAL_GAP_SECONDS))
            return await asyncio.gather(*requests)

        return statistics.median(self._run(stream())) * 1e3

    def status(self) -> dict[str, Any]:
        return self._run(self._engine.collective_rpc("mpk_status"))[0]

    def close(self) -> None:
        self._engine.shutdown()

    async def _request(self, context: int, tokens: int, settings: dict[str, Any]) -> float:
        """Seconds to the first token. No two prompts start alike, so none hits the prefix cache."""
        number = next(self._requests)
        prompt = {"prompt_token_ids": list(range(number, number + context))}
        delta = vllm.sampling_params.RequestOutputKind.DELTA
        sampling = vllm.SamplingParams(
            max_tokens=tokens, ignore_eos=True, output_kind=delta, **settings
        )
        started, arrivals = time.perf_counter(), []
        async for output in self._engine.generate(prompt, sampling, str(number)):
            arrivals += [time.perf_counter()] * len(output.outputs[0].token_ids)
        assert len(arrivals) == tokens
        return arrivals[0] - started
