"""An arm is one vLLM engine under test. It is driven as its API server would drive it."""

import asyncio
import gc
import itertools
import random
import statistics
import sys
import time
from collections.abc import Sequence
from typing import Any

import vllm
from vllm.lora.request import LoRARequest
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.reader import get_metrics_snapshot

from harness.cases import SAMPLINGS, positions_needed
from vllm_mpk.measure.case import Case

ARRIVALS = 100
ARRIVAL_GAP_SECONDS = (0.03, 0.09)
ARRIVAL_PROMPT, ARRIVAL_TOKENS = 39, 128


class Arm:
    def __init__(self, model: str, options: dict[str, Any]) -> None:
        """Beside vLLM's own, `options` may have the token ids of a "text" to take prompts from,
        and the folders of "adapters"."""
        options = {"load_format": "dummy", **options}
        self._text: Sequence[int] = options.pop("text", range(sys.maxsize))
        folders = enumerate(options.pop("adapters", ()), 1)
        self._adapters = [LoRARequest(str(number), number, path) for number, path in folders]
        arguments = vllm.AsyncEngineArgs(
            model,
            skip_tokenizer_init=True,
            worker_extension_cls="harness.worker.Extension",
            **options,
        )
        self._engine = AsyncLLM.from_engine_args(
            arguments, usage_context=UsageContext.OPENAI_API_SERVER
        )
        self._run = asyncio.Runner().run
        self._requests, self._turns = itertools.count(), itertools.count(1)
        gc.freeze()  # The API server does this too, since a full collection stalls the outputs.

    def holds(self, case: Case) -> bool:
        config = self._engine.vllm_config
        longest = positions_needed(Case(((1, case.longest),)))
        return (
            longest <= config.model_config.max_model_len
            and positions_needed(case) <= config.cache_config.kv_cache_size_tokens
        )

    def ms_per_token(self, case: Case, sampling: str, tokens: int) -> float:
        """Time the request that starts last, so that every step is a decode step.

        The prompts are put in the prefix cache first, so that the requests start together.
        """
        self._run(self._batch(case, sampling, 1))
        first, *later = max(self._run(self._batch(case, sampling, 1 + tokens)))
        return (later[-1] - first) / sum(arrival > first for arrival in later) * 1e3

    def turn_ms(self, cached: int, new: int) -> float:
        """Time the first token of a lone request that has new tokens after the turns' prefix."""
        own = self._prompt(cached + next(self._turns), new)  # No earlier turn has these.
        prompt = self._prompt(0, cached) + own
        started = time.perf_counter()
        (first,) = self._run(self._request(0, prompt, 1, "greedy"))
        return (first - started) * 1e3

    def median_first_token_ms(self) -> float:
        """Requests arrive at seeded times, while earlier ones are still decoding."""

        async def wait(name: int) -> float:
            started = time.perf_counter()
            prompt = self._prompt(name, ARRIVAL_PROMPT)
            first, *_ = await self._request(name, prompt, ARRIVAL_TOKENS, "greedy")
            return first - started

        async def stream() -> list[float]:
            gaps, waits = random.Random(0), []
            for nth in range(ARRIVALS):
                waits.append(asyncio.create_task(wait(1000 + nth)))  # No case has this prompt.
                await asyncio.sleep(gaps.uniform(*ARRIVAL_GAP_SECONDS))
            return await asyncio.gather(*waits)

        return statistics.median(self._run(stream())) * 1e3

    def acceptance(self) -> tuple[int, int]:
        """Return vLLM's own counts of the rounds so far, and of the drafts that they accepted."""
        counts = {x.name: getattr(x, "value", 0) for x in get_metrics_snapshot()}
        rounds, accepted = (f"vllm:spec_decode_num_{x}" for x in ("drafts", "accepted_tokens"))
        return counts[rounds], counts[accepted]

    def call_worker(self, method: str) -> Any:
        return self._run(self._engine.collective_rpc(method))[0]

    def status(self) -> dict[str, Any]:
        return self.call_worker("mpk_status")

    def close(self) -> None:
        self._engine.shutdown()

    def _prompt(self, start: int, length: int) -> list[int]:
        """Prompts with different starts share no KV."""
        if start + length > len(self._text):
            raise ValueError(f"the text has {len(self._text)} tokens, too few for this prompt")
        return list(self._text[start : start + length])

    async def _batch(self, case: Case, sampling: str, tokens: int) -> list[list[float]]:
        prompts = enumerate([self._prompt(*row) for row in enumerate(case.contexts)])
        return await asyncio.gather(*(self._request(*row, tokens, sampling) for row in prompts))

    async def _request(self, row: int, ids: list[int], tokens: int, sampling: str) -> list[float]:
        """Return when each token came. The rows take the adapters in turn."""
        prompt = {"prompt_token_ids": ids}
        delta = vllm.sampling_params.RequestOutputKind.DELTA
        settings = vllm.SamplingParams(
            max_tokens=tokens, ignore_eos=True, output_kind=delta, **SAMPLINGS[sampling]
        )
        adapter = self._adapters[row % len(self._adapters)] if self._adapters else None
        name, arrivals = str(next(self._requests)), []
        async for output in self._engine.generate(prompt, settings, name, lora_request=adapter):
            arrivals += [time.perf_counter()] * len(output.outputs[0].token_ids)
        assert len(arrivals) == tokens
        return arrivals
