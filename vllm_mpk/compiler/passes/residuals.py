"""Carries the residual stream at twice the model's precision.

Rounding it after every block would be the largest error of a step, since those errors add up over
the layers. So an operator also stores the remainder that rounding its output dropped, and the next
one adds that back. Projections read only the rounded output.
"""

from vllm_mpk.ir.graph import Node
from vllm_mpk.ops.body import Operand, Operator


def carry_remainders(operators: list[Operator]) -> list[Operator]:
    adders = [x for x in operators if "residual" in x.operands and "remainder" in x.body.operands]
    added_later = {x.operands["residual"] for x in adders}
    remainders: dict[Operand, Operand] = {
        output: Node(output.size).whole
        for output in (x.columns("output") for x in adders)
        if output in added_later
    }
    links = {
        x: {
            "residual_remainder": remainders.get(x.operands["residual"]),
            "remainder": remainders.get(x.operands["output"]),
        }
        for x in adders
    }
    return [x.body.on(**x.operands, **links[x]) if x in links else x for x in operators]
