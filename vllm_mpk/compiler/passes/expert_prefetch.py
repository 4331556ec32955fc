"""Runs each router early too, so that the experts it will choose can be prefetched.

Attention changes the residual stream only a little, so the router mostly picks the same experts
from the layer's input. That projection runs beside QKV, and adds no dependency.
"""

from dataclasses import replace

from vllm_mpk.ir.graph import Node
from vllm_mpk.ops.body import Operator
from vllm_mpk.ops.experts import Experts
from vllm_mpk.ops.linear import Linear


def prefetch_experts(operators: list[Operator]) -> list[Operator]:
    writers = {node: operator for operator in operators for node in operator.outputs}
    return [piece for operator in operators for piece in _with_guess(operator, writers)]


def _with_guess(experts: Operator, writers: dict[Node, Operator]) -> list[Operator]:
    if not (isinstance(experts.body, Experts) and experts.body.gated):
        return [experts]
    logits = experts.columns("logits")
    router = writers[logits.node]
    if not (isinstance(router.body, Linear) and (stream := router.columns("input")).is_whole):
        return [experts]
    if not (earlier := writers[stream.node].operands.get("residual")):
        return [experts]  # The router's norm is then an operator of its own.
    guess = Node(logits.node.width)
    return [
        Operator(router.body, {**router.operands, "input": earlier, "output": guess.whole}),
        Operator(experts.body, {**experts.operands, "guess": replace(logits, node=guess)}),
    ]
