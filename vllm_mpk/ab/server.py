"""One server's model list, status and switch."""

import asyncio
import json
from typing import Any

import aiohttp

from vllm_mpk.ab.address import Address
from vllm_mpk.ab.errors import CannotRunError

Status = dict[str, Any]
NETWORK_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, TimeoutError)
_WHAT_IS_IT = "Is it vLLM or SGLang?"
_CONTROL_TIMEOUT = aiohttp.ClientTimeout(total=60, sock_connect=10)


def open_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # vLLM closes an idle connection after 5 s, and a request that raced with it would fail.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=600),
    )


class Server:
    def __init__(self, session: aiohttp.ClientSession, address: Address) -> None:
        self.session, self.address, self.url = session, address, address.url
        self._flipping = asyncio.Lock()

    async def model(self, wanted: str | None) -> str:
        match await self._call("GET", "/v1/models"):
            case {"data": [{"id": str(first)}, *_] as models}:
                names = [model.get("id") for model in models]
            case _:
                raise CannotRunError(f"{self.url} lists no models at /v1/models. {_WHAT_IS_IT}")
        if wanted and wanted not in names:
            served = self.address.quote(", ".join(map(str, names)))
            raise CannotRunError(f"{self.url} does not serve {wanted}. It serves {served}.")
        return wanted or first

    async def status(self) -> Status | None:
        """None without the plugin. Reading it waits for the GPU, so it is never read under load."""
        return await self._call("GET", "/v1/mpk/status")

    async def enable(self, enabled: bool) -> Status:
        # A flip that was abandoned in flight could land after the one that restores the switch.
        return await asyncio.shield(self._enable(enabled))

    async def _enable(self, enabled: bool) -> Status:
        async with self._flipping:
            status = await self._call("POST", "/v1/mpk/enable", {"enabled": enabled})
        if not status or status["enabled"] != enabled:
            raise CannotRunError(f"{self.url} did not flip its switch")
        return status

    async def _call(self, method: str, path: str, body: Any = None) -> Any:
        """The JSON of the answer, or None for a 404."""
        try:
            async with self.session.request(
                method,
                self.url + path,
                json=body,
                headers=self.address.headers,
                timeout=_CONTROL_TIMEOUT,
            ) as response:
                if response.status == 404:
                    return None
                if response.status == 401:
                    problem = "refused the credentials" if self.address.headers else "needs a key"
                    advice = "Set OPENAI_API_KEY or --api-key."
                    raise CannotRunError(f"{self.url} {problem} (HTTP 401). {advice}")
                if not response.ok:
                    raise CannotRunError(f"{self.url}{path} gave {await self.refusal(response)}")
                return json.loads(await response.read())
        except NETWORK_ERRORS as error:
            raise CannotRunError(f"cannot reach {self.url}: {self.explain(error)}") from None
        except ValueError:
            raise CannotRunError(
                f"{self.url}{path} did not answer in JSON. {_WHAT_IS_IT}"
            ) from None

    async def refusal(self, response: aiohttp.ClientResponse) -> str:
        text = await response.text(errors="replace")
        try:
            text = json.loads(text)["error"]["message"]
        except (ValueError, LookupError, TypeError):
            text = text or response.reason or ""  # a proxy's page, perhaps
        return f"HTTP {response.status}: {self.address.quote(text)}"

    def explain(self, error: Exception) -> str:
        return self.address.quote(error) or type(error).__name__
