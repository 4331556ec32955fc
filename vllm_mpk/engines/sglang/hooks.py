"""Where the plugin joins SGLang's scheduler. Each hook takes the method that it wraps first."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from sglang.srt.managers.io_struct import SetInternalStateReqOutput

from vllm_mpk.engines.sglang import support
from vllm_mpk.engines.sglang.paths import PathSelector
from vllm_mpk.engines.sglang.start_up import checked_launcher
from vllm_mpk.engines.sglang.trace import trace_model
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.runtime.decoder import naming_faults
from vllm_mpk.serving import flags
from vllm_mpk.serving.settings import ServingSettings
from vllm_mpk.serving.start_up.compiling import compile_step
from vllm_mpk.serving.supervisor import Supervisor

# The status and the switch travel as SGLang's internal state, and so arrive between steps.
SWITCH, IF_FLIPS = "mpk_enabled", "mpk_if_flips"

logger = logging.getLogger("sglang.mpk")


def of_scheduler(settings: ServingSettings) -> dict[str, Callable[..., Any]]:
    hooks: dict[str, Callable[..., Any]] = {
        "init_tp_model_worker": partial(_judge_and_load, settings),
        "init_memory_pools": partial(_compile_and_size_pools, settings),
        "__init__": partial(_start_and_take_over, settings),
        "run_event_loop": _run_naming_faults,
        "run_batch": _run_on_its_path,
        "process_batch_result": _process_and_count,
        "process_input_requests": _follow_weights,
        "get_internal_state": _add_status,
        "set_internal_state": _set_switch,
    }
    return {f"sglang.srt.managers.scheduler.Scheduler.{name}": x for name, x in hooks.items()}


# Start-up, in the order in which SGLang calls it.


def _judge_and_load(settings: ServingSettings, load: Callable[[Any], None], scheduler: Any) -> None:
    refusal = None if settings.fallback else partial(flags.refusal, engine="SGLang")
    supervisor = Supervisor("SGLang", logger, refusal, enabled=not settings.start_disabled)
    with supervisor.declining():
        if cause := next(support.argument_causes(), None):
            raise UnsupportedError(cause)
    scheduler.mpk_supervisor = supervisor
    load(scheduler)


def _compile_and_size_pools(
    settings: ServingSettings, size_pools: Callable[[Any], None], scheduler: Any
) -> None:
    supervisor = scheduler.mpk_supervisor
    compile_step(supervisor, partial(trace_model, scheduler.tp_worker.model_runner, settings))
    if supervisor.decoder and (speculation := support.speculation()):
        supervisor.note_speculation(**speculation)
    size_pools(scheduler)


def _start_and_take_over(
    settings: ServingSettings, start: Callable[..., None], scheduler: Any, *args: Any, **kwargs: Any
) -> None:
    start(scheduler, *args, **kwargs)
    supervisor = scheduler.mpk_supervisor
    launcher = checked_launcher(scheduler.tp_worker.model_runner, supervisor, settings)
    scheduler.mpk = PathSelector(scheduler, supervisor, launcher, settings)


# Serving.


def _run_naming_faults(run: Callable[[Any], None], scheduler: Any) -> None:
    with naming_faults(scheduler.mpk_supervisor.decoder):
        run(scheduler)


def _run_on_its_path(
    run: Callable[..., Any], scheduler: Any, batch: Any, *args: Any, **kwargs: Any
) -> Any:
    return scheduler.mpk.run(batch, partial(run, scheduler, batch, *args, **kwargs))


def _process_and_count(
    process: Callable[..., None], scheduler: Any, batch: Any, result: Any
) -> None:
    scheduler.mpk.process(batch, result, partial(process, scheduler, batch, result))


def _follow_weights(process: Callable[..., None], scheduler: Any, messages: list[Any]) -> None:
    """SGLang has many ways to update weights, and each arrives as a message."""
    process(scheduler, messages)
    if messages:
        scheduler.mpk.withdraw_if_weights_moved()


def _add_status(get_state: Callable[..., Any], scheduler: Any, request: Any) -> Any:
    reply = get_state(scheduler, request)
    reply.internal_state["mpk"] = scheduler.mpk.status()
    return reply


def _set_switch(set_state: Callable[..., Any], scheduler: Any, request: Any) -> Any:
    supervisor, change = scheduler.mpk_supervisor, request.server_args
    if SWITCH not in change:
        return set_state(scheduler, request)
    enabled = bool(change[SWITCH])
    if enabled and supervisor.declined:  # An exception would stop the scheduler.
        return SetInternalStateReqOutput(updated=False)
    return SetInternalStateReqOutput(updated=supervisor.enable(enabled, change.get(IF_FLIPS)))
