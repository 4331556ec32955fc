"""Probes an engine's release for the functions that an adapter rests on."""

import importlib
import inspect
import operator
from collections.abc import Iterator, Mapping

# These list, by module, each attribute and the parameters that it starts with.
Signatures = Mapping[str, Mapping[str, tuple[str, ...]]]


def changes_from(signatures: Signatures) -> Iterator[str]:
    for module, hooks in signatures.items():
        for name, expected in hooks.items():
            try:
                hook = operator.attrgetter(name)(importlib.import_module(module))
            except (ImportError, AttributeError):
                yield f"it has no {module}.{name}"
                continue
            parameters = [x for x in inspect.signature(hook).parameters if x != "self"]
            if tuple(parameters[: len(expected)]) != expected:
                yield f"its {name} takes ({', '.join(parameters)})"
