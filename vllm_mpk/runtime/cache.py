"""The folder that holds kernels, programs, tunings and timings. It has no locks to go stale."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    folder = os.environ.get("MPK_CACHE_DIR") or "~/.cache/vllm-mpk"
    return Path(os.path.expanduser(folder))  # noqa: PTH111 (pathlib raises for a user with no home)


def write_atomically(path: Path, content: bytes) -> None:
    """A concurrent start sees all of the file or none of it."""
    with _draft(path, content) as draft:
        draft.replace(path)


def write_unless_present(path: Path, content: bytes) -> None:
    """Of several concurrent writers, exactly one succeeds."""
    with _draft(path, content) as draft, suppress(FileExistsError):
        path.hardlink_to(draft)


@contextmanager
def _draft(path: Path, content: bytes) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        (draft := Path(folder) / path.name).write_bytes(content)
        draft.chmod(0o644)  # An image is built by one user and run by another.
        yield draft


def write_sealed(path: Path, content: bytes) -> None:
    write_atomically(path, content + hashlib.sha256(content).digest())


def read_sealed(path: Path) -> bytes | None:
    """Returns None if the file is missing, or is not whole and as it was written."""
    try:
        sealed = path.read_bytes()
    except OSError:
        return None
    content, digest = sealed[:-_DIGEST_BYTES], sealed[-_DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == digest else None
