"""Plans the bursts of a server without speculation, and accounts for them."""

from typing import Any

from vllm_mpk.engines.vllm import patches, releases
from vllm_mpk.engines.vllm.engine_core.burst_outputs import (
    add_later_iterations,
    split_by_token,
    split_logprobs,
)
from vllm_mpk.engines.vllm.engine_core.planner import COUNTS_STEPS, Planner, budget_of
from vllm_mpk.engines.vllm.engine_core.samplable import sampler_reason, wants_logprobs
from vllm_mpk.engines.vllm.messages import TokenBudget
from vllm_mpk.serving.path_choice import Batch, burst_on_one_path

# For logprobs, a burst keeps at most so many rows of logits. They take memory that vLLM left free.
MAX_KEPT_ROWS = 64


class TokenPlanner(Planner):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._takes_seeds = releases.shares_our_noise()
        self._uncached: set[str] = set()  # A burst may have filled blocks of these requests.
        patches.count_bursts_in_iteration_details()

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        if not COUNTS_STEPS:
            self._hold_back_finishing_requests()
        return super().schedule(*args, **kwargs)

    def update_from_output(self, step: Any, output: Any) -> Any:
        decoded: dict[str, int] = {}
        if plan := self._receive(step, output):
            if any(budget.tokens > 1 for budget in plan.budgets.values()):
                counts = map(len, output.sampled_token_ids)
                decoded = dict(zip(output.req_ids, counts, strict=True))
            for name in filter(self.requests.__contains__, decoded):
                self._settle(self.requests[name], plan.budgets[name].tokens, decoded[name])
        by_client = super().update_from_output(step, output)
        if max(decoded.values(), default=0) > 1:
            for outputs in by_client.values():
                split_logprobs(outputs)
                outputs.outputs = list(split_by_token(outputs.outputs))
                if mfu := outputs.scheduler_stats and outputs.scheduler_stats.perf_stats:
                    made = {name: [1] * count for name, count in decoded.items()}
                    add_later_iterations(mfu, self.perf_metrics, step, made)
        return by_client

    def _update_request_with_output(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        result = super()._update_request_with_output(request, *args, **kwargs)
        # The sync scheduler caches a block in the step after it fills, which may never come.
        if request.request_id in self._uncached:
            self._uncached.remove(request.request_id)
            self.kv_cache_manager.cache_blocks(request, request.num_computed_tokens)
        return result

    def _plan(self, step: Any, batch: Batch) -> tuple[dict[str, TokenBudget], int]:
        requests = [self.requests[name] for name in step.scheduled_cached_reqs.req_ids]
        if any(sampler_reason(x, self._abilities(self._takes_seed_of(x))) for x in requests):
            return {}, 0
        burst = burst_on_one_path(batch, self._worker.timings, self._wanted_burst())
        if any(map(wants_logprobs, requests)):
            burst = min(burst, max(1, MAX_KEPT_ROWS // len(requests)))
        burst = self._burst_that_fits(requests, burst)
        extras = [min(self._extra_slots(x, burst), self._slots_in_state_block(x)) for x in requests]
        self._extend(step, requests, extras)
        budgets = {}
        for request, extra in zip(requests, extras, strict=True):
            budgets[request.request_id] = budget_of(request, 1 + extra)
            self._book_steps(request, extra)
        return budgets, 0

    def _takes_seed_of(self, request: Any) -> bool:
        """The kernel draws its noise by position."""
        return self._takes_seeds and not self._has_shifted_positions(request)

    def _extra_slots(self, request: Any, burst: int) -> int:
        return max(0, min(burst, self._tokens_left(request)) - 1)

    def _hold_back_finishing_requests(self) -> None:
        """vLLM takes a burst's tokens for drafts that may be rejected, and would schedule more."""
        for request in self.running:
            is_bursting = request.num_output_placeholders > 1
            if is_bursting and self._tokens_left(request) <= 1:
                request.next_decode_eligible_step = self.current_step + 2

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

    def _book_steps(self, request: Any, steps: int) -> None:
        if self._overlapped and COUNTS_STEPS:
            request.num_output_placeholder_steps += steps
