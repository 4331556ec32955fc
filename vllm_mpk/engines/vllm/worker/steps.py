"""Sends each step of a running engine down its path, and tells the scheduler how that went."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput

from vllm_mpk.engines.vllm import releases
from vllm_mpk.engines.vllm.messages import BatchReader, BurstPlan, TokenBudget, WorkerStats
from vllm_mpk.engines.vllm.support import has_layerwise_connector
from vllm_mpk.ops.sampling import as_int64
from vllm_mpk.runtime.decoder import Decoder, naming_faults
from vllm_mpk.serving.path_choice import stock_reason
from vllm_mpk.serving.supervisor import Supervisor

if TYPE_CHECKING:  # A server that was declined for its release must not import the runner.
    from vllm_mpk.engines.vllm.worker.runner import Launcher


class StepRouter:
    def __init__(self, supervisor: Supervisor, launcher: "Launcher | None", config: Any) -> None:
        """Without a launcher, every step runs on stock and is counted."""
        self._supervisor, self.launcher = supervisor, launcher
        self._batches = BatchReader(launcher is not None and has_layerwise_connector(config))
        self._max_model_len = config.model_config.max_model_len
        self._can_read_steps = releases.has_known_steps()
        self._has_our_scheduler = releases.is_tested()
        self._unused_budgets: deque[dict[str, TokenBudget]] = deque()  # There is one a step.
        self._launch_started: float | None = None

    def execute(self, step: Any, on_runner: Callable[[Any], Any]) -> Any:
        supervisor, started = self._supervisor, time.perf_counter()
        if not self._can_read_steps:
            supervisor.count_stock_step(None, decode_rows=0)
            return on_runner(step)
        for request in step.scheduled_new_reqs:
            self._fit_to_runner(request.sampling_params)
        if plan := getattr(step, "mpk_plan", None):
            self._correct_lengths(step, plan)
        batch = self._batches.read(step)
        if not batch.rows:
            return on_runner(step)
        reason = stock_reason(batch, supervisor.timings)
        launcher = self.launcher if supervisor.enabled and not reason else None
        budgets = plan.budgets if plan else {}
        if plan:
            self._unused_budgets.append({} if launcher else dict(budgets))
        if not launcher:
            supervisor.count_stock_step(reason, batch.decode_rows)
            return on_runner(step)
        self._launch_started = started
        with launcher.step(batch.longest, budgets):
            return on_runner(step)

    def wrap_output(self, output: Any) -> Any:
        decoder, launcher = self._supervisor.decoder, self.launcher
        if not (decoder and launcher and isinstance(output, AsyncModelRunnerOutput)):
            return output
        started, self._launch_started = self._launch_started, None
        stats = WorkerStats(
            can_burst=self._supervisor.enabled and launcher.can_sample,
            is_reference=not decoder.is_timed,
            token_seconds=decoder.token_seconds,
            host_seconds=time.perf_counter() - started - launcher.launch_seconds if started else 0,
            timings=self._supervisor.timings,
        )
        return _PendingOutput(output, decoder, stats if self._has_our_scheduler else None)

    def _fit_to_runner(self, settings: Any) -> None:
        """vLLM accepts values that overflow its runner's arrays, which would kill the engine."""
        if settings is not None:  # A pooling request has none.
            settings.max_tokens = min(settings.max_tokens, self._max_model_len)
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


@dataclass
class OutputWithStats(ModelRunnerOutput):
    mpk_stats: WorkerStats | None = None


class _PendingOutput(AsyncModelRunnerOutput):
    """Adds the worker's stats to an output, and names a time-out that vLLM meets as it waits."""

    def __init__(self, output: Any, decoder: Decoder, stats: WorkerStats | None) -> None:
        self._output, self._decoder, self._stats = output, decoder, stats

    def get_output(self) -> Any:
        with naming_faults(self._decoder):
            output = self._output.get_output()
        if self._stats is None:
            return output
        values = {field.name: getattr(output, field.name) for field in fields(output)}
        return OutputWithStats(**values, mpk_stats=self._stats)

    def get_kv_connector_output(self) -> Any:
        return self._output.get_kv_connector_output()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._output, name)
