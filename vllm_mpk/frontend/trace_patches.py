"""Makes an engine's modules use their plain PyTorch form, for as long as a trace lasts."""

from collections.abc import Callable, MutableMapping
from contextlib import ExitStack
from functools import partial
from typing import Any


class TracePatches(ExitStack):
    """Undoes its replacements on exit, the last one first."""

    def replace_attribute(self, owner: Any, name: str, value: Any) -> None:
        """Replaces an attribute of an object, a class or a Python module."""
        if not isinstance(owner, type):
            # This bypasses `nn.Module.__setattr__`, which would register or reject the value.
            return self.replace(vars(owner), name, value)
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, value)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Sends calls of an object's method to `wrapper`, which gets that method first."""
        self.replace_attribute(owner, name, partial(wrapper, getattr(owner, name)))

    def replace(self, table: MutableMapping[str, Any], name: str, value: Any) -> None:
        if name in table:
            self.callback(table.__setitem__, name, table[name])
        else:
            self.callback(table.pop, name)
        table[name] = value

    def use_native(self, module: Any) -> None:
        """Both engines choose a custom operator's kernel by this attribute."""
        if "_forward_method" in vars(module):
            self.replace_attribute(module, "_forward_method", module.forward_native)
