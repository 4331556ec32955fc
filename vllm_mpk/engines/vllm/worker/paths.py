"""Sends each step of a running engine down its path, and tells the scheduler how that went."""

import time
from collections import deque
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

from vllm_mpk.engines.vllm import releases
from vllm_mpk.engines.vllm.messages import (
    BatchReader,
    BurstPlan,
    PacingStats,
    TokenBudget,
    WorkerStats,
)
from vllm_mpk.engines.vllm.support import has_layerwise_connector
from vllm_mpk.ops.sampling import as_int64
from vllm_mpk.serving.path_choice import stock_reason
from vllm_mpk.serving.step_costs import StepCosts
from vllm_mpk.serving.supervisor import Supervisor

if TYPE_CHECKING:  # A server that was declined for its release must not import the runner.
    from vllm_mpk.engines.vllm.worker.prefill import PrefillLauncher
    from vllm_mpk.engines.vllm.worker.runner import Launcher


class PathSelector:
    def __init__(
        self,
        supervisor: Supervisor,
        launcher: "Launcher | None",
        config: Any,
        prefill: "PrefillLauncher | None" = None,
    ) -> None:
        """Without a launcher, every step runs on stock and is counted."""
        self._supervisor, self.launcher = supervisor, launcher
        self._prefill, self._is_prefill = prefill, False  # The last step took that launcher.
        self._batches = BatchReader(
            launcher is not None and has_layerwise_connector(config),
            config.model_config.get_vocab_size() if prefill else None,
        )
        self._max_model_len = config.model_config.max_model_len
        self._can_read_steps = releases.has_known_steps()
        self._has_our_scheduler = releases.is_tested()
        self._unused_budgets: deque[dict[str, TokenBudget]] = deque()  # There is one a step.
        self._launch_started: float | None = None
        self._path, self._step_started = "stock", 0.0  # These are the last step's, for the clock.
        self._speculates = self._has_our_scheduler and bool(config.speculative_config)
        self._stock_reason: str | None = None  # This is why the last step ran on stock, if it did.
        self._sampler_reason: str | None = None  # Otherwise, vLLM may have sampled it for this.
        self.step_costs: StepCosts | None = None
        self.pacing = PacingStats()

    def on_its_path(self, step: Any) -> AbstractContextManager[None]:
        """Chooses the step's path and counts it. The step must run inside the returned context."""
        supervisor, started = self._supervisor, time.perf_counter()
        if not self._can_read_steps:
            if scheduled := getattr(step, "num_scheduled_tokens", None):
                supervisor.count_stock_step(None, decoding=[*scheduled.values()].count(1))
            return nullcontext()
        self.pacing = getattr(step, "mpk_pacing", self.pacing)
        for request in step.scheduled_new_reqs:
            self._fit_to_runner(request.sampling_params)
        if plan := getattr(step, "mpk_plan", None):
            self._correct_lengths(step, plan)
        batch = self._batches.read(step)
        if not batch.requests:
            return nullcontext()
        reason = stock_reason(batch, supervisor.timings, supervisor.max_tokens)
        launcher = self.launcher if supervisor.enabled and not reason else None
        budgets, rounds = (plan.budgets, plan.rounds) if plan else ({}, 0)
        if plan:  # With speculation, vLLM knows that the lengths are only upper bounds.
            self._unused_budgets.append({} if launcher or rounds else dict(budgets))
        path = "prefill" if reason in ("prefill", "mixed") else "stock"
        self._path, self._step_started = "megakernel" if launcher else path, started
        self._is_prefill = False
        if path == "prefill" and self._prefill and (routing := supervisor.prefill_routing):
            reason = routing.stock_reason(batch, getattr(step, "mpk_for_kernel", False))
            if supervisor.enabled and not reason:
                self._is_prefill, self._stock_reason, self._sampler_reason = True, None, "prompt"
                supervisor.count_prefill_step(batch)
                return self._prefill.step(batch.longest)
        if not launcher:
            self._stock_reason = supervisor.count_stock_step(reason, batch.decoding)
            return nullcontext()
        self._launch_started, self._stock_reason, self._sampler_reason = started, None, None
        if not (budgets and launcher.can_sample):
            self._sampler_reason = plan.sampler_reason if plan and launcher.can_sample else "server"
            supervisor.count_engine_sampled(self._sampler_reason, batch.decoding)
        return launcher.step(batch.longest, budgets, rounds)

    def wrap_output(self, output: Any) -> Any:
        if not hasattr(output, "get_output"):
            return output
        if self._speculates:
            from vllm_mpk.engines.vllm.worker.outputs import CountedOutput

            count = partial(
                self._supervisor.count_accepted, self._stock_reason, self._sampler_reason
            )
            output = CountedOutput(output, count)
        decoder, launcher = self._supervisor.decoder, self.launcher
        if not (decoder and launcher):
            return output
        from vllm_mpk.engines.vllm.worker.outputs import TimedOutput

        started, self._launch_started = self._launch_started, None
        is_on, is_paced = self._supervisor.enabled, self.step_costs is not None
        stats = WorkerStats(
            can_burst=is_on and launcher.can_sample,
            can_adjust=launcher.adjustments is not None,
            is_reference=not decoder.is_timed,
            token_seconds=launcher.token_seconds,
            host_seconds=time.perf_counter() - started - launcher.launch_seconds if started else 0,
            max_tokens=self._supervisor.max_tokens,
            timings=self._supervisor.timings,
            step_costs=self.step_costs,
            prefill=self._supervisor.prefill_routing if is_paced and is_on else None,
            took_prompts=self._is_prefill,
        )
        wrap = (self._prefill if self._is_prefill and self._prefill else launcher).wrap_output
        output = wrap(output, stats if self._has_our_scheduler else None)
        return TimedOutput(output, self._supervisor.clock.launched(self._path, self._step_started))

    def _fit_to_runner(self, settings: Any) -> None:
        """vLLM accepts values that overflow its runner's arrays, which would kill the engine."""
        if settings is not None:  # A pooling request has none.
            settings.max_tokens = min(settings.max_tokens, self._max_model_len)
            settings.min_tokens = min(settings.min_tokens, self._max_model_len)
            settings.seed = settings.seed and as_int64(settings.seed)

    def _correct_lengths(self, step: Any, plan: BurstPlan) -> None:
        """Corrects a step that was scheduled behind a burst which then ran on stock.

        The scheduler hears of the switch late, so it may plan a burst that decodes one token. Until
        that output arrives its lengths are too long, and some attention back ends read that far.
        """
        while len(self._unused_budgets) > plan.steps_in_flight:
            self._unused_budgets.popleft()
        cached = step.scheduled_cached_reqs
        for budgets in filter(None, self._unused_budgets):
            for resumed in step.scheduled_new_reqs:  # Its count has started again.
                budgets.pop(resumed.req_id, None)
            for index, name in enumerate(cached.req_ids):
                if name in budgets:
                    cached.num_computed_tokens[index] -= budgets[name].tokens - 1
