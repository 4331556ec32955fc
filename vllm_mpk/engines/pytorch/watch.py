"""Notices when anything that a model's forward pass can reach has changed."""

import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextvars import ContextVar
from functools import partial
from itertools import chain
from operator import attrgetter, is_
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from vllm_mpk.frontend.model_objects import ModelObjects, is_record, is_users, names_in, slots_of

# A hook may read a tensor this small as Python numbers, which the trace then holds as constants.
_SMALL_TENSOR = 64
_SCALARS = (bool, int, float, str, bytes, torch.dtype, torch.device)
_ABSENT = object()
# Every module has these tables. No forward pass depends on them, or they change with its hooks.
_IDLE_TABLES = (
    *("_backward_hooks", "_backward_pre_hooks", "_non_persistent_buffers_set"),
    *("_state_dict_hooks", "_state_dict_pre_hooks"),
    *("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
    *("_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs"),
    "_forward_hooks_always_called",
)


class Change(NamedTuple):
    path: str
    old: Any = None
    new: Any = None


class Watch:
    """Remembers a model's state. It ignores the weights' values, which the kernel reads in place.

    Every call of `generate` asks, so the usual answer comes from a few loops that run in C: they
    compare the identity of some 30,000 objects in a model of 36 layers.
    """

    def __init__(self, model: nn.Module) -> None:
        state = ModelObjects(model)
        self.has_users_code = state.has_users_code
        self._weights = set(map(id, chain(model.parameters(), model.buffers())))
        self._containers: dict[int, tuple[str, Any]] = {}
        self._variables: dict[Any, tuple[str, Callable[[], Any]]] = {}
        self._tensors: list[torch.Tensor] = []
        self._records: list[Any] = []
        self._paths = {key: path for key, (_, path) in state.objects.items()}
        idle = {id(vars(module).get(name)) for module in model.modules() for name in _IDLE_TABLES}
        for value, path in state.objects.values():
            if id(value) not in idle:
                self._add(value, path, state.names)
        self._before = self._read()
        self._prepare_the_fast_check()

    def changes(self) -> list[Change]:
        if self._is_identical():
            return []
        before, now = self._before, self._read()
        changes = [
            change
            for (path, old), (_, new) in zip(before, now, strict=True)
            for change in _differences(path, old, new)
        ]
        if not changes:  # Values were replaced by equal ones.
            self._before = now
            self._prepare_the_fast_check()
        return changes

    def _add(self, value: Any, path: str, names: set[str]) -> None:
        match value:
            case torch.Tensor() if _has_memory(value):
                self._tensors.append(value)
                if id(value) not in self._weights and value.numel() <= _SMALL_TENSOR:
                    self._variables[id(value)] = path, lambda: repr(value.tolist())
            case np.ndarray():
                self._variables[id(value)] = path, value.tobytes
            case dict() | list() | set() | deque():
                self._containers[id(value)] = path, value
            case CellType():
                self._variables[id(value)] = path, partial(_contents, value)
            case ContextVar():
                self._variables[id(value)] = path, partial(value.get, _ABSENT)
            case threading.local():
                self._variables[id(value)] = path, lambda: tuple(vars(value).values())
            case FunctionType():
                self._add_globals(value.__globals__, names_in(value.__code__))
                if is_users(value):
                    self._containers[id(vars(value))] = path, vars(value)
                    definition = attrgetter("__code__", "__defaults__", "__kwdefaults__")
                    self._variables[id(value)] = path, partial(definition, value)
            case ModuleType():
                self._add_globals(vars(value), names)
            case type():
                self._containers[id(value)] = value.__name__, vars(value)
        if is_record(value):
            self._records.append(value)
            if hasattr(value, "__dict__"):
                self._containers[id(vars(value))] = path, vars(value)
            for name in slots_of(value):
                read = partial(getattr, value, name, _ABSENT)
                self._variables[id(value), name] = f"{path}.{name}", read

    def _add_globals(self, scope: dict[str, Any], names: set[str]) -> None:
        for name in names & scope.keys():
            self._variables[id(scope), name] = name, partial(scope.get, name, _ABSENT)

    def _read(self) -> list[tuple[str, Any]]:
        """Returns each place's path and a copy of its contents."""
        tensors = zip(self._tensors, zip(*self._layouts(), strict=True), strict=True)
        return [
            *((path, _copy(container)) for path, container in self._containers.values()),
            *((path, (read(),)) for path, read in self._variables.values()),
            *((self._paths[id(x)], (layout,)) for x, layout in tensors),
            *((f"{self._paths[id(x)]}.__class__", (type(x),)) for x in self._records),
        ]

    def _layouts(self) -> list[list[Any]]:
        reads = torch.Tensor.data_ptr, torch.Tensor.size, torch.Tensor.stride, attrgetter("dtype")
        return [list(map(read, self._tensors)) for read in reads]

    def _prepare_the_fast_check(self) -> None:
        # It expects the very contents of `_before`, since another thread may have moved on.
        contents = iter([x for _, x in self._before])
        pairs = [(live, next(contents)) for _, live in self._containers.values()]
        values = [next(contents)[0] for _ in self._variables]
        layouts = [next(contents)[0] for _ in self._tensors]
        self._expected = _Expected(
            empty=[live for live, copy in pairs if not copy],
            views=[view for live, copy in pairs if copy for view in _views(live)],
            lengths=[len(view) for _, copy in pairs if copy for view in _views(copy)],
            items=[item for _, copy in pairs for view in _views(copy) for item in view],
            values=values,
            layouts=list(map(list, zip(*layouts, strict=True))),
            types=[kind for (kind,) in contents],
        )

    def _is_identical(self) -> bool:
        expected = self._expected
        values = [read() for _, read in self._variables.values()]
        return (
            not any(expected.empty)
            and list(map(len, expected.views)) == expected.lengths
            and all(map(is_, chain.from_iterable(expected.views), expected.items))
            and all(map(_is_same, values, expected.values))
            and self._layouts() == expected.layouts
            and list(map(type, self._records)) == expected.types
        )


class _Expected(NamedTuple):
    empty: list[Any]  # Most containers are tables of hooks, with none in them.
    views: list[Any]  # These are live views of the other containers.
    lengths: list[int]
    items: list[Any]
    values: list[Any]
    layouts: list[list[Any]]
    types: list[type]


def _has_memory(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return is_plain and tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _copy(container: Any) -> dict[Any, Any] | list[Any]:
    return dict(container.items()) if isinstance(container, Mapping) else list(container)


def _views(container: Any) -> tuple[Collection[Any], ...]:
    return (
        (container.keys(), container.values()) if isinstance(container, Mapping) else (container,)
    )


def _is_same(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if isinstance(old, tuple):
        return len(old) == len(new) and all(map(_is_same, old, new))
    return isinstance(old, _SCALARS) and old == new


def _differences(path: str, old: Any, new: Any) -> Iterator[Change]:
    if isinstance(old, dict):
        for key in old | new:
            before, after = old.get(key, _ABSENT), new.get(key, _ABSENT)
            if not _is_same(before, after):
                yield Change(f"{path}.{key}" if isinstance(key, str) else path, before, after)
        if old.keys() == new.keys() and list(old) != list(new):  # Hooks run in this order.
            yield Change(path)
    elif len(old) != len(new):
        yield Change(path)
    else:
        yield from (Change(path, *x) for x in zip(old, new, strict=True) if not _is_same(*x))
