"""Binds, checks and times the decoders, once vLLM's KV cache has its final size and place."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from vllm_mpk.engines.vllm import support
from vllm_mpk.engines.vllm.settings import Settings
from vllm_mpk.engines.vllm.worker import memory
from vllm_mpk.engines.vllm.worker.checked_prefill import CheckedPrefill
from vllm_mpk.engines.vllm.worker.checked_rounds import CheckedRounds
from vllm_mpk.engines.vllm.worker.checked_steps import CheckedSteps
from vllm_mpk.engines.vllm.worker.prefill import PrefillLauncher
from vllm_mpk.engines.vllm.worker.ranks import from_leader
from vllm_mpk.engines.vllm.worker.runner import Launcher
from vllm_mpk.engines.vllm.worker.speculation import SpeculativeLauncher
from vllm_mpk.engines.vllm.worker.stock_kernels import probe_layers
from vllm_mpk.engines.vllm.worker.timed_prefill import TimedPrefill
from vllm_mpk.engines.vllm.worker.timed_prompts import TimedPrompts
from vllm_mpk.engines.vllm.worker.timed_steps import TimedSteps
from vllm_mpk.serving.start_up import checking, timing
from vllm_mpk.serving.start_up.checking import Comparison
from vllm_mpk.serving.start_up.timing import TimedShapes
from vllm_mpk.serving.step_costs import StepCosts
from vllm_mpk.serving.supervisor import Supervisor


class Started(NamedTuple):
    launcher: Launcher | None = None
    prefill: PrefillLauncher | None = None
    step_costs: StepCosts | None = None


def start_launchers(worker: Any, supervisor: Supervisor, settings: Settings) -> Started:
    """Each stage may decline, on all workers."""
    runner, costs = worker.model_runner, None
    with supervisor.phases.timing("check"):
        if not (launcher := _checked_launcher(worker, supervisor)):
            return Started()
        prefill = _checked_prefill(worker, supervisor, launcher) if supervisor.prefill else None
    with supervisor.phases.timing("timing"):
        if not settings.force:
            _time_steps(worker, supervisor, launcher)
        if prefill and supervisor.prefill and (settings.itl_target or not settings.force):
            _time_prefill(worker, supervisor, launcher, prefill)
    if routing := supervisor.prefill_routing:
        supervisor.prefill_routing = replace(routing, is_forced=settings.force)
    if supervisor.adapted:
        from vllm_mpk.engines.vllm.worker.lora_steps import start_adapted_steps

        with supervisor.phases.timing("check"):
            start_adapted_steps(worker, launcher, supervisor.adapted)
        supervisor.admit_adapted()
    if not supervisor.decoder:
        return Started()
    prefill = prefill if supervisor.prefill else None
    if settings.itl_target:
        with supervisor.phases.timing("timing"):
            prompts, routing = TimedPrompts(worker, launcher, None), supervisor.prefill_routing
            costs = prompts.costs(settings.itl_target, routing, supervisor.logger)
    if hasattr(runner.speculator, "reset_state"):  # It may have learnt from made-up requests.
        runner.speculator.reset_state()
    launcher.reset_counts()
    for decoder in supervisor.decoders:
        decoder.forget()
    return Started(launcher, prefill, costs)


def _checked_launcher(worker: Any, supervisor: Supervisor) -> Launcher | None:
    runner, config, decoder = worker.model_runner, worker.vllm_config, supervisor.decoder
    assert decoder is not None
    with supervisor.declining():
        caches = memory.layer_caches(runner, decoder.graph)
        inputs = memory.step_inputs(runner, decoder.graph)
        states = memory.layer_states(runner, decoder.graph)
        adjustments = runner.adjustments(decoder)
        tables = adjustments and adjustments.tables
        decoder.bind(caches, inputs, memory.received(runner), states, tables)
    if rounds := supervisor.rounds:
        with supervisor.declining_rounds():
            with_drafters = memory.layer_caches(runner, rounds.graph)
            rounds.bind(with_drafters, inputs, memory.history(runner), states)
    if not supervisor.decoder:
        return None
    with supervisor.declining():
        launcher = (
            SpeculativeLauncher(runner, decoder, supervisor.rounds)
            if runner.speculator
            else Launcher(runner, decoder)
        )
        steps = CheckedSteps(worker, launcher)
    # A pipeline stage may have no quantised layer, but it takes the same steps as the others.
    if supervisor.decoder and support.is_quantized(config):
        checking.probe(supervisor, partial(probe_layers, runner))
    if supervisor.decoder:
        is_noisy = support.may_round_activations(config)
        comparison = Comparison(caches, inputs, steps, is_noisy, steps.state)
        checking.check_step(supervisor, comparison, CheckedRounds(worker, launcher).check)
    return launcher if supervisor.decoder else None


def _checked_prefill(
    worker: Any, supervisor: Supervisor, launcher: Launcher
) -> PrefillLauncher | None:
    runner, decoder = worker.model_runner, supervisor.prefill
    assert decoder is not None
    with supervisor.declining_prefill():
        caches = memory.layer_caches(runner, decoder.graph)
        inputs = memory.step_inputs(runner, decoder.graph)
        decoder.bind(caches, inputs)
        prefill = PrefillLauncher(runner, decoder)
        steps = CheckedPrefill(worker, launcher, prefill)
    if supervisor.prefill:
        is_noisy = support.may_round_activations(worker.vllm_config)
        checking.check_prefill(supervisor, Comparison(caches, inputs, steps, is_noisy))
    return prefill if supervisor.prefill else None


def _time_steps(worker: Any, supervisor: Supervisor, launcher: Launcher) -> None:
    steps = TimedSteps(worker, launcher)
    timed = TimedShapes(steps.shapes(supervisor.max_tokens), steps.time_shape)
    timing.time_steps(supervisor, steps.key, timed, from_leader)


def _time_prefill(
    worker: Any, supervisor: Supervisor, launcher: Launcher, prefill: PrefillLauncher
) -> None:
    steps, most = TimedPrefill(worker, launcher, prefill), prefill.decoder.max_rows
    lone = TimedShapes(steps.lone_shapes(most), steps.time_lone)
    crowded = TimedShapes(steps.crowded_shapes(most), steps.time_crowded)
    timing.time_prefill(supervisor, steps.key, lone, crowded, steps.most_decoding, from_leader)
