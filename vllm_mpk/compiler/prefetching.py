"""Finds weights to stream while a router's choice is awaited."""

from dataclasses import replace

from vllm_mpk.compiler.tasks import Operator
from vllm_mpk.frontend.graph import Weight
from vllm_mpk.ops.experts import Experts
from vllm_mpk.ops.linear import Linear


def prefetch_past_experts(operators: list[Operator]) -> list[Operator]:
    """Experts prefetch the first projection after them, unless a shared expert fills the wait."""
    first_reader = {node: op for op in reversed(operators) for node in op.inputs if op.body.cost()}

    def with_upcoming(operator: Operator) -> Operator:
        if not (isinstance(body := operator.body, Experts) and body.gated):
            return operator
        mixing = first_reader[operator.outputs[0]]
        match first_reader.get(mixing.outputs[0]):
            case Operator(Linear(depth=body.depth), {"weight": Weight() as weight}):
                if "shared" not in mixing.operands:
                    operands = {**operator.operands, "upcoming": weight}
                    return Operator(replace(body, upcoming_rows=weight.size), operands)
        return operator

    return list(map(with_upcoming, operators))
