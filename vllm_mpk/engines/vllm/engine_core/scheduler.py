"""vLLM's own scheduler, which also routes each step and accounts for bursts.

vLLM schedules a step as it always does, one token a request, preempting as it would. A burst then
extends that step from blocks that are free. The extra tokens are booked as vLLM books a step in
flight, and what was not decoded is given back when the output arrives.
"""

import operator
import statistics
import time
from collections import deque
from dataclasses import replace
from typing import Any

from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.utils.math_utils import cdiv
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from vllm_mpk import _C
from vllm_mpk.engines.vllm.engine_core.samplable import is_samplable
from vllm_mpk.engines.vllm.messages import Grant, Order
from vllm_mpk.engines.vllm.settings import Settings
from vllm_mpk.engines.vllm.support import has_layerwise_connector
from vllm_mpk.engines.vllm.versions import release
from vllm_mpk.serving.path_choice import Batch, Report, choose_route
from vllm_mpk.serving.path_timing import Races


class MpkScheduler(Scheduler):
    def __new__(cls, *, vllm_config: Any, **kwargs: Any) -> "MpkScheduler":
        # Naming a scheduler class bypasses vLLM's choice of a base, so it is made here.
        base = AsyncScheduler if vllm_config.scheduler_config.async_scheduling else Scheduler
        if name := Settings.of(vllm_config).base_scheduler:
            base = resolve_obj_by_qualname(name)
        return object.__new__(type(cls.__name__, (cls, base), {}))

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._settings = Settings.of(self.vllm_config)
        self._overlapped = isinstance(self, AsyncScheduler)
        self._has_layerwise_connector = has_layerwise_connector(self.vllm_config)
        # Read once: some of vLLM's configuration is computed, in milliseconds, at each access.
        self._overlapping_steps = max(1, self.vllm_config.max_concurrent_batches - 1)
        self._report = Report()
        self._races = Races()
        self._unsettled = 0
        self._uncached: set[str] = set()  # a burst may have filled blocks of theirs
        self._output_arrived: float | None = None
        self._host_seconds: deque[float] = deque(maxlen=15)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        release().hold_finishing(self, filter(self._is_finishing, self.running))
        step = super().schedule(*args, **kwargs)
        arrived, self._output_arrived = self._output_arrived, None
        if not step.num_scheduled_tokens:
            return step
        requests = [self.requests[name] for name in step.num_scheduled_tokens]
        host = statistics.median(self._host_seconds or [0.0])
        report = replace(self._report, host_seconds=host)
        batch = self._describe(step, requests)
        times = self._races.times(batch)
        route = choose_route(batch, report, times, self._settings, self._overlapped)
        grants = self._extend(step, route.burst) if route.burst else {}
        step.mpk_order = Order(route, grants, self._unsettled)
        self._unsettled += 1
        if route.burst and arrived:  # the host's whole step: our side of it, and the worker's
            self._host_seconds.append(time.perf_counter() - arrived + self._report.host_seconds)
        return step

    def update_from_output(self, step: Any, output: Any) -> Any:
        self._output_arrived = time.perf_counter()
        self._report = getattr(output, "mpk_report", self._report)
        if order := getattr(step, "mpk_order", None):
            self._unsettled -= 1
            most = max(map(len, output.sampled_token_ids), default=0)
            obeyed = order.route if self._report.enabled else None
            self._races.observe(obeyed, most, self._output_arrived)
            for name, tokens in zip(output.req_ids, output.sampled_token_ids, strict=False):
                if name in order.grants and name in self.requests:
                    self._settle(self.requests[name], order.grants[name].budget, len(tokens))
        return super().update_from_output(step, output)

    def _update_request_with_output(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        result = super()._update_request_with_output(request, *args, **kwargs)
        # The sync scheduler caches a block in the step after it fills, which may never come.
        if request.request_id in self._uncached:
            self._uncached.remove(request.request_id)
            self.kv_cache_manager.cache_blocks(request, request.num_computed_tokens)
        return result

    def _describe(self, step: Any, requests: list[Any]) -> Batch:
        """The requests' counts already include this step."""
        decoding = sum(
            tokens == 1
            and request.num_computed_tokens > request.num_prompt_tokens
            and not request.is_prefill_chunk
            for request, tokens in zip(requests, step.num_scheduled_tokens.values(), strict=True)
        )
        small = decoding == len(requests) <= _C.MAX_ROWS and not step.scheduled_new_reqs
        samplable = small and all(map(is_samplable, requests))
        running, waiting = self.get_request_counts()
        return Batch(
            rows=len(requests),
            decode_rows=decoding,
            longest=max(request.num_computed_tokens for request in requests),
            positions=sum(request.num_computed_tokens for request in requests),
            has_lora=any(request.lora_request for request in requests),
            has_layerwise_connector=self._has_layerwise_connector,
            is_samplable=samplable,
            could_admit=waiting > 0 and running < release().most_running(self),
            room=self._room(requests) if samplable else 1,
        )

    def _budget(self, request: Any, burst: int) -> int:
        return max(1, min(burst, self._limit(request) - request.num_computed_tokens))

    def _limit(self, request: Any) -> int:
        return min(request.num_prompt_tokens + request.max_tokens, self.max_model_len)

    def _is_finishing(self, request: Any) -> bool:
        is_bursting = request.num_output_placeholders > 1
        return is_bursting and request.num_computed_tokens + 1 >= self._limit(request)

    def _room(self, requests: list[Any]) -> int:
        """The longest burst that leaves each row a slot for each step that can overlap it.

        Those are scheduled before this one's finished rows free their blocks. Without the spare
        slots they could preempt where stock, one token at a time, would not have.
        """
        spare = self._overlapping_steps

        def blocks(request: Any, burst: int) -> int:
            slots = request.num_computed_tokens + self._budget(request, burst + spare) - 1
            return cdiv(slots, self.block_size) - cdiv(request.num_computed_tokens, self.block_size)

        manager = self.kv_cache_manager
        free = manager.block_pool.get_num_free_blocks() // manager.num_kv_cache_groups
        bursts = range(_C.MAX_BURST, 1, -1)
        return next((k for k in bursts if sum(blocks(r, k) for r in requests) <= free), 1)

    def _extend(self, step: Any, burst: int) -> dict[str, Grant]:
        grants, cached = {}, step.scheduled_cached_reqs
        for index, name in enumerate(cached.req_ids):
            request = self.requests[name]
            budget, settings = self._budget(request, burst), request.sampling_params
            stops = {settings.eos_token_id, *(settings.stop_token_ids or ())} - {None}
            grants[name] = Grant(budget, tuple(stops))
            if extra := budget - 1:
                added = self.kv_cache_manager.allocate_slots(request, extra).get_block_ids()
                if earlier := cached.new_block_ids[index]:
                    added = tuple(map(operator.add, earlier, added))
                cached.new_block_ids[index] = added if any(added) else None
                self._book(request, extra)
                request.num_in_flight_tokens += extra
                release().count_steps_in_flight(request, extra * self._overlapped)
        return grants

    def _settle(self, request: Any, budget: int, decoded: int) -> None:
        """Leave the request as if a step of one token were returning `decoded` tokens."""
        request.num_in_flight_tokens -= budget - 1
        was_preempted = release().settle_preempted(request, budget, decoded, self._overlapped)
        if not (was_preempted or request.is_finished()):
            release().count_steps_in_flight(request, (1 - budget) * self._overlapped)
            self._book(request, decoded - budget)
            if decoded > 1 and not self._overlapped:
                self._uncached.add(request.request_id)

    def _book(self, request: Any, tokens: int) -> None:
        request.num_computed_tokens += tokens
        request.num_output_placeholders += tokens * self._overlapped
