"""The client of one server: its address and credentials, its models, its status and its switch."""

import json
import os
from argparse import Namespace
from base64 import b64encode
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import aiohttp

from vllm_mpk.ab.errors import CannotRunError, ForbiddenError, SwitchFlippedError
from vllm_mpk.serving import admin_key

Status = dict[str, Any]
KEY_VARIABLE = "VLLM_API_KEY"  # OPENAI_API_KEY often holds a real OpenAI key, so it is never read.
NETWORK_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, TimeoutError)
_WHAT_IS_IT = "Is it vLLM or SGLang?"
_CONTROL_TIMEOUT = aiohttp.ClientTimeout(total=60, sock_connect=10)


@dataclass(frozen=True)
class Address:
    """The credentials are kept apart from the URL, so that only the URL is ever shown."""

    url: str  # This has neither credentials nor /v1.
    headers: dict[str, str] = field(repr=False)
    admin_headers: dict[str, str] = field(repr=False)  # Only a flip carries these.
    secrets: frozenset[str] = field(repr=False)

    @classmethod
    def of(cls, text: str, flags: Namespace) -> "Address":
        """Takes each key from its flag, or else from its variable."""
        key, admin = flags.api_key, getattr(flags, "admin_key", "")
        return cls.parse(
            text,
            os.environ.get(KEY_VARIABLE) if key is None else key,
            os.environ.get(admin_key.VARIABLE) if admin is None else admin,
        )

    @classmethod
    def parse(cls, text: str, key: str | None, admin: str | None = None) -> "Address":
        """No error quotes `text`, since a URL that does not parse can still hold a password."""
        try:
            parts = urlsplit(text.strip() if "://" in text else f"http://{text.strip()}")
            is_http = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_http = False
        if not is_http or parts.query or parts.fragment or "@" in parts.path:
            raise CannotRunError("--url must look like http://HOST:PORT")
        key, admin = (key or "").strip(), (admin or "").strip()
        for name, value in {"API key": key, "admin key": admin}.items():
            if not (value.isascii() and value.isprintable()):
                raise CannotRunError(f"the {name} has a character that an HTTP header cannot carry")

        login, _, host = parts.netloc.rpartition("@")
        password = parts.password or parts.username or ""  # A lone name is a token.
        pair = unquote(f"{parts.username}:{parts.password or ''}") if login else ""
        basic = b64encode(pair.encode()).decode()
        authorization = f"Bearer {key}" if key else basic and f"Basic {basic}"
        return cls(
            url=f"{parts.scheme}://{host}{parts.path.rstrip('/').removesuffix('/v1')}",
            headers={"Authorization": authorization} if authorization else {},
            admin_headers={admin_key.HEADER: admin} if admin else {},
            secrets=frozenset(
                spelling
                for secret in (key, admin, password, unquote(password), basic)
                for spelling in (secret, quote(secret, safe=""), json.dumps(secret)[1:-1])
                if secret
            ),
        )

    def redact(self, text: str) -> str:
        for secret in sorted(self.secrets, key=len, reverse=True):
            text = text.replace(secret, "***")
        return text

    def quote(self, text: object) -> str:
        """Makes a server's words safe for one line of a terminal or a report."""
        # Redaction comes first, because a cut could leave half a secret, which would not match.
        printable = "".join(c if c.isprintable() else " " for c in self.redact(str(text)))
        return " ".join(printable.split())[:300]


@dataclass(frozen=True)
class Models:
    default: str
    selectable: tuple[str, ...]  # A request may name one of these, such as a LoRA adapter.

    def choose(self, named: object) -> str:
        return str(named) if named in self.selectable else self.default


def open_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # vLLM closes an idle connection after 5 s, and a request that raced with it would fail.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(sock_connect=10),  # The experiment watches for stalls.
        read_bufsize=2**23,  # One line of a stream can hold a whole prompt's log-probabilities.
    )


class Server:
    def __init__(self, session: aiohttp.ClientSession, address: Address) -> None:
        self.session, self.address, self.url = session, address, address.url

    async def models(self, wanted: str | None) -> Models:
        match await self._call("GET", "/v1/models"):
            case {"data": [{"id": str(first)}, *_] as models}:
                names = [model.get("id") for model in models]
            case _:
                raise CannotRunError(f"{self.url} lists no models at /v1/models. {_WHAT_IS_IT}")
        if wanted and wanted not in names:
            served = self.address.quote(", ".join(map(str, names)))
            raise CannotRunError(f"{self.url} does not serve {wanted}. It serves {served}.")
        return Models(wanted, ()) if wanted else Models(first, tuple(names))

    async def status(self) -> Status | None:
        """Returns None without the plugin. It waits for the GPU, so it is never read under load."""
        return await self._call("GET", "/v1/mpk/status")

    async def flip(self, enabled: bool, if_flips: list[int] | None = None) -> Status:
        body = {"enabled": enabled} | ({} if if_flips is None else {"if_flips": if_flips})
        if not (status := await self._call("POST", "/v1/mpk/enable", body)):
            raise CannotRunError(f"{self.url} has no megakernel switch to flip")
        return status

    async def _call(self, method: str, path: str, body: Any = None) -> Any:
        """Returns the JSON of the answer, or None for a 404."""
        admin = self.address.admin_headers if body else {}
        try:
            async with self.session.request(
                method,
                self.url + path,
                json=body,
                headers=self.address.headers | admin,
                allow_redirects=not admin,  # aiohttp would take this header to another host.
                timeout=_CONTROL_TIMEOUT,
            ) as response:
                if response.status == HTTPStatus.NOT_FOUND:
                    return None
                if response.status == HTTPStatus.CONFLICT:
                    match json.loads(await response.read()):
                        case {"accepted": list(accepted)}:
                            raise SwitchFlippedError(self.url, accepted)
                if response.status == HTTPStatus.UNAUTHORIZED:
                    problem = "refused the credentials" if self.address.headers else "needs a key"
                    advice = f"Set {KEY_VARIABLE} or --api-key."
                    raise CannotRunError(f"{self.url} {problem} (HTTP 401). {advice}")
                if response.status >= HTTPStatus.MULTIPLE_CHOICES:
                    is_forbidden = response.status == HTTPStatus.FORBIDDEN
                    kind = ForbiddenError if is_forbidden else CannotRunError
                    raise kind(f"{self.url}{path} gave {await self.refusal(response)}")
                return json.loads(await response.read())
        except NETWORK_ERRORS as error:
            raise CannotRunError(f"cannot reach {self.url}: {self.explain(error)}") from None
        except (ValueError, RecursionError):
            raise CannotRunError(
                f"{self.url}{path} did not answer in JSON. {_WHAT_IS_IT}"
            ) from None

    async def refusal(self, response: aiohttp.ClientResponse) -> str:
        text = await response.text(errors="replace")
        try:
            text = json.loads(text)["error"]["message"]
        except (ValueError, LookupError, TypeError, RecursionError):
            text = text or response.reason or ""  # This may be a proxy's page.
        return f"HTTP {response.status}: {self.address.quote(text)}"

    def explain(self, error: Exception) -> str:
        return self.address.quote(error) or type(error).__name__
