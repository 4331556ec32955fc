"""Queries that grow with their position, as in Llama 4 and Ministral 3. Attention folds this in.

Models spell it as query * (1 + beta * log(1 + floor(position / period))).
"""

import math

from vllm_mpk.ir.builder import Builder
from vllm_mpk.ir.graph import Columns, Node
from vllm_mpk.ir.values import Apply, Elements, Expression, StepInput, commuted, locate
from vllm_mpk.ops.registry import pattern


class ScaleByPosition(Node):
    input: Columns
    beta: float
    period: int


def position_scale(position: int, beta: float, period: int) -> float:
    return 1 + beta * math.log1p(position // period)


def peel_position_scale(x: Columns) -> tuple[Columns, float, int]:
    """If `x` is scaled by position, returns its input, beta and period. Otherwise both are 0."""
    if isinstance(x.node, ScaleByPosition) and x.is_whole:
        return x.node.input, x.node.beta, x.node.period
    return x, 0.0, 0


@pattern()
def _scaled(builder: Builder, expression: Apply) -> Elements | None:
    for value, scale in commuted("mul", expression):
        match _factored(_less_one(scale)):
            case Apply("log", (count,)), beta if x := locate(value):
                match _less_one(count):
                    case Apply("floor", (quotient,)):
                        at, rate = _factored(quotient)
                        is_own = isinstance(at, Elements) and at.are(StepInput.POSITIONS, x.token)
                        if is_own and 0 < rate <= 1 and 1 / (period := round(1 / rate)) == rate:
                            node = ScaleByPosition(x.columns.size, x.columns, beta, period)
                            return builder.add_like(x, node)
    return None


def _less_one(value: Expression) -> Expression | None:
    """Reads the value as x + 1, and returns x."""
    return next((x for x, term in commuted("add", value) if term == 1.0), None)


def _factored(value: Expression | None) -> tuple[Expression | None, float]:
    """Reads the value as x times a constant."""
    match value:
        case Apply("mul", (x, float() as factor)):
            return x, factor
    return value, 1.0
