"""Adds the plugin's metrics to the page that an engine serves to Prometheus."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from http import HTTPStatus
from logging import Logger

from prometheus_client import generate_latest
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vllm_mpk.serving.metrics import Metrics

SCRAPE_SECONDS = 3  # Prometheus usually gives up after 10.


@dataclass
class ExtendedPage:
    """Appends to the page, since a registry that several processes share takes no collector."""

    page: ASGIApp
    metrics: Callable[[], Awaitable[Metrics]]
    logger: Logger

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        accepted = MutableHeaders(scope=scope)
        del accepted["accept"], accepted["accept-encoding"]  # Only plain text can be appended to.
        ours = b""

        async def send_with_ours(message: Message) -> None:
            nonlocal ours
            if message["type"] == "http.response.start":
                # ASGI asks for names in lower case, but SGLang's page has capitals.
                message["headers"] = [(name.lower(), x) for name, x in message["headers"]]
                headers = MutableHeaders(scope=message)
                is_text = headers.get("content-type", "").startswith("text/plain; version=")
                if message["status"] == HTTPStatus.OK and is_text:
                    ours = await self._text()
                    del headers["content-length"]
            elif not message.get("more_body"):
                message = {**message, "body": message.get("body", b"") + ours}
            await send(message)

        await self.page(scope, receive, send_with_ours)

    async def _text(self) -> bytes:
        """An engine's own metrics matter most when it is stuck or dead, so they do not wait."""
        try:
            metrics = await asyncio.wait_for(self.metrics(), SCRAPE_SECONDS)
        except Exception as error:
            self.logger.warning("The vllm:mpk_* metrics are left out of this scrape: %r", error)
            return b""
        return generate_latest(metrics)
