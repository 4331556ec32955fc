"""Keeps verified programs on disk, since compiling them would be most of a warm start."""

import functools
import hashlib
import inspect
import io
import logging
import pickle
import sys
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vllm_mpk import _C
from vllm_mpk.compiler.program import Program
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.ir.formats import WeightFormat
from vllm_mpk.ir.graph import Graph
from vllm_mpk.ops.body import Body
from vllm_mpk.runtime.cache import cache_folder, read_sealed, write_sealed
from vllm_mpk.targets.target import Target

Compiler = Callable[[Graph, int, Tuning, Target], list[Program]]
PACKAGE = Path(__file__).parents[1]
FEWEST_NODES = 100  # A smaller graph, of some five layers, compiles in a moment.
_FOLDERS = ("compiler", "ir", "ops", "targets")  # A program rests on these sources.

logger = logging.getLogger(__name__)


def stored_or_compiled(
    compiler: Compiler, graph: Graph, sms: int, tuning: Tuning, target: Target
) -> list[Program]:
    """A stored program has passed the verifiers of these very sources, and is not verified anew."""
    if len(graph.nodes) < FEWEST_NODES or not (key := _key(graph, sms, tuning, target)):
        return compiler(graph, sms, tuning, target)
    path = cache_folder() / "programs" / key
    if stored := read_sealed(path):
        try:
            return _load(stored)
        except Exception as error:  # A pickle can fail in almost any way.
            logger.warning("Ignoring the programs in %s: %r", path, error)
    programs = compiler(graph, sms, tuning, target)
    try:
        write_sealed(path, pickle.dumps(programs))
    except (OSError, AttributeError, pickle.PicklingError) as error:
        logger.warning("A restart will compile the programs again: %s", error)
    return programs


def _load(stored: bytes) -> list[Program]:
    programs = _ProgramUnpickler(io.BytesIO(stored)).load()
    if type(programs) is not list or {*map(type, programs)} != {Program}:
        raise TypeError("the file holds something else")
    return programs


class _ProgramUnpickler(pickle.Unpickler):
    """The folder may be shared, so a file can only name records and dtypes, and runs no code."""

    def find_class(self, module: str, name: str) -> Any:
        found = getattr(sys.modules.get(module), "__dict__", {}).get(name)  # Nothing is imported.
        if isinstance(found, torch.dtype):
            return found
        if isinstance(found, type):
            is_ours = found.__module__.startswith(tuple(f"vllm_mpk.{x}" for x in _FOLDERS))
            is_record = is_dataclass(found) or issubclass(found, tuple | Enum)
            if (is_ours and is_record) or issubclass(found, Body | WeightFormat):
                return found
        raise pickle.UnpicklingError(f"{module}.{name} is no part of a program")


class _GraphPickler(pickle.Pickler):
    """A program rests on its tensors' shapes and dtypes, and not on their values or device."""

    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, torch.Tensor):
            return f"{value.dtype}{list(value.shape)}"
        return "device" if isinstance(value, torch.device) else None


def _key(graph: Graph, *choices: Any) -> str | None:
    """A pickle leaves nothing out, so two inputs that differ never share a key."""
    pickled = io.BytesIO()
    try:
        # The nodes come first and follow their inputs, so the recursion stays shallow.
        _GraphPickler(pickled).dump([*(getattr(graph, x.name) for x in fields(graph)), *choices])
        own_files = {Path(inspect.getfile(kind)) for kind in {*map(type, graph.nodes)}}
        for path in sorted(own_files):  # An operator may come from another package.
            pickled.write(path.read_bytes())
    except (pickle.PicklingError, AttributeError, OSError, TypeError):
        return None
    return hashlib.sha256(_sources() + pickled.getvalue()).hexdigest()[:32]


@functools.cache
def _sources() -> bytes:
    digest = hashlib.sha256(f"{np.__version__}{torch.__version__}".encode())
    folders = (PACKAGE / name for name in _FOLDERS)
    for path in [Path(_C.__file__), *sorted(x for each in folders for x in each.rglob("*.py"))]:
        digest.update(path.read_bytes())
    return digest.digest()
