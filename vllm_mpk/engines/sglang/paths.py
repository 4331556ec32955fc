"""Sends each step of SGLang's scheduler down its path, and counts what it makes."""

import importlib.metadata
import random
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from sglang.srt.runtime_context import get_schedule

from vllm_mpk.engines.sglang import bursts, samplable
from vllm_mpk.engines.sglang.launcher import Launch, Launcher
from vllm_mpk.engines.sglang.quantized import WeightAddresses
from vllm_mpk.serving.path_choice import Batch, burst_on_one_path, stock_reason
from vllm_mpk.serving.settings import ServingSettings
from vllm_mpk.serving.supervisor import Supervisor


class Step(NamedTuple):
    """It travels with the step's result."""

    on_arrival: Callable[[], None]
    stock_reason: str | None = None
    sampler_reason: str | None = None  # It says why SGLang samples the megakernel's logits.
    burst: torch.Tensor | None = None


class PathSelector:
    def __init__(
        self,
        scheduler: Any,
        supervisor: Supervisor,
        launcher: Launcher | None,
        settings: ServingSettings,
    ) -> None:
        """Without a launcher, every step runs on stock and is counted."""
        runner = scheduler.tp_worker.model_runner
        self._scheduler, self._supervisor, self._launcher = scheduler, supervisor, launcher
        self._device = torch.device(runner.device, runner.gpu_id)
        versions = {x: importlib.metadata.version(x) for x in ("vllm-mpk", "torch", "sglang")}
        self._set_up = {"versions": versions, "settings": asdict(settings)}
        self._tokens = self._launches = 0
        self._bursts: Counter[int] = Counter()
        if launcher:
            overlapped = get_schedule().launches_before_result
            self._length = bursts.BurstLength(launcher.decoder, settings.max_burst, overlapped)
            self._server_samples = samplable.server_samples(runner)
            self._seeds = random.Random(scheduler.random_seed)
            self._weights = WeightAddresses(runner.model)

    def status(self) -> dict[str, Any]:
        counts = {"tokens": self._tokens, "launches": self._launches, "bursts": dict(self._bursts)}
        return self._supervisor.status(self._device, **counts) | self._set_up

    def withdraw_if_weights_moved(self) -> None:
        if not self._supervisor.declined and (name := self._weights.first_moved()):
            self._supervisor.withdraw(f"an update of the weights has moved {name}")

    def run(self, batch: Any, run_batch: Callable[[], Any]) -> Any:
        """`run_batch` launches the step that SGLang has scheduled, and returns its result."""
        supervisor, launcher, started = self._supervisor, self._launcher, time.perf_counter()
        is_decode = batch.forward_mode.is_decode()
        decoding = len(batch.reqs if is_decode else batch.decoding_reqs or ())
        if not launcher:
            supervisor.count_stock_step(None, decoding)
            return run_batch()
        if is_decode:
            shape = _shape_of(batch, launcher.queries)
            reason = self._stock_reason(batch, shape, launcher)
        else:
            reason = "mixed" if decoding else "prefill"
        if reason or not supervisor.enabled:
            reason, result = supervisor.count_stock_step(reason, decoding), run_batch()
            on_arrival = supervisor.clock.launched("stock" if is_decode else "prefill", started)
            result.mpk = Step(on_arrival, stock_reason=reason)
        else:
            sampler_reason = self._sampler_reason(batch, launcher)
            burst = 0 if sampler_reason else self._burst_length(batch, shape)
            result, tokens = self._launch(batch, shape, burst, launcher, run_batch)
            on_arrival = supervisor.clock.launched("megakernel", started)
            result.mpk = Step(on_arrival, sampler_reason=sampler_reason, burst=tokens)
        self._length.note_launch(is_burst=result.mpk.burst is not None)
        return result

    def process(self, batch: Any, result: Any, process_result: Callable[[], None]) -> None:
        """`process_result` hands the result's own tokens to the requests."""
        if not self._launcher:
            return process_result()
        step: Step = result.mpk
        # Without overlap there is no event, and no other step to wait for.
        (result.copy_done or torch.get_device_module(self._device)).synchronize()
        step.on_arrival()
        earlier = _tokens_made(batch)
        if step.burst is not None:
            self._length.note_arrival()
            bursts.process_all_but_last(self._scheduler, batch, result, step.burst)
        process_result()
        if step.stock_reason:
            self._supervisor.count_accepted(step.stock_reason, None, result.num_correct_drafts)
            return
        self._tokens += (made := _tokens_made(batch) - earlier)
        if step.sampler_reason:
            self._supervisor.count_engine_sampled(step.sampler_reason, made)

    def _stock_reason(self, batch: Any, shape: Batch, launcher: Launcher) -> str | None:
        if any(request.beam_group is not None for request in batch.reqs):
            return "beam_search"
        return stock_reason(shape, self._supervisor.timings, launcher.max_rows)

    def _sampler_reason(self, batch: Any, launcher: Launcher) -> str | None:
        if launcher.queries > 1:
            return "speculation"
        if self._server_samples:
            return "server"
        return next(filter(None, map(samplable.sampler_reason, batch.reqs)), None)

    def _burst_length(self, batch: Any, shape: Batch) -> int:
        wanted = burst_on_one_path(shape, self._supervisor.timings, self._length.wanted())
        return bursts.burst_that_fits(batch, wanted)

    def _launch(
        self, batch: Any, shape: Batch, burst: int, launcher: Launcher, run_batch: Callable[[], Any]
    ) -> tuple[Any, torch.Tensor | None]:
        """With a `burst` of 0 the kernel ends at the logits. Returns the result, and any tokens."""
        if burst > 1:
            bursts.allocate(batch, burst - 1)
        launch = Launch(shape.longest, max(x.kv.kv_allocated_len for x in batch.reqs))
        if burst:
            launch.samplings = [samplable.sampling_of(x, burst, self._seeds) for x in batch.reqs]
            self._bursts[burst] += 1
        with launcher.in_place_of_stock(launch):
            result = run_batch()
        if burst > 1:
            bursts.advance(batch, burst - 1)
        self._launches += 1
        return result, launch.tokens


def _shape_of(batch: Any, queries: int) -> Batch:
    """With drafts, SGLang commits tokens only as they arrive, so the lengths may lag by a step."""
    uncommitted, requests = queries if queries > 1 else 0, len(batch.reqs)
    lengths = [request.kv.kv_committed_len + uncommitted for request in batch.reqs]
    return Batch(
        requests=requests,
        decoding=requests,
        tokens=requests * queries,
        drafts=requests * (queries - 1),
        longest=max(lengths),
        total_length=sum(lengths),
    )


def _tokens_made(batch: Any) -> int:
    return sum(len(request.output_ids) for request in batch.reqs)
