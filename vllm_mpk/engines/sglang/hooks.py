"""Where the plugin joins SGLang's scheduler and its HTTP server."""

import logging
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from sglang.srt.managers.io_struct import SetInternalStateReq, SetInternalStateReqOutput
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from vllm_mpk.engines.sglang import support
from vllm_mpk.engines.sglang.paths import PathSelector
from vllm_mpk.runtime.decoder import naming_faults
from vllm_mpk.serving import flags
from vllm_mpk.serving.http import Flip, Status, make_router
from vllm_mpk.serving.supervisor import Supervisor

_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
_FRONT_END = "sglang.srt.managers.tokenizer_manager.TokenizerManager"
_SWITCH, _IF_FLIPS = "mpk_enabled", "mpk_if_flips"

logger = logging.getLogger("sglang.mpk")


def register_hooks(fallback: bool) -> None:
    """The status and the switch travel as SGLang's internal state, and so arrive between steps."""
    for target, hook in {
        f"{_SCHEDULER}.init_tp_model_worker": partial(_load_and_compile, fallback),
        f"{_SCHEDULER}.init_model_worker": _start_and_take_over,
        f"{_SCHEDULER}.run_event_loop": _run_naming_faults,
        f"{_SCHEDULER}.get_internal_state": _add_status,
        f"{_SCHEDULER}.set_internal_state": _set_switch,
        f"{_FRONT_END}.__init__": _add_routes,
        f"{_FRONT_END}.set_internal_state": _set_state_but_not_switch,
    }.items():
        HookRegistry.register(target, hook, HookType.AROUND)


def _load_and_compile(fallback: bool, load: Callable[[Any], None], scheduler: Any) -> None:
    refusal = None if fallback else partial(flags.refusal, engine="SGLang")
    supervisor = Supervisor("SGLang", logger, refusal)
    with supervisor.declining():
        support.require_supported_arguments()
    load(scheduler)
    scheduler.mpk = PathSelector(scheduler.tp_worker.model_runner, supervisor)


def _start_and_take_over(start: Callable[[Any], None], scheduler: Any) -> None:
    start(scheduler)
    scheduler.mpk.begin()


def _run_naming_faults(run: Callable[[Any], None], scheduler: Any) -> None:
    with naming_faults(scheduler.mpk.supervisor.decoder):
        run(scheduler)


def _add_status(get_state: Callable[..., Any], scheduler: Any, request: Any) -> Any:
    reply = get_state(scheduler, request)
    reply.internal_state["mpk"] = scheduler.mpk.status()
    return reply


def _set_switch(set_state: Callable[..., Any], scheduler: Any, request: Any) -> Any:
    supervisor, change = scheduler.mpk.supervisor, request.server_args
    if _SWITCH not in change:
        return set_state(scheduler, request)
    enabled = bool(change[_SWITCH])
    if enabled and supervisor.declined:  # An exception would stop the scheduler.
        return SetInternalStateReqOutput(updated=False)
    return SetInternalStateReqOutput(updated=supervisor.enable(enabled, change.get(_IF_FLIPS)))


async def _set_state_but_not_switch(
    set_state: Callable[..., Any], front_end: Any, request: Any
) -> list[bool]:
    """SGLang's own route would bypass the check of the origin, and the log."""
    return [False] if _SWITCH in request.server_args else await set_state(front_end, request)


def _add_routes(init: Callable[..., None], front_end: Any, *args: Any, **kwargs: Any) -> None:
    init(front_end, *args, **kwargs)
    if server := sys.modules.get("sglang.srt.entrypoints.http_server"):
        server.app.include_router(make_router(partial(_statuses, front_end), logger))


async def _statuses(front_end: Any, flip: Flip | None) -> list[Status]:
    if flip is None:
        states = await front_end.get_internal_state()
        return [{"engine": index, **state["mpk"]} for index, state in enumerate(states)]
    enabled, if_flips = flip.arguments(0)  # Data parallelism is declined, so one engine decides.
    request = SetInternalStateReq(server_args={_SWITCH: int(enabled), _IF_FLIPS: if_flips})
    front_end.auto_create_handle_loop()
    replies = await front_end.set_internal_state_communicator(request)
    statuses = zip(await _statuses(front_end, None), replies, strict=True)
    return [{**status, "accepted": reply.updated} for status, reply in statuses]
