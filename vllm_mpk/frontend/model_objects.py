"""The Python objects that a model's forward pass can reach, and a copy of them to trace.

Besides modules and their config, these are hooks, replaced methods, and whatever those close over
or name as a global. An attribute is followed only if some code that was reached names it, so a hook
that is a method of a trainer does not bring in the trainer's data set.
"""

import copy
import sys
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import PreTrainedConfig

ModuleT = TypeVar("ModuleT", bound=nn.Module)

# The globals and objects of these packages are not part of a model, apart from its modules.
_LIBRARIES = {"torch", "transformers", "numpy", "vllm_mpk", *sys.stdlib_module_names}
_PLAIN_DATA = {"types", "argparse", "collections", "weakref", "_weakrefset"}
_ATOMS = {type(None), bool, int, float, str, bytes, torch.dtype, torch.device}
# Python calls these methods without naming them.
_IMPLICIT = (
    *("__call__", "__getattr__", "__getitem__", "__setitem__", "__contains__", "__iter__"),
    *("__len__", "__bool__", "__enter__", "__exit__"),
)
_CALL: Any = nn.Module._call_impl  # The global hooks are among this function's globals.


def is_library(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _LIBRARIES


def is_users(function: FunctionType) -> bool:
    return not is_library(function.__globals__.get("__name__"))


def is_record(value: Any) -> bool:
    """Says whether the object's attributes can be part of a model's state."""
    if isinstance(value, nn.Module | PreTrainedConfig):
        return True
    home = type(value).__module__
    return not isinstance(value, type | ModuleType) and (
        home in _PLAIN_DATA or not is_library(home)
    )


def names_in(code: CodeType) -> set[str]:
    """Returns the names that the code uses. Its strings count too, because of `getattr`."""
    names = {*code.co_names, *(x for x in code.co_consts if isinstance(x, str))}
    return names.union(*(names_in(x) for x in code.co_consts if isinstance(x, CodeType)))


class ModelObjects:
    """`objects` maps the id of each object that was reached to the object and a path to it."""

    def __init__(self, model: nn.Module) -> None:
        self.objects: dict[int, tuple[Any, str]] = {}
        self.names: set[str] = set(_IMPLICIT)
        self._unnamed = defaultdict[str, list[tuple[Any, str]]](list)
        # PyTorch's functions are roots too, because users patch them.
        roots = (model, "model"), *((x, x.__name__) for x in (_CALL, torch, nn.functional))
        self._queue = deque[tuple[Any, str]](roots)
        while self._queue:
            value, path = self._queue.popleft()
            if type(value) not in _ATOMS and id(value) not in self.objects:
                self.objects[id(value)] = value, path
                self._queue.extend(self._parts(value, path))

    @property
    def has_users_code(self) -> bool:
        return any(isinstance(x, FunctionType) and is_users(x) for x, _ in self.objects.values())

    def _parts(self, value: Any, path: str) -> Iterator[tuple[Any, str]]:
        # Tables are read in one step each, since another thread may be changing them.
        match value:
            case torch.Tensor():
                return
            case dict():
                for key, item in list(dict.items(value)):
                    yield key, path
                    yield item, f"{path}.{key}" if type(key) in (str, int) else path
            case list() | tuple() | set() | frozenset() | deque():
                yield from ((item, path) for item in list(value))
            case FunctionType():
                yield from self._function_parts(value)
            case CellType():
                with suppress(ValueError):  # The variable is not assigned yet.
                    yield value.cell_contents, path
            case MethodType():
                yield from ((value.__func__, path), (value.__self__, path))
            case partial():
                yield from ((x, path) for x in (value.func, value.args, value.keywords))
            case property():
                yield value.fget, path
            case staticmethod() | classmethod():
                yield value.__func__, path
            case weakref.ref():
                yield value(), path
            case type():
                yield from ((x, x.__name__) for x in value.__bases__)
                yield from self._attributes(value, value.__name__)
            case ModuleType() if not is_library(value.__name__):
                yield from self._attributes(value, value.__name__)
        if is_record(value):
            yield type(value), path
            yield from self._attributes(value, path)

    def _function_parts(self, function: FunctionType) -> Iterator[tuple[Any, str]]:
        code, scope = function.__code__, function.__globals__
        names = names_in(code)
        for name in names - self.names:
            yield from self._unnamed.pop(name, ())
        self.names |= names
        yield from zip(function.__closure__ or (), code.co_freevars, strict=True)
        yield from ((x, code.co_name) for x in (function.__defaults__, function.__kwdefaults__))
        yield from self._attributes(function, code.co_name)
        for name in sorted(names & scope.keys()):
            value = scope[name]
            is_helper = isinstance(value, FunctionType) and value.__globals__ is scope
            if is_helper or _owns_globals(function):
                yield value, name

    def _attributes(self, owner: Any, path: str) -> Iterator[tuple[Any, str]]:
        attributes = dict(getattr(owner, "__dict__", {}))
        if getattr(type(owner), "__slots__", None):
            attributes |= slots_of(owner)
        for name, value in attributes.items():
            if type(value) in _ATOMS:
                continue
            is_registry = name in ("_modules", "_parameters", "_buffers")
            part = value, path if is_registry else f"{path}.{name}"
            if name in self.names or is_registry or _is_always_followed(owner, value):
                yield part
            else:
                self._unnamed[name].append(part)


def slots_of(owner: Any) -> dict[str, Any]:
    names = (x for kind in type(owner).__mro__ for x in vars(kind).get("__slots__", ()))
    return {x: getattr(owner, x, None) for x in names if not x.startswith("__")}


def _is_always_followed(owner: Any, value: Any) -> bool:
    """Models compute the names of their tensors and sub-configs, so no code shows them."""
    return isinstance(owner, nn.Module | PreTrainedConfig) and isinstance(
        value, torch.Tensor | PreTrainedConfig
    )


def _owns_globals(function: FunctionType) -> bool:
    return is_users(function) or function.__code__ is _CALL.__code__


def structural_copy(model: ModuleT) -> ModuleT:
    """Copies the model's state, but shares its tensors.

    Hooks are copied with their variables. They therefore know the copy's modules as they know the
    model's, and what they record does not reach their owners.
    """
    return _Copier(ModelObjects(model)).copy(model)


class _Copier:
    """Each copy is remembered before it is filled, because objects refer to each other."""

    def __init__(self, state: ModelObjects) -> None:
        self._objects = state.objects
        self._copies: dict[int, Any] = {}
        hooks = nn.modules.module
        self._has_global_hooks = bool(
            hooks._global_forward_hooks or hooks._global_forward_pre_hooks
        )

    def copy(self, value: Any) -> Any:
        if type(value) is int and value in self._objects:  # It is the id of an object.
            return id(self.copy(self._objects[value][0]))
        if id(value) not in self._objects:
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = self._build(value)
        return self._copies[id(value)]

    def _build(self, value: Any) -> Any:
        kind = type(value)
        if kind in (dict, OrderedDict, defaultdict):
            clone = self._remember(value, copy.copy(value) if kind is defaultdict else kind())
            clone.clear()
            clone.update([(self.copy(key), self.copy(x)) for key, x in list(value.items())])
        elif kind in (list, deque):
            clone = self._remember(value, [] if kind is list else deque(maxlen=value.maxlen))
            clone.extend([self.copy(x) for x in list(value)])
        elif kind in (tuple, set, frozenset):
            clone = kind(map(self.copy, list(value)))
        elif kind is FunctionType:
            clone = self._function(value)
        elif kind is MethodType:
            clone = MethodType(self.copy(value.__func__), self.copy(value.__self__))
        elif kind is partial:
            clone = partial(self.copy(value.func), *self.copy(value.args))
            clone.keywords.update(self.copy(value.keywords))
        elif kind is weakref.ref and value() is not None:
            clone = weakref.ref(self.copy(value()))
        else:
            clone = self._record(value) if is_record(value) else value
        return clone

    def _record(self, value: Any) -> Any:
        kind = type(value)
        if not hasattr(value, "__dict__") or hasattr(kind, "__del__") or slots_of(value):
            return value  # A copy would be incomplete, or would release what it shares.
        try:
            clone = SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
        except TypeError:  # Its base class is written in C.
            return value
        self._remember(value, clone)
        vars(clone).update({name: self.copy(x) for name, x in dict(vars(value)).items()})
        if self._has_global_hooks and isinstance(clone, nn.Module):
            vars(clone)["_call_impl"] = MethodType(self.copy(_CALL), clone)
        return clone

    def _function(self, function: FunctionType) -> FunctionType:
        # Functions that share a variable share its copy.
        scope, cells = function.__globals__, function.__closure__ or ()
        if _owns_globals(function):
            scope = self._copies.setdefault(id(scope), dict(scope))
        new_cells = tuple(self._copies.setdefault(id(x), CellType()) for x in cells)
        clone = self._remember(function, FunctionType(function.__code__, scope, closure=new_cells))

        for cell, new_cell in zip(cells, new_cells, strict=True):
            with suppress(ValueError):
                new_cell.cell_contents = self.copy(cell.cell_contents)
        if _owns_globals(function):
            for name in names_in(function.__code__) & scope.keys():
                scope[name] = self.copy(function.__globals__[name])
        clone.__defaults__ = self.copy(function.__defaults__)
        clone.__kwdefaults__ = self.copy(function.__kwdefaults__)
        vars(clone).update({name: self.copy(x) for name, x in vars(function).items()})
        return clone

    def _remember(self, value: Any, clone: Any) -> Any:
        self._copies[id(value)] = clone
        return clone
