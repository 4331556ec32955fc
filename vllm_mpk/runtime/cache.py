"""The folder that holds compiled kernels and stored tunings."""

import os
import tempfile
from pathlib import Path


def cache_folder() -> Path:
    return Path(os.environ.get("MPK_CACHE_DIR") or "~/.cache/vllm-mpk").expanduser()


def write_atomically(path: Path, content: bytes) -> None:
    """A concurrent start sees all of it or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
        draft.write(content)
        os.fchmod(draft.fileno(), 0o644)  # an image is built by one user and run by another
    Path(draft.name).replace(path)
