"""The key that a server may ask of those who flip its switch. Clients import this too."""

import hashlib
import hmac

HEADER = "X-MPK-Admin-Key"  # `Authorization` carries the server's API key.
VARIABLE = "MPK_ADMIN_KEY"


def digest_of(key: str) -> bytes:
    """A server keeps only this, so nothing that prints its arguments can reveal the key."""
    if not (key := key.strip()) or not (key.isascii() and key.isprintable()):
        raise ValueError(
            f"the admin key (--mpk-admin-key or {VARIABLE}) must be printable ASCII, and not empty"
        )
    return hashlib.sha256(key.encode()).digest()


def matches(key: str, digest: bytes) -> bool:
    try:
        return hmac.compare_digest(digest_of(key), digest)
    except ValueError:
        return False
