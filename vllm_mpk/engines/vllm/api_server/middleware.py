"""The plugin's way into vLLM's API server. `--executor mpk` adds it to `--middleware`.

An endpoint plugin would need `VLLM_PLUGINS`, which also filters the operator's other plugins.
"""

import asyncio
from collections.abc import Awaitable
from functools import partial
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send
from vllm.logger import init_logger

from vllm_mpk.engines.vllm import releases
from vllm_mpk.serving.http import Flip, Status, make_router
from vllm_mpk.serving.metrics import Metrics
from vllm_mpk.serving.scrape import ExtendedPage

logger = init_logger("vllm.mpk")


class MpkMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._inner = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":  # As the app's own routes, they need its API key.
            app = scope["app"]
            _allow_merging_without_parsers(app.state)
            digest = getattr(app.state.args, "admin_key_digest", None)
            app.include_router(make_router(partial(_statuses, app), logger, digest))
        elif scope.get("method") == "GET" and scope["path"].rstrip("/").endswith("/metrics"):
            page = ExtendedPage(self._inner, partial(_metrics, scope["app"]), logger)
            return await page(scope, receive, send)
        await self._inner(scope, receive, send)


def _allow_merging_without_parsers(state: Any) -> None:
    if not (releases.is_tested() and getattr(state, "engine_client", None)):  # It has no bursts.
        return
    from vllm_mpk.engines.vllm.api_server.token_queue import TokenQueue

    config = state.engine_client.vllm_config
    TokenQueue.may_merge = not (
        state.args.tool_call_parser
        or config.structured_outputs_config.reasoning_parser
        or config.model_config.hf_config.model_type == "gpt_oss"  # It always has a parser.
    )


async def _statuses(app: Any, flip: Flip | None = None) -> list[Status]:
    client = app.state.engine_client

    def request(index: int) -> tuple[str, tuple[Any, ...]]:
        return ("mpk_enable", flip.arguments(index)) if flip else ("mpk_status", ())

    if client.vllm_config.parallel_config.data_parallel_size == 1:
        method, args = request(0)
        first_worker, *_ = await client.collective_rpc(method, args=args)
        return [{"engine": 0, **first_worker}]

    # The public `collective_rpc` would return the first data-parallel engine's reply alone.
    core = client.engine_core

    def call(index: int, engine: Any) -> Awaitable[list[Status]]:
        method, args = request(index)
        return core._call_utility_async("collective_rpc", method, None, args, None, engine=engine)

    calls = (call(index, engine) for index, engine in enumerate(core.core_engines))
    replies = zip(core.engine_ranks_managed, await asyncio.gather(*calls), strict=True)
    return [{"engine": rank, **workers[0]} for rank, workers in replies]


async def _metrics(app: Any) -> Metrics:
    return Metrics(app.state.engine_client.model_config.served_model_name, await _statuses(app))
