"""The folder that holds compiled kernels and stored tunings. It has no locks to go stale."""

import hashlib
import os
import tempfile
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    folder = os.environ.get("MPK_CACHE_DIR") or "~/.cache/vllm-mpk"
    return Path(os.path.expanduser(folder))  # noqa: PTH111 (pathlib raises for a user with no home)


def write_atomically(path: Path, content: bytes) -> None:
    """A concurrent start sees all of it or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        (draft := Path(folder) / path.name).write_bytes(content)
        draft.chmod(0o644)  # an image is built by one user and run by another
        draft.replace(path)


def write_sealed(path: Path, content: bytes) -> None:
    write_atomically(path, content + hashlib.sha256(content).digest())


def read_sealed(path: Path) -> bytes | None:
    """None if the file is missing, or is not whole and as it was written."""
    try:
        sealed = path.read_bytes()
    except OSError:
        return None
    content, digest = sealed[:-_DIGEST_BYTES], sealed[-_DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == digest else None
