"""Runs made-up requests through a worker at start-up, over KV blocks that no request holds yet."""

import random
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain, pairwise
from typing import Any

import torch
from vllm import SamplingParams
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput

from vllm_mpk import _C
from vllm_mpk.engines.vllm import releases
from vllm_mpk.engines.vllm.messages import TokenBudget
from vllm_mpk.engines.vllm.worker.memory import received
from vllm_mpk.engines.vllm.worker.runner import Launcher
from vllm_mpk.frontend.trace_patches import TracePatches
from vllm_mpk.ops.body import ceil_div
from vllm_mpk.runtime.decoder import Decoder
from vllm_mpk.runtime.startup_check import CheckBatch
from vllm_mpk.serving.path_timing import Timing, shapes_to_time

WARM_UP_STEPS, TIMED_STEPS = 2, 5
_STEPS_A_PATH = WARM_UP_STEPS + TIMED_STEPS
_NEW_TOKENS = 2 * _STEPS_A_PATH + 2

Path = Callable[[], AbstractContextManager[None]]  # A step inside it runs on that path.


class SyntheticSteps:
    """All of an engine's workers must make the same calls, since they run each step together."""

    def __init__(self, worker: Any, launcher: Launcher) -> None:
        self._worker, self._runner, self._launcher = worker, worker.model_runner, launcher
        tables = self._runner.block_tables
        self._block_size, self._groups = tables.block_sizes[0], tables.num_kv_cache_groups
        # Each KV group gets this many blocks. Block 0 is the null block.
        self._blocks = (self._runner.kv_cache_config.num_blocks - 1) // self._groups
        self._max_rows = min(self._runner.max_num_reqs, self._runner.max_num_tokens)
        self._vocabulary = range(self._runner.model_config.get_vocab_size())
        self._random = random.Random(0)
        self._checked: list[Any] = []

    # The start-up check.

    def decode_on_stock(self, decoder: Decoder) -> torch.Tensor:
        """Returns what `_recording` gives. The step's inputs and its KV stay where they are."""
        size, most_tokens = self._block_size, self._runner.max_num_tokens
        max_past = self._runner.max_model_len - 2
        rows, shared = batch = CheckBatch.plan(
            decoder, self._max_rows, max_past, size, self._blocks
        )
        tokens = self._random.choices(self._vocabulary, k=shared * size + rows)
        for start in range(0, shared * size, most_tokens):
            prompt = tokens[: min(start + most_tokens, shared * size)]
            self._run_once([self._request("prompt", prompt, start, [*range(shared)])])
        pasts = [tokens[: whole * size] for whole in batch.past_blocks]
        if not shared and max_past > 0:  # No whole block fits, so a row's past is in its own block.
            pasts = [[token] for token in reversed(tokens)]
            self._run_once([self._request(str(row), x, 0, [row]) for row, x in enumerate(pasts)])
        for row, past in enumerate(pasts):
            prompt = [*past, tokens[shared * size + row]]
            blocks = [*range(len(past) // size), shared + row]
            self._checked.append(self._request(str(row), prompt, len(past), blocks))
        return self.repeat_on_stock()

    def repeat_on_stock(self) -> torch.Tensor:
        """Runs only the checked step, on whatever the cache now holds of its past."""
        rows = len(self._checked)
        with self._keeping_received(rows), self._recording() as recorded:
            self._run_once(self._checked)
        return recorded[0][:rows]

    def decode_on_megakernel(self) -> torch.Tensor | None:
        """Repeats that step through the runner's hooks. Returns None if it bypassed them."""
        longest = max(len(request.prompt_token_ids) for request in self._checked)
        with self._recording() as recorded:
            self._run_once(self._checked, lambda: self._launcher.step(longest, {}))
        return recorded[0][: len(self._checked)] if self._launcher.launches and recorded else None

    @contextmanager
    def _recording(self) -> Iterator[list[torch.Tensor]]:
        """Yields a list that gains the logits, or the hidden states if the kernel ends at those.

        On a pipeline stage before the last it gains the sum of what the stage hands on.
        """
        runner, recorded = self._runner, []
        execute = runner.execute_model

        def record_sent(*args: Any) -> Any:
            if sent := getattr(output := execute(*args), "tensors", None):
                recorded.append(torch.stack(list(sent.values())).sum(0))
            return output

        def record_head(hidden: torch.Tensor, logits: torch.Tensor) -> None:
            recorded.append((logits if self._launcher.has_head else hidden).clone())

        with TracePatches() as patches:
            if runner.is_last_pp_rank:
                patches.replace(vars(runner.model_state), "observer", record_head)
            else:
                patches.replace(vars(runner), "execute_model", record_sent)
            yield recorded

    @contextmanager
    def _keeping_received(self, rows: int) -> Iterator[None]:
        """Stock's first norm overwrites what the previous stage sent, so that is put back."""
        runner, kept = self._runner, {}
        execute = runner.execute_model

        def keep(step: Any, sent: Any = None) -> Any:
            if sent is not None:
                kept.update({name: sent.tensors[name][:rows].clone() for name in received(runner)})
            return execute(step, sent)

        with TracePatches() as patches:
            patches.replace(vars(runner), "execute_model", keep)
            yield
        with torch.inference_mode():
            for name, tensor in kept.items():
                received(runner)[name][:rows] = tensor

    # Timing both paths.

    def timing_key(self) -> dict[str, Any]:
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
            "lora": config.lora_config is not None,
            "async_scheduling": bool(config.scheduler_config.async_scheduling),
            "block_size": self._block_size,
            "max_rows": min(self._max_rows, _C.MAX_ROWS),
            # vLLM may fit this to the memory that it finds, so only its magnitude counts.
            "context_bits": self._runner.max_model_len.bit_length(),
        }

    def shapes_to_time(self) -> list[tuple[int, int]]:
        max_context = self._runner.max_model_len - _NEW_TOKENS
        return shapes_to_time(self._max_rows, max_context, self._blocks * self._block_size)

    def time_shape(self, rows: int, context: int) -> Timing:
        """Decodes real steps, so the times hold the worker's host work and the sampler too."""
        each = ceil_div(context + _NEW_TOKENS, self._block_size)
        prompt = self._random.choices(self._vocabulary, k=context)
        requests = []
        for row in range(rows):
            blocks = [(row * each + index) % self._blocks for index in range(each)]
            # Sampled tokens differ from row to row, so the rows choose different experts.
            settings = SamplingParams(max_tokens=_NEW_TOKENS, temperature=2, seed=row)
            requests.append(self._request(str(row), prompt, context - 1, blocks, settings))
        names = [request.req_id for request in requests]
        budgets = dict.fromkeys(names, TokenBudget(1, ()))
        with self._holding(requests):
            self._wait(self._submit(_prompt_step(requests)))
            stock = self._median_step_ms(names, context, nullcontext)
            ours = self._median_step_ms(
                names, context + _STEPS_A_PATH, lambda: self._launcher.step(context, budgets)
            )
        return Timing(rows, context, round(ours, 4), round(stock, 4))

    def _median_step_ms(self, names: list[str], computed: int, path: Path) -> float:
        """Under async scheduling the host prepares a step while the last one runs."""
        overlaps = self._runner.scheduler_config.async_scheduling and not self._runner.use_pp
        pending: deque[Any] = deque()
        arrivals = []
        for step in range(_STEPS_A_PATH):
            pending.append(self._submit(_decode_step(names, computed + step), path))
            if len(pending) > overlaps:
                self._wait(pending.popleft())
                arrivals.append(time.perf_counter())
        for output in pending:
            self._wait(output)
        gaps = [later - earlier for earlier, later in pairwise(arrivals)]
        return 1e3 * statistics.median(gaps[-TIMED_STEPS:])

    # Running steps.

    def _request(
        self, name: str, prompt: list[int], computed: int, blocks: list[int], settings: Any = None
    ) -> Any:
        firsts = (1 + group * self._blocks for group in range(self._groups))
        return NewRequestData(
            req_id=f"_mpk_{name}",
            prompt_token_ids=prompt,
            prefill_token_ids=prompt,
            mm_features=[],
            # With a seed, vLLM draws nothing from the generator that seeds the real requests.
            sampling_params=settings or SamplingParams(max_tokens=1, temperature=0, seed=0),
            pooling_params=None,
            block_ids=tuple([first + block for block in blocks] for first in firsts),
            num_computed_tokens=computed,
            lora_request=None,
        )

    def _run_once(self, requests: list[Any], path: Path = nullcontext) -> None:
        with self._holding(requests):
            self._wait(self._submit(_prompt_step(requests), path))

    @contextmanager
    def _holding(self, requests: list[Any]) -> Iterator[None]:
        """Hides the requests from any KV connector, and removes them from the runner at the end."""
        self._runner.kv_connector.set_disabled(True)
        try:
            yield
        finally:
            end = SchedulerOutput.make_empty()
            end.finished_req_ids = {request.req_id for request in requests}
            self._worker.execute_model(end)
            self._runner.kv_connector.set_disabled(False)

    def _submit(self, step: Any, path: Path = nullcontext) -> Any:
        step.total_num_scheduled_tokens = sum(step.num_scheduled_tokens.values())
        step.num_common_prefix_blocks = [0] * self._groups
        with path():
            self._worker.execute_model(step)
        return self._worker.sample_tokens(None)

    def _wait(self, output: Any) -> None:
        """A later step reuses this one's staging buffers."""
        if self._runner.is_last_pp_rank:
            output.get_output()
        elif self._runner.device.type == "cuda":
            torch.cuda.current_stream().synchronize()


def _prompt_step(requests: list[Any]) -> Any:
    step = SchedulerOutput.make_empty()
    step.scheduled_new_reqs = requests
    step.num_scheduled_tokens = {
        x.req_id: len(x.prompt_token_ids) - x.num_computed_tokens for x in requests
    }
    return step


def _decode_step(names: list[str], computed: int) -> Any:
    step = SchedulerOutput.make_empty()
    step.num_scheduled_tokens = dict.fromkeys(names, 1)
    cached = step.scheduled_cached_reqs
    cached.req_ids = names
    cached.num_computed_tokens = [computed] * len(names)
    cached.num_output_tokens = [1] * len(names)
    cached.new_block_ids = [None] * len(names)
    return step
