"""vLLM's own scheduler, which also plans bursts and accounts for them.

vLLM schedules a step as it always does, one token a request, preempting as it would. A burst then
extends that step from blocks that are free. The extra tokens are booked as vLLM books a step in
flight, and what was not decoded is given back when the output arrives.
"""

import operator
import statistics
import time
from collections import deque
from typing import Any

from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from vllm_mpk import _C
from vllm_mpk.engines.vllm import patches, releases
from vllm_mpk.engines.vllm.engine_core.burst_outputs import add_later_iterations, split_by_token
from vllm_mpk.engines.vllm.engine_core.samplable import is_samplable
from vllm_mpk.engines.vllm.messages import BatchReader, BurstPlan, TokenBudget, WorkerStats
from vllm_mpk.engines.vllm.settings import Settings
from vllm_mpk.engines.vllm.support import has_layerwise_connector
from vllm_mpk.ops.body import ceil_div
from vllm_mpk.serving.path_choice import Batch, burst_on_one_path, stock_reason, wanted_burst

# Later releases count a request's steps in flight. Earlier ones infer them from its tokens.
_COUNTS_STEPS = releases.series() >= (0, 35)


class MpkScheduler(Scheduler):
    def __new__(cls, *, vllm_config: Any, **kwargs: Any) -> "MpkScheduler":
        # Naming a scheduler class bypasses vLLM's choice of a base, so the choice is made here.
        base = AsyncScheduler if vllm_config.scheduler_config.async_scheduling else Scheduler
        if name := Settings.of(vllm_config).base_scheduler:
            base = resolve_obj_by_qualname(name)
        return object.__new__(type(cls.__name__, (cls, base), {}))

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._max_burst = Settings.of(self.vllm_config).max_burst
        self._speculates = bool(self.vllm_config.speculative_config)
        self._overlapped = isinstance(self, AsyncScheduler)
        self._batches = BatchReader(has_layerwise_connector(self.vllm_config))
        # This is read once, since vLLM takes milliseconds to compute it at each access.
        self._overlapping_steps = max(1, self.vllm_config.max_concurrent_batches - 1)
        self._max_running = getattr(self, "max_num_active_reqs", self.max_num_running_reqs)
        self._worker = WorkerStats()
        self._steps_in_flight = 0
        self._uncached: set[str] = set()  # A burst may have filled blocks of these requests.
        self._output_arrived: float | None = None
        self._host_seconds: deque[float] = deque(maxlen=15)
        patches.count_bursts_in_iteration_details()

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        if not (_COUNTS_STEPS or self._speculates):
            self._hold_back_finishing_requests()
        step = super().schedule(*args, **kwargs)
        arrived, self._output_arrived = self._output_arrived, None
        batch = self._batches.read(step)
        if not batch.requests:
            return step
        budgets = self._plan_burst(step, batch)
        step.mpk_plan = BurstPlan(budgets, self._steps_in_flight)
        self._steps_in_flight += 1
        if budgets and arrived and self._worker.host_seconds:
            self._host_seconds.append(time.perf_counter() - arrived + self._worker.host_seconds)
        return step

    def update_from_output(self, step: Any, output: Any) -> Any:
        self._output_arrived = time.perf_counter()
        self._worker = getattr(output, "mpk_stats", self._worker)
        decoded: dict[str, int] = {}
        if plan := getattr(step, "mpk_plan", None):
            self._steps_in_flight -= 1
            if any(budget.tokens > 1 for budget in plan.budgets.values()):
                counts = map(len, output.sampled_token_ids)
                decoded = dict(zip(output.req_ids, counts, strict=True))
            for name in filter(self.requests.__contains__, decoded):
                self._settle(self.requests[name], plan.budgets[name].tokens, decoded[name])
        by_client = super().update_from_output(step, output)
        if max(decoded.values(), default=0) > 1:
            for outputs in by_client.values():
                outputs.outputs = list(split_by_token(outputs.outputs))
                if mfu := outputs.scheduler_stats and outputs.scheduler_stats.perf_stats:
                    add_later_iterations(mfu, self.perf_metrics, step, decoded)
        return by_client

    def _update_request_with_output(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        result = super()._update_request_with_output(request, *args, **kwargs)
        # The sync scheduler caches a block in the step after it fills, which may never come.
        if request.request_id in self._uncached:
            self._uncached.remove(request.request_id)
            self.kv_cache_manager.cache_blocks(request, request.num_computed_tokens)
        return result

    # Planning a burst. The requests' counts already include the step's first token.

    def _plan_burst(self, step: Any, batch: Batch) -> dict[str, TokenBudget]:
        """The worker chooses the path. This only foresees its choice, from the same timings."""
        if self._speculates or stock_reason(batch, self._worker.timings):
            return {}
        requests = [self.requests[name] for name in step.scheduled_cached_reqs.req_ids]
        if not all(map(is_samplable, requests)):
            return {}
        burst = burst_on_one_path(batch, self._worker.timings, self._wanted_burst())
        return self._extend(step, requests, self._burst_that_fits(requests, burst))

    def _wanted_burst(self) -> int:
        running, waiting = self.get_request_counts()
        could_admit = waiting and running < self._max_running
        if could_admit or not self._worker.can_burst:
            return 1
        if self._worker.is_reference and self._max_burst:
            return self._max_burst
        host_seconds = statistics.median(self._host_seconds or [0.0])
        wanted = wanted_burst(host_seconds, self._worker.token_seconds, self._overlapped)
        return min(wanted, self._max_burst or _C.MAX_BURST)

    def _burst_that_fits(self, requests: list[Any], wanted: int) -> int:
        """Shortens a burst until each row also has a slot for each step that can overlap it.

        Those steps are scheduled before this one's finished rows free their blocks. Without the
        spare slots they could preempt where stock, one token at a time, would not have.
        """

        def new_blocks(request: Any, burst: int) -> int:
            length = request.num_computed_tokens
            slots = length + self._budget(request, burst + self._overlapping_steps) - 1
            return ceil_div(slots, self.block_size) - ceil_div(length, self.block_size)

        manager = self.kv_cache_manager
        free = manager.block_pool.get_num_free_blocks() // manager.num_kv_cache_groups
        bursts = range(wanted, 1, -1)
        return next((k for k in bursts if sum(new_blocks(r, k) for r in requests) <= free), 1)

    def _extend(self, step: Any, requests: list[Any], burst: int) -> dict[str, TokenBudget]:
        budgets, new_block_ids = {}, step.scheduled_cached_reqs.new_block_ids
        for index, request in enumerate(requests):
            tokens, settings = self._budget(request, burst), request.sampling_params
            stop_tokens = {settings.eos_token_id, *(settings.stop_token_ids or ())} - {None}
            budgets[request.request_id] = TokenBudget(tokens, tuple(stop_tokens))
            if extra := tokens - 1:
                added = self.kv_cache_manager.allocate_slots(request, extra).get_block_ids()
                if earlier := new_block_ids[index]:
                    added = tuple(map(operator.add, earlier, added))
                new_block_ids[index] = added if any(added) else None
                self._book(request, extra)
                self._book_steps(request, extra)
                request.num_in_flight_tokens += extra
                if details := getattr(step, "iteration_details", None):
                    details.num_decode_tokens += extra
        # Left for the next step to list, these blocks would be zeroed after the burst wrote them.
        if to_zero := self._get_new_block_ids_to_zero():
            step.new_block_ids_to_zero = [*(step.new_block_ids_to_zero or ()), *to_zero]
        return budgets

    def _budget(self, request: Any, burst: int) -> int:
        return max(1, min(burst, self._max_length(request) - request.num_computed_tokens))

    def _max_length(self, request: Any) -> int:
        return min(request.num_prompt_tokens + request.max_tokens, self.max_model_len)

    def _hold_back_finishing_requests(self) -> None:
        """vLLM takes a burst's tokens for drafts that may be rejected, and would schedule more."""
        for request in self.running:
            is_bursting = request.num_output_placeholders > 1
            if is_bursting and request.num_computed_tokens + 1 >= self._max_length(request):
                request.next_decode_eligible_step = self.current_step + 2

    # Accounting for a burst.

    def _settle(self, request: Any, budget: int, decoded: int) -> None:
        """Leaves the request as if a step of one token were returning `decoded` tokens."""
        request.num_in_flight_tokens -= budget - 1
        if self._settle_preempted(request, budget, decoded) or request.is_finished():
            return
        self._book(request, decoded - budget)
        self._book_steps(request, 1 - budget)
        if decoded > 1 and not self._overlapped:
            self._uncached.add(request.request_id)

    def _settle_preempted(self, request: Any, budget: int, decoded: int) -> bool:
        """Returns whether a preemption has reset the request's counts, and corrects the rest."""
        if releases.series() > releases.OLDEST:
            if not request.num_stale_output_tokens:
                return False
            request.num_stale_output_tokens -= budget - 1
        elif request.async_tokens_to_discard:  # A cache reset set it in tokens, but steps spend it.
            request.async_tokens_to_discard -= budget - 1
        elif not request.num_computed_tokens:  # Its output arrives before it can resume.
            request.num_output_placeholders -= (budget - decoded) * self._overlapped
        else:
            return False
        return True

    def _book(self, request: Any, tokens: int) -> None:
        request.num_computed_tokens += tokens
        if self._overlapped:
            request.num_output_placeholders += tokens

    def _book_steps(self, request: Any, steps: int) -> None:
        if self._overlapped and _COUNTS_STEPS:
            request.num_output_placeholder_steps += steps
