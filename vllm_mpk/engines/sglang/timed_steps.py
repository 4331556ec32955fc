"""Times made-up decode steps on both paths, for routing."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from sglang.srt.runtime_context import get_context, get_exec

from vllm_mpk.engines.sglang import releases
from vllm_mpk.engines.sglang.launcher import Launch
from vllm_mpk.engines.sglang.synthetic_steps import SyntheticSteps, step_batch
from vllm_mpk.ops.body import ceil_div
from vllm_mpk.ops.sampling import Sampling
from vllm_mpk.serving.path_timing import TIMED_STEPS, WARM_UP_STEPS, Timing, shapes_to_time

_SPEED_SETTINGS = (
    *("model_path", "quantization", "page_size", "enable_torch_compile"),
    *("fp8_gemm_runner_backend", "moe_runner_backend", "speculative_algorithm"),
)


class TimedSteps(SyntheticSteps):
    """A time is that of the forward pass and a greedy draw, or of verification alone.

    The scheduler's own work is left out. It is the same on both paths, or less in a burst.
    """

    def key(self) -> dict[str, Any]:
        """Names what either path's speed depends on, but for what varies between restarts."""
        runner, given = self._runner, get_context().resolved_server_args_dict()
        return {
            **{name: str(given[name]) for name in _SPEED_SETTINGS},
            "sglang": str(releases.installed()),
            "dtypes": [str(runner.dtype), str(runner.kv_cache_dtype)],
            "attention": runner.decode_attention_backend_str,
            "graphs": repr(get_exec().graph.cuda_graph_config.decode),
            "rows": [self._max_requests, self._queries],
            "context_bits": self._max_past.bit_length(),
        }

    def shapes(self) -> list[tuple[int, int]]:
        limits = self._max_requests, self._max_past, self._pages * self._page_size
        return shapes_to_time(*limits, self._launcher.max_rows, self._queries)

    def time_shape(self, count: int, context: int) -> Timing:
        length = context + self._queries
        each = ceil_div(length, self._page_size)
        slots = self._slots_of(1 + torch.arange(count * each).view(count, each) % self._pages)
        requests, pasts = 1 + torch.arange(count), torch.full((count,), context)
        self._table[requests, :length] = slots[:, :length].to(self._table)
        rows = self._tokens(count, self._queries), pasts, requests, slots[:, context:length]
        make_batch = partial(step_batch, self._runner, *rows)
        stock = self._median_ms(make_batch)
        launch = Launch(length, length, [Sampling()] * count if self._queries == 1 else ())
        with self._launcher.in_place_of_stock(launch):
            ours = self._median_ms(make_batch)
        return Timing(count, context, round(ours, 4), round(stock, 4))

    def _median_ms(self, make_batch: Callable[[], Any]) -> float:
        """As under the overlap scheduler, the host launches a step while the last one runs."""
        device = torch.get_device_module(self._runner.device)
        batches = [make_batch() for _ in range(WARM_UP_STEPS + TIMED_STEPS)]
        events, arrivals = [device.Event() for _ in range(len(batches) + 1)], []
        for batch, (earlier, done) in zip(batches, pairwise(events), strict=True):
            if (logits := self._run(batch).next_token_logits) is not None:
                logits.argmax(-1)
            done.record()
            earlier.synchronize()
            arrivals.append(time.perf_counter())
        device.synchronize()
        gaps = [later - earlier for earlier, later in pairwise(arrivals)]
        return 1e3 * statistics.median(gaps[-TIMED_STEPS:])
