"""The plugin's way into vLLM's API server. `--executor mpk` adds it to `--middleware`.

An endpoint plugin would need `VLLM_PLUGINS`, which also filters the operator's other plugins.
"""

import asyncio
from collections.abc import Awaitable
from functools import partial
from http import HTTPStatus
from typing import Any

from prometheus_client import generate_latest
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm.logger import init_logger

from vllm_mpk.engines.vllm import releases
from vllm_mpk.serving.http import Flip, Status, make_router
from vllm_mpk.serving.metrics import Metrics

SCRAPE_SECONDS = 3  # Prometheus usually gives up after 10.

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
            return await self._scrape(scope, receive, send)
        await self._inner(scope, receive, send)

    async def _scrape(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Appends to vLLM's page: with several API servers, its registry takes no collector."""
        accepted = MutableHeaders(scope=scope)
        del accepted["accept"], accepted["accept-encoding"]  # Only plain text can be appended to.
        ours = b""

        async def send_with_ours(message: Message) -> None:
            nonlocal ours
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                is_text = headers.get("content-type", "").startswith("text/plain; version=")
                if message["status"] == HTTPStatus.OK and is_text:
                    ours = await _metrics(scope["app"])
                    del headers["content-length"]
            elif not message.get("more_body"):
                message = {**message, "body": message.get("body", b"") + ours}
            await send(message)

        await self._inner(scope, receive, send_with_ours)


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


async def _metrics(app: Any) -> bytes:
    """vLLM's own metrics matter most when an engine is stuck or dead, so they never wait for it."""
    try:
        engines = await asyncio.wait_for(_statuses(app), SCRAPE_SECONDS)
    except Exception as error:
        logger.warning("The vllm:mpk_* metrics are left out of this scrape: %r", error)
        return b""
    model = app.state.engine_client.model_config.served_model_name
    return generate_latest(Metrics(model, engines))
