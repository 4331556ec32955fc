"""Times made-up decode steps on both paths, for routing."""

import statistics
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain, pairwise
from typing import Any

from vllm import SamplingParams
from vllm.v1.core.sched.output import SchedulerOutput

from vllm_mpk import _C
from vllm_mpk.engines.vllm import releases
from vllm_mpk.engines.vllm.messages import TokenBudget
from vllm_mpk.engines.vllm.worker.synthetic_steps import Path, SyntheticSteps, prompt_step
from vllm_mpk.ops.body import ceil_div
from vllm_mpk.serving.path_timing import TIMED_STEPS, WARM_UP_STEPS, Timing, shapes_to_time

STEPS_A_PATH = WARM_UP_STEPS + TIMED_STEPS
STEPS = 2 * STEPS_A_PATH + 2  # The first step and a drafter's look-ahead need room too.


class TimedSteps(SyntheticSteps):
    """With speculation, each request has all its drafts, and a time is that of a whole round."""

    def key(self) -> dict[str, Any]:
        """Names what either path's speed depends on, but for what varies between restarts."""
        config = self._runner.vllm_config
        model, compilation, cache = (
            config.model_config,
            config.compilation_config,
            config.cache_config,
        )
        parallel, groups = config.parallel_config, chain(*self._runner.attn_groups)
        return {
            "model": model.model,
            "vllm": str(releases.installed()),
            "dtypes": [str(model.dtype), str(model.head_dtype)],
            "quantization": str(model.quantization),
            "kv_dtypes": [cache.cache_dtype, *getattr(cache, "kv_cache_dtype_skip_layers", ())],
            "ranks": [parallel.tensor_parallel_size, parallel.pipeline_parallel_size],
            "custom_all_reduce": not parallel.disable_custom_all_reduce,
            "compilation": [str(compilation.mode), str(compilation.cudagraph_mode)],
            "graph_sizes": list(compilation.cudagraph_capture_sizes or ()),
            "attention": sorted({group.backend.get_name() for group in groups}),
            "flash_attention": config.attention_config.flash_attn_version,
            "linear_backend": str(config.kernel_config.linear_backend),
            "moe_backend": str(config.kernel_config.moe_backend),
            "speculation": repr(config.speculative_config),
            "lora": config.lora_config is not None,
            "async_scheduling": bool(config.scheduler_config.async_scheduling),
            "block_size": self._block_size,
            "max_rows": min(self._max_requests, _C.MAX_WIDE_ROWS),
            # vLLM may fit this to the memory that it finds, so only its magnitude counts.
            "context_bits": self._runner.max_model_len.bit_length(),
        }

    def shapes(self, max_tokens: int = _C.MAX_ROWS) -> list[tuple[int, int]]:
        max_context = self._runner.max_model_len - STEPS * self._queries
        capacity = self._blocks * self._block_size
        return shapes_to_time(self._max_requests, max_context, capacity, max_tokens, self._queries)

    def time_shape(self, count: int, context: int) -> Timing:
        """Decodes real steps, so the times hold the worker's host work and the sampler too."""
        with self._decoding(count, context) as names:
            budgets = dict.fromkeys(names, TokenBudget(1, ()))
            stock = self._median_step_ms(names, context, nullcontext)
            later = context + STEPS_A_PATH * self._queries
            ours = self._median_step_ms(names, later, lambda: self._launcher.step(context, budgets))
        return Timing(count, context, round(ours, 4), round(stock, 4))

    @contextmanager
    def _decoding(self, count: int, context: int) -> Iterator[list[str]]:
        """Yields the names of requests that have just ended their prompts."""
        new_tokens = STEPS * self._queries
        each = ceil_div(context + new_tokens, self._block_size)
        prompt, requests = self._tokens(context), []
        for index in range(count):
            blocks = [(index * each + block) % self._blocks for block in range(each)]
            # Sampled tokens differ from request to request, so those choose different experts.
            settings = SamplingParams(max_tokens=new_tokens, temperature=2, seed=index)
            requests.append(self._request(index, prompt, context - 1, blocks, settings))
        with self._holding(requests):
            self._wait(self._submit(prompt_step(requests, to_draft=self._queries - 1)))
            yield [request.req_id for request in requests]

    def _median_step_ms(self, names: list[str], computed: int, path: Path) -> float:
        lengths = (computed + step * self._queries for step in range(STEPS_A_PATH))
        return self._median_ms((self._decode_step(names, x) for x in lengths), path)

    def _median_ms(self, steps: Iterable[Any], path: Path) -> float:
        """Under async scheduling the host prepares a step while the last one runs."""
        overlaps = self._runner.scheduler_config.async_scheduling and not self._runner.use_pp
        pending: deque[Any] = deque()
        arrivals = []
        for step in steps:
            pending.append(self._submit(step, path))
            if len(pending) > overlaps:
                self._wait(pending.popleft())
                arrivals.append(time.perf_counter())
        for output in pending:
            self._wait(output)
        gaps = [later - earlier for earlier, later in pairwise(arrivals)]
        return 1e3 * statistics.median(gaps[-TIMED_STEPS:])

    def _decode_step(self, names: list[str], computed: int) -> Any:
        """As under async scheduling, `computed` is an upper bound and drafts are placeholders."""
        step = SchedulerOutput.make_empty()
        step.num_scheduled_tokens = dict.fromkeys(names, self._queries)
        if drafts := self._queries - 1:
            step.scheduled_spec_decode_tokens = {name: [-1] * drafts for name in names}
            step.num_spec_tokens_to_schedule = drafts
        cached = step.scheduled_cached_reqs
        cached.req_ids = names
        cached.num_computed_tokens = [computed] * len(names)
        cached.num_output_tokens = [1] * len(names)
        cached.new_block_ids = [None] * len(names)
        return step
