"""The files under --out."""

import json
import os
import tempfile
from pathlib import Path

from vllm_mpk.ab.errors import CannotRunError
from vllm_mpk.ab.findings import Report
from vllm_mpk.ab.page import render

_JSON, _HTML = "report.json", "report.html"


def prepare(folder: Path) -> None:
    """Fails now, and not after minutes of load."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise CannotRunError(f"cannot use {folder} as a folder: {error.strerror}") from None
    for path in (folder / _JSON, folder / _HTML):
        if path.is_dir() or (path.exists() and not os.access(path, os.W_OK)):
            raise CannotRunError(f"cannot replace {path}")


def write(report: Report, folder: Path) -> None:
    try:
        (folder / _JSON).write_text(json.dumps(report, indent=2, allow_nan=False) + "\n")
        # JSON can carry half of a surrogate pair, which UTF-8 cannot.
        (folder / _HTML).write_text(render(report), encoding="utf-8", errors="replace")
    except OSError as error:
        raise CannotRunError(f"cannot write to {folder}: {error.strerror}") from None
