"""Spreads attention over the SMs, at the price of one more dependency a layer."""

from dataclasses import fields, replace
from typing import NamedTuple

from vllm_mpk.compiler.tasks import Partials
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.ops.attention import Attention
from vllm_mpk.ops.body import Operator
from vllm_mpk.ops.merge import Merge


class Spans(NamedTuple):
    split_from: int  # A shorter past stays whole.
    min_span: int


# A wide step's rows alone fill the SMs, so splits only even out the longest rows.
WIDE_SPANS = Spans(split_from=768, min_span=384)


def spans_of(tuning: Tuning, is_wide: bool) -> Spans:
    return WIDE_SPANS if is_wide else Spans(tuning.split_from, tuning.min_span)


def split_attention(
    operators: list[Operator], sms: int, max_splits: int, spans: Spans
) -> list[Operator]:
    return [piece for operator in operators for piece in _split(operator, sms, max_splits, spans)]


def _split(operator: Operator, sms: int, max_splits: int, spans: Spans) -> list[Operator]:
    if not isinstance(body := operator.body, Attention):
        return [operator]
    splits = min(sms // len(body.head_groups()), max_splits)
    if splits < 2:
        return [operator]
    body = replace(body, max_splits=splits, split_from=spans.split_from, min_span=spans.min_span)
    merge = Merge(**{field.name: getattr(body, field.name) for field in fields(Merge)})
    partials = Partials(body.heads * body.partials_per_head).whole
    return [
        Operator(body, {**operator.operands, "output": partials}),
        merge.on(partials=partials, output=operator.operands["output"]),
    ]
