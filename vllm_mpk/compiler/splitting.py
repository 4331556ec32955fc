"""Spreads attention over the SMs, at the price of one more hand-over a layer."""

from dataclasses import replace

from vllm_mpk.compiler.tasks import Operator, Partials
from vllm_mpk.ops.attention import Attention
from vllm_mpk.ops.merge import Merge
from vllm_mpk.ops.splits import MAX_SPLITS


def split_attention(operators: list[Operator], sms: int) -> list[Operator]:
    return [piece for operator in operators for piece in _split(operator, sms)]


def _split(operator: Operator, sms: int) -> list[Operator]:
    if not isinstance(body := operator.body, Attention):
        return [operator]
    splits = min(sms // len(body.head_groups()), MAX_SPLITS)
    if splits < 2:
        return [operator]
    body = replace(body, max_splits=splits)
    merge = Merge(
        heads=body.heads, group_size=body.group_size, head_size=body.head_size, max_splits=splits
    )
    partials = Partials(body.heads * body.partials_per_head).whole
    return [
        Operator(body, {**operator.operands, "output": partials}),
        Operator(merge, {"partials": partials, "output": operator.operands["output"]}),
    ]
