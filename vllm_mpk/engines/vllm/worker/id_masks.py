"""Rules for a model that zeroes the token ids which a second embedding table lacks.

The kernel has no such mask. None is needed if the table has the whole vocabulary.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.builder import Builder
from vllm_mpk.ir.values import Elements, Intermediate, StepInput
from vllm_mpk.ops.registry import Rule


@dataclass(frozen=True)
class EveryToken(Intermediate):
    """A condition that holds for each token id of the vocabulary."""


def with_id_masks(rules: Mapping[str, Rule], vocabulary: int) -> dict[str, Rule]:
    """Each added rule is for one source of its first argument. The given rules keep the rest."""

    def call(name: str, builder: Builder, first: Any, *args: Any, **kwargs: Any) -> Any:
        source, rule = added[name]
        if isinstance(first, Elements) and first.source == source:
            return rule(first, *args)
        if name not in rules:
            raise UnsupportedError(f"unknown operator: {name}")
        return rules[name](builder, first, *args, **kwargs)

    added: dict[str, tuple[StepInput | EveryToken, Rule]] = {
        "aten.ge": (StepInput.TOKEN_IDS, lambda ids, least: _bound(ids, least, least == 0)),
        "aten.lt": (StepInput.TOKEN_IDS, lambda ids, end: _bound(ids, end, end >= vocabulary)),
        "aten.zeros_like": (StepInput.TOKEN_IDS, lambda ids: 0.0),
        "aten.logical_and": (EveryToken(), lambda always, other: other),
        "aten.where": (EveryToken(), lambda always, chosen, other: chosen),
    }
    return {**rules, **{name: partial(call, name) for name in added}}


def _bound(ids: Elements, bound: int, always_holds: bool) -> Elements:
    if not always_holds:
        raise UnsupportedError(f"the model has a table for part of its vocabulary, cut at {bound}")
    return Elements.at(EveryToken(), ids.index)
