"""What bursts of tokens and bursts of speculative rounds share: their length, and their slots.

vLLM schedules a step as it always does, preempting as it would. A burst then extends that step from
blocks that are free. The extra tokens are booked as vLLM books a step in flight, and what was not
decoded is given back when the output arrives.
"""

import operator
import statistics
import time
from abc import abstractmethod
from collections import deque
from itertools import product
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import MambaManager

from vllm_mpk import _C
from vllm_mpk.engines.vllm import releases
from vllm_mpk.engines.vllm.engine_core.samplable import Abilities, sampler_reason
from vllm_mpk.engines.vllm.messages import BatchReader, BurstPlan, TokenBudget, WorkerStats
from vllm_mpk.engines.vllm.settings import Settings
from vllm_mpk.engines.vllm.support import has_layerwise_connector
from vllm_mpk.ops.body import ceil_div
from vllm_mpk.serving.path_choice import Batch, stock_reason, wanted_burst

# Later releases count a request's steps in flight. Earlier ones infer them from its tokens.
COUNTS_STEPS = releases.series() >= (0, 35)


class Planner(Scheduler):
    """While a step is planned, the requests' counts already include what vLLM scheduled."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._max_burst = Settings.of(self.vllm_config).max_burst
        self._overlapped = isinstance(self, AsyncScheduler)
        self._batches = BatchReader(has_layerwise_connector(self.vllm_config))
        # This is read once, since vLLM takes milliseconds to compute it at each access.
        self._overlapping_steps = max(1, self.vllm_config.max_concurrent_batches - 1)
        self._max_running = getattr(self, "max_num_active_reqs", self.max_num_running_reqs)
        groups = self.kv_cache_manager.coordinator.single_type_managers
        self._block_sizes = [group.block_size for group in groups]
        # Without prefix caching, a state's one block of tokens is the whole context.
        self._state_block_sizes = {x.block_size for x in groups if isinstance(x, MambaManager)}
        self._uses_mrope = self.vllm_config.model_config.uses_mrope
        self._logprobs_mode = self.vllm_config.model_config.logprobs_mode
        self._worker = WorkerStats()
        self._steps_in_flight = 0
        self._output_arrived: float | None = None
        self._host_seconds: deque[float] = deque(maxlen=15)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        step = super().schedule(*args, **kwargs)
        arrived, self._output_arrived = self._output_arrived, None
        batch = self._batches.read(step)
        if not batch.requests:
            return step
        # The worker chooses the path. This only foresees its choice, from the same timings.
        on_stock = stock_reason(batch, self._worker.timings, self._worker.max_tokens)
        budgets, rounds = ({}, 0) if on_stock else self._plan(step, batch)
        reason = "server" if budgets or on_stock else self._sampler_reason(step)
        step.mpk_plan = BurstPlan(budgets, self._steps_in_flight, rounds, reason)
        self._steps_in_flight += 1
        if budgets and arrived and self._worker.host_seconds:
            self._host_seconds.append(time.perf_counter() - arrived + self._worker.host_seconds)
        return step

    @abstractmethod
    def _plan(self, step: Any, batch: Batch) -> tuple[dict[str, TokenBudget], int]:
        """Returns the budgets and the rounds of a step that the megakernel will take."""

    @abstractmethod
    def _extra_slots(self, request: Any, burst: int) -> int:
        """A burst of this length needs so many slots beyond those of one step."""

    def _sampler_reason(self, step: Any) -> str:
        """Says why a step got no budgets. A seed counts only if no other setting explains it."""
        requests = [self.requests[name] for name in step.scheduled_cached_reqs.req_ids]
        choices = product((True, False), requests)
        reasons = (sampler_reason(x, self._abilities(seeds)) for seeds, x in choices)
        return next(filter(None, reasons), "speculation")

    def _abilities(self, seeds: bool) -> Abilities:
        return Abilities(seeds, self._worker.can_adjust, self._logprobs_mode)

    def _receive(self, step: Any, output: Any) -> BurstPlan | None:
        """Call it first when a step's output arrives. Returns the step's plan."""
        self._output_arrived = time.perf_counter()
        self._worker = getattr(output, "mpk_stats", self._worker)
        if plan := getattr(step, "mpk_plan", None):
            self._steps_in_flight -= 1
        return plan

    def _wanted_burst(self) -> int:
        running, waiting = self.get_request_counts()
        could_admit = waiting and running < self._max_running
        if could_admit or not self._worker.can_burst:
            return 1
        if self._worker.is_reference and self._max_burst:
            return self._max_burst
        host_seconds = self._usual_host_seconds()
        wanted = wanted_burst(host_seconds, self._worker.token_seconds, self._overlapped)
        return min(wanted, self._max_burst or _C.MAX_BURST)

    def _usual_host_seconds(self) -> float:
        return statistics.median(self._host_seconds or [0.0])

    def _burst_that_fits(self, requests: list[Any], wanted: int) -> int:
        """Shortens a burst until each request also has slots for each step that can overlap it.

        Those steps are scheduled before this one's finished requests free their blocks. Without the
        spare slots they could preempt where stock, one step at a time, would not have.
        """

        def new_blocks(request: Any, burst: int) -> int:
            length = request.num_computed_tokens + self.num_lookahead_tokens
            slots = length + self._extra_slots(request, burst + self._overlapping_steps)
            return sum(ceil_div(slots, size) - ceil_div(length, size) for size in self._block_sizes)

        free = self.kv_cache_manager.block_pool.get_num_free_blocks()
        bursts = range(wanted, 1, -1)
        return next((k for k in bursts if sum(new_blocks(r, k) for r in requests) <= free), 1)

    def _slots_in_state_block(self, request: Any) -> int:
        """A burst may add so many slots to its step before it would leave its block of tokens.

        The prefix cache keeps the recurrent state at a block's end, and only vLLM moves it on. The
        steps in flight may decode less than was booked, so their slots must be in that block too.
        """
        if not self._state_block_sizes:
            return self.max_model_len
        settled = request.num_computed_tokens - request.num_in_flight_tokens
        end = min((settled // size + 1) * size for size in self._state_block_sizes)
        return max(0, end - request.num_computed_tokens)

    def _has_shifted_positions(self, request: Any) -> bool:
        """M-RoPE shifts the positions that follow an image or a video."""
        return self._uses_mrope and bool(request.mm_features)

    def _extend(self, step: Any, requests: list[Any], extras: list[int]) -> None:
        """Gives each of the step's requests so many more slots, and books those as in flight."""
        new_block_ids, lookahead = (
            step.scheduled_cached_reqs.new_block_ids,
            self.num_lookahead_tokens,
        )
        allocate = self.kv_cache_manager.allocate_slots
        for index, (request, extra) in enumerate(zip(requests, extras, strict=True)):
            if not extra:
                continue
            added = allocate(request, extra, num_lookahead_tokens=lookahead).get_block_ids()
            if earlier := new_block_ids[index]:
                added = tuple(map(operator.add, earlier, added))
            new_block_ids[index] = added if any(added) else None
            self._book(request, extra)
            request.num_in_flight_tokens += extra
            if details := getattr(step, "iteration_details", None):
                details.num_decode_tokens += extra
        # Left for the next step to list, these blocks would be zeroed after the burst wrote them.
        if to_zero := self._get_new_block_ids_to_zero():
            step.new_block_ids_to_zero = [*(step.new_block_ids_to_zero or ()), *to_zero]

    def _tokens_left(self, request: Any) -> int:
        """The request can make so many more, if all that is in flight is decoded and accepted."""
        max_length = min(request.num_prompt_tokens + request.max_tokens, self.max_model_len)
        return max_length - request.num_computed_tokens

    def _book(self, request: Any, tokens: int) -> None:
        request.num_computed_tokens += tokens
        if self._overlapped:
            request.num_output_placeholders += tokens


def budget_of(request: Any, tokens: int) -> TokenBudget:
    settings = request.sampling_params
    stop_tokens = {settings.eos_token_id, *(settings.stop_token_ids or ())} - {None}
    return TokenBudget(tokens, tuple(stop_tokens))
