"""Spreads attention over the SMs, at the price of one more dependency a layer."""

from dataclasses import fields, replace

from vllm_mpk.compiler.tasks import Partials
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.ops.attention import Attention
from vllm_mpk.ops.body import Operator
from vllm_mpk.ops.merge import Merge


def split_attention(operators: list[Operator], sms: int, tuning: Tuning) -> list[Operator]:
    return [piece for operator in operators for piece in _split(operator, sms, tuning)]


def _split(operator: Operator, sms: int, tuning: Tuning) -> list[Operator]:
    if not isinstance(body := operator.body, Attention):
        return [operator]
    splits = min(sms // len(body.head_groups()), tuning.max_splits)
    if splits < 2:
        return [operator]
    body = replace(body, max_splits=splits, split_from=tuning.split_from, min_span=tuning.min_span)
    merge = Merge(**{field.name: getattr(body, field.name) for field in fields(Merge)})
    partials = Partials(body.heads * body.partials_per_head).whole
    return [
        Operator(body, {**operator.operands, "output": partials}),
        merge.on(partials=partials, output=operator.operands["output"]),
    ]
