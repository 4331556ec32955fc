"""Lets a request bring any number of rows, at the price of one more dependency a layer."""

from dataclasses import replace

from vllm_mpk.ir.graph import Node
from vllm_mpk.ops.attention import Attention
from vllm_mpk.ops.body import Operand, Operator
from vllm_mpk.ops.prefill_attention import PrefillAttention
from vllm_mpk.ops.store_kv import StoreKv


class Stored(Node):
    """Has a column for each KV head. It holds no data, and only makes attention follow a store."""


def store_before_attending(operators: list[Operator]) -> list[Operator]:
    """A layer that shares another's cache follows that layer's store."""
    stores: dict[Operand, Stored] = {}
    result = []
    for operator in operators:
        if not isinstance(body := operator.body, Attention):
            result.append(operator)
            continue
        cache = operator.operands["key_cache"]
        if body.appends:
            stores[cache] = Stored(body.heads // body.group_size)
            result.append(_store(body, operator.operands, stores[cache]))
        operands = {**operator.operands, "stored": stores[cache].whole}
        result.append(Operator(PrefillAttention.like(body), operands))
    return result


def _store(body: Attention, operands: dict[str, Operand], stored: Stored) -> Operator:
    store = StoreKv(replace(body, heads=stored.width, group_size=1), precedes_attention=True)
    inputs = {name: x for name, x in operands.items() if name in store.operands}
    return Operator(store, {**inputs, "output": stored.whole})
