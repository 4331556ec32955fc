"""Tracing rules for the operators that only vLLM's drafters call."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.builder import Builder
from vllm_mpk.ir.graph import Weight
from vllm_mpk.ir.values import (
    TOKENS,
    Elements,
    Empty,
    Intermediate,
    Matrix,
    StepInput,
    commuted,
    describe,
    matrix,
    rearrange,
)
from vllm_mpk.ops.concat import Join, join
from vllm_mpk.ops.norm import normalize
from vllm_mpk.ops.registry import Rule
from vllm_mpk.ops.rotary import position_angles, rotate


def drafter_rules(token_offsets: torch.Tensor | None) -> dict[str, Rule]:
    """The round itself maps drafts to the target's vocabulary, by these offsets."""
    return {
        "aten.arange": lambda builder, size, **layout: Elements.of(DraftTokens(), [size]),
        "aten.new_full": lambda builder, x, shape, value, **layout: float(value),
        "aten.index_put": partial(_mapped_logits, token_offsets),
        "aten.eq": _is_first_position,
        "aten.scalar_tensor": lambda builder, value, **layout: float(value),
        "aten.where": _where,
        "_C.rms_norm": _rms_norm_into,
        "_C.rotary_embedding": _rotate_in_place,
    }


# A drafter with a smaller vocabulary scatters its logits over the target's.


@dataclass(frozen=True)
class DraftTokens(Intermediate):
    """It holds 0, 1, 2 and so on."""


def _mapped_logits(
    token_offsets: torch.Tensor | None, builder: Builder, fill: Any, indices: Any, logits: Any
) -> Any:
    """Matches minus_infinity[:, arange + token_offsets] = logits, and leaves the logits narrow."""
    if token_offsets is not None and fill == -torch.inf and indices[:-1] == [None]:
        order = torch.arange(len(token_offsets))
        for tokens, offsets in commuted("add", indices[-1]):
            match tokens, offsets:
                case Elements(), Elements(Weight(name) as weight):
                    is_given = (
                        builder.weights[name].untyped_storage() is token_offsets.untyped_storage()
                    )
                    if is_given and tokens.are(DraftTokens(), order) and offsets.are(weight, order):
                        return logits
    raise UnsupportedError(f"unknown operator: a scatter of {describe(logits)}")


# An MTP drafter masks position 0. A round never has it, since a token precedes every draft.


@dataclass(frozen=True)
class Never(Intermediate):
    """A condition that is false for every token."""


def _is_first_position(builder: Builder, x: Any, other: Any) -> Elements:
    if not (isinstance(x, Elements) and x.source is StepInput.POSITIONS and other == 0):
        raise UnsupportedError(f"unknown operator: a comparison of {describe(x)}")
    return Elements.at(Never(), x.index)


def _where(builder: Builder, condition: Any, chosen: Any, otherwise: Any) -> Any:
    if not (isinstance(condition, Elements) and condition.source == Never()):
        raise UnsupportedError(f"unknown operator: a choice by {describe(condition)}")
    return otherwise


# DFlash makes the context's keys for all of its layers at once, with kernels that write in place.


def _rms_norm_into(builder: Builder, result: Any, x: Any, weight: Any, epsilon: float) -> None:
    """A weight of two axes has a row for each layer, and the layers are the input's first axis."""
    if not isinstance(weight, Matrix):
        return _write(result, normalize(builder, x, weight, epsilon))
    name, layers = matrix(weight, transposed=False).name, []
    for layer, gains in enumerate(builder.weights[name]):
        builder.weights[own := f"{name}:{layer}"] = gains
        keys = rearrange(x, partial(torch.narrow, dim=0, start=layer, length=1))
        gain = Elements.of(Weight(own, 0, len(gains)), gains.shape)
        layers.append(normalize(builder, keys, gain, epsilon))
    return _write(result, join(builder, layers, 0))


def _write(result: Any, value: Elements) -> None:
    """Views of the result share its index, so they all follow the value's layout."""
    is_fresh = isinstance(result, Elements) and isinstance(result.source, Empty) and not result.node
    if not (is_fresh and result.index.shape == value.index.shape):
        raise UnsupportedError(f"unknown operator: a norm that overwrites {describe(result)}")
    result.source.content = value.node
    result.index.copy_(value.index)


def _rotate_in_place(
    builder: Builder, positions: Any, x: Any, other: Any, size: int, table: Any, is_neox: bool
) -> None:
    """Each layer is rotated apart, so that its store can fold that in."""
    if not is_neox:
        raise UnsupportedError("unknown operator: interleaved RoPE")
    source = builder.activation(x)
    stack = source.columns.node
    is_fresh = isinstance(x.source, Empty) and source.columns.is_whole
    is_in_order = bool((source.column % size == torch.arange(source.shape[-1]) % size).all())
    if not (isinstance(stack, Join) and is_fresh and is_in_order and other is None):
        raise UnsupportedError(f"unknown operator: RoPE that overwrites {describe(x)}")
    if not positions.are(StepInput.POSITIONS, source.token[:, 0]):
        raise UnsupportedError(f"unknown operator: a look-up by {describe(positions)}")
    angles = position_angles(builder, matrix(table, transposed=False))
    layers = (Elements.of(each.node, (TOKENS, each.size)) for each in stack.inputs)
    x.source.content = join(
        builder, [rotate(builder, each, angles, size) for each in layers], 1
    ).node
