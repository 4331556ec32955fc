"""Where the plugin joins SGLang's HTTP server, with its routes and its metrics."""

import asyncio
import logging
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from sglang.srt.managers.io_struct import SetInternalStateReq
from sglang.srt.runtime_context import get_serving

from vllm_mpk.engines.sglang.hooks import IF_FLIPS, SWITCH
from vllm_mpk.serving.http import Flip, Status, make_router
from vllm_mpk.serving.metrics import Metrics
from vllm_mpk.serving.scrape import ExtendedPage

_FRONT_END = "sglang.srt.managers.tokenizer_manager.TokenizerManager"
_HTTP_SERVER = "sglang.srt.entrypoints.http_server"

logger = logging.getLogger("sglang.mpk")


def hooks(admin_digest: bytes | None) -> dict[str, Callable[..., Any]]:
    return {
        f"{_FRONT_END}.__init__": partial(_add_routes, admin_digest),
        f"{_FRONT_END}.set_internal_state": _set_state_but_not_switch,
        "sglang.srt.entrypoints.server_utils.add_prometheus_middleware": _add_metrics,
    }


def _add_routes(
    admin_digest: bytes | None, init: Callable[..., None], front_end: Any, *args: Any, **kwargs: Any
) -> None:
    init(front_end, *args, **kwargs)
    if server := sys.modules.get(_HTTP_SERVER):
        server.app.include_router(make_router(partial(_statuses, front_end), logger, admin_digest))


async def _set_state_but_not_switch(
    set_state: Callable[..., Any], front_end: Any, request: Any
) -> list[bool]:
    """SGLang's own route would bypass the admin key, the check of the origin, and the log."""
    return [False] if SWITCH in request.server_args else await set_state(front_end, request)


def _add_metrics(add_page: Callable[[Any], Any], app: Any) -> Any:
    renderer = add_page(app)
    page = app.routes[-1]
    page.app = ExtendedPage(page.app, _metrics, logger)
    return renderer


async def _metrics() -> Metrics:
    front_end = sys.modules[_HTTP_SERVER].get_global_state().tokenizer_manager
    # A scrape may give up. The scheduler's late reply must still find the call that it answers.
    statuses = await asyncio.shield(_statuses(front_end, None))
    return Metrics(get_serving().served_model_name, statuses)


async def _statuses(front_end: Any, flip: Flip | None) -> list[Status]:
    if flip is None:
        states = await front_end.get_internal_state()
        return [{"engine": index, **state["mpk"]} for index, state in enumerate(states)]
    enabled, if_flips = flip.arguments(0)  # Data parallelism is declined, so one engine decides.
    request = SetInternalStateReq(server_args={SWITCH: int(enabled), IF_FLIPS: if_flips})
    front_end.auto_create_handle_loop()
    replies = await front_end.set_internal_state_communicator(request)
    statuses = zip(await _statuses(front_end, None), replies, strict=True)
    return [{**status, "accepted": reply.updated} for status, reply in statuses]
