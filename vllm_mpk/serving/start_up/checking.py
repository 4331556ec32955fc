"""Runs the start-up check on a server's decoders. No kernel serves that has not passed it."""

import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple, Protocol

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.graph import Graph
from vllm_mpk.runtime.decoder import Decoder, LayerCache, naming_faults
from vllm_mpk.runtime.executor import StepInputs
from vllm_mpk.runtime.startup_check import (
    CheckedState,
    Noise,
    Results,
    measure_noise,
    require_same_result,
    run_check,
)
from vllm_mpk.serving.prefill_routing import PrefillRouting
from vllm_mpk.serving.supervisor import Supervisor

Declining = Callable[[], AbstractContextManager[None]]
# It checks whole rounds, and returns its worst errors.
RoundsCheck = Callable[[Decoder, Noise | None], dict[str, float]]


class EngineSteps(Protocol):
    """Each of these starts from the same recurrent state."""

    def decode_on_stock(self, decoder: Decoder) -> Results:
        """Runs a step that suits the decoder, and leaves its inputs and KV in place."""

    def repeat_on_stock(self) -> Results:
        """Repeats that step, which shows the noise of an engine that has FP8."""

    def decode_on_megakernel(self) -> Results | None:
        """Repeats that step through the engine's hooks, which checks those too."""


class Comparison(NamedTuple):
    """The decoder is bound to these caches and inputs."""

    caches: Mapping[str, LayerCache]
    inputs: StepInputs
    steps: EngineSteps
    is_noisy: bool = False
    state: CheckedState | None = None


def probe(supervisor: Supervisor, probe_layers: Callable[[Graph], float]) -> None:
    """Runs the probes of the quantised layers."""
    assert supervisor.decoder is not None
    with supervisor.declining():
        started, error = time.monotonic(), probe_layers(supervisor.decoder.graph)
        supervisor.program["fp8_check"] = {"probes": round(error, 4)}
        supervisor.logger.info(
            "The probes of quantised layers passed in %.1f s. Worst error against stock: %.4f",
            time.monotonic() - started,
            error,
        )


def check_step(
    supervisor: Supervisor, comparison: Comparison, check_rounds: RoundsCheck | None = None
) -> None:
    """If the check fails with the wide kernels and passes without them, only those are dropped."""
    check = partial(_check_step, supervisor, comparison, check_rounds)
    if wide := [x for x in (supervisor.decoder, supervisor.rounds) if x and x.can_drop_wide]:
        with supervisor.declining():  # Only a lone worker has wide kernels, so no peer waits.
            try:
                check(nullcontext)
            except UnsupportedError as failure:
                for decoder in wide:
                    decoder.drop_wide()
                check(nullcontext)
                _go_on_without_wide(supervisor, str(failure))
    else:
        check(supervisor.declining)
    if not supervisor.decoder:
        return
    errors = supervisor.program["self_check"]
    supervisor.logger.info("The start-up check passed. Worst errors against stock: %s", errors)
    if supervisor.untested:
        supervisor.logger.warning(
            "%s. It gets the megakernel's forward pass, with its own scheduler and sampler.",
            supervisor.untested,
        )


def check_prefill(supervisor: Supervisor, comparison: Comparison) -> None:
    """If it fails, only the steps with prompt tokens are left to stock."""
    decoder, figures = supervisor.prefill, supervisor.program["prefill"]
    assert decoder is not None
    _compare(supervisor, decoder, comparison, figures, supervisor.declining_prefill)
    if supervisor.prefill:
        supervisor.prefill_routing = PrefillRouting(decoder.max_rows)


def _check_step(
    supervisor: Supervisor,
    comparison: Comparison,
    check_rounds: RoundsCheck | None,
    declining: Declining,
) -> None:
    assert supervisor.decoder is not None
    noise = _compare(supervisor, supervisor.decoder, comparison, supervisor.program, declining)
    if (rounds := supervisor.rounds) and check_rounds:
        with declining(), naming_faults(rounds):
            supervisor.program["speculation"]["round"]["self_check"] = check_rounds(rounds, noise)
            rounds.forget()


def _compare(
    supervisor: Supervisor,
    decoder: Decoder,
    comparison: Comparison,
    figures: dict[str, Any],
    declining: Declining,
) -> Noise | None:
    """Adds the errors to the status's `figures`. Peers agree before each step of the engine's."""
    caches, inputs, steps, is_noisy, state = comparison
    noise = None
    with declining(), naming_faults(decoder):
        stock = steps.decode_on_stock(decoder)
        if is_noisy:
            stock, noise = measure_noise(caches, inputs, stock, steps.repeat_on_stock, state)
            worst = round(max(x.worst.max().item() for x in noise.values()), 4)
            figures.setdefault("fp8_check", {})["stock_noise"] = worst
        figures["self_check"] = run_check(decoder, caches, inputs, stock, noise, state)
    if decoder in supervisor.decoders:
        with declining(), naming_faults(decoder):
            require_same_result(decoder, steps.decode_on_megakernel(), stock, noise)
            decoder.forget()
    return noise


def _go_on_without_wide(supervisor: Supervisor, cause: str) -> None:
    """A wide kernel for prompts has the code that failed, so its own check would prove little."""
    program, most, prompts = supervisor.program, supervisor.max_tokens, ""
    program.update(max_tokens=most, wide_declined=cause)
    if supervisor.rounds:
        program["speculation"]["round"]["max_tokens"] = supervisor.rounds.max_rows
    if supervisor.prefill and supervisor.prefill.executors[-1].program.is_wide:
        supervisor.drop_prefill(cause)
        prompts = " or with prompt tokens"
    supervisor.logger.warning(
        "Steps with more than %d tokens%s run on stock, since with the wide kernels %s. The others "
        "passed. --no-mpk-wide builds other kernels, for up to 32 tokens.",
        most,
        prompts,
        cause,
    )
