"""A server's URL and credentials, kept apart so that only the URL is ever shown."""

import json
from base64 import b64encode
from dataclasses import dataclass, field
from urllib.parse import quote, unquote, urlsplit

from vllm_mpk.ab.errors import CannotRunError


@dataclass(frozen=True)
class Address:
    url: str  # without credentials or /v1
    headers: dict[str, str] = field(repr=False)
    secrets: frozenset[str] = field(repr=False)

    @classmethod
    def parse(cls, text: str, key: str | None) -> "Address":
        """No error quotes `text`, since a URL that does not parse can still hold a password."""
        try:
            parts = urlsplit(text.strip() if "://" in text else f"http://{text.strip()}")
            is_http = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_http = False
        if not is_http or parts.query or parts.fragment or "@" in parts.path:
            raise CannotRunError("--url must look like http://HOST:PORT")
        key = (key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise CannotRunError("the API key has a character that an HTTP header cannot carry")

        login, _, host = parts.netloc.rpartition("@")
        password = parts.password or parts.username or ""  # a lone name is a token
        pair = unquote(f"{parts.username}:{parts.password or ''}") if login else ""
        basic = b64encode(pair.encode()).decode()
        authorization = f"Bearer {key}" if key else basic and f"Basic {basic}"
        return cls(
            url=f"{parts.scheme}://{host}{parts.path.rstrip('/').removesuffix('/v1')}",
            headers={"Authorization": authorization} if authorization else {},
            secrets=frozenset(
                spelling
                for secret in (key, password, unquote(password), basic)
                for spelling in (secret, quote(secret, safe=""), json.dumps(secret)[1:-1])
                if secret
            ),
        )

    def redact(self, text: str) -> str:
        for secret in sorted(self.secrets, key=len, reverse=True):
            text = text.replace(secret, "***")
        return text

    def quote(self, text: object) -> str:
        """A server's words, made safe for one line of a terminal or a report."""
        # Redacted first: a cut could leave half a secret, which would no longer match.
        printable = "".join(c if c.isprintable() else " " for c in self.redact(str(text)))
        return " ".join(printable.split())[:300]
