"""Rewrites the operators of a step for up to 128 rows.

A wide GEMM's activations go to the tensor cores untouched, so it cannot fold a norm in. A
projection with few outputs is split over K, so it cannot add the residual either. One task between
two projections does both:

    Linear + residual ─→ Norm      becomes      WideLinear ─partials→ AddNorm
    Experts ─→ Experts ─→ Norm     becomes      Route ─→ WideExperts ─→ WideExperts ─→ AddNorm
"""

from dataclasses import fields, replace

from vllm_mpk.compiler.passes.placement import shares_of
from vllm_mpk.compiler.tasks import Partials
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.graph import Columns
from vllm_mpk.ops.add_norm import AddNorm
from vllm_mpk.ops.body import RESIDUAL_OPERANDS, Operand, Operator, ceil_div
from vllm_mpk.ops.experts import Experts
from vllm_mpk.ops.gemm import Gemm
from vllm_mpk.ops.linear import Linear, Projection
from vllm_mpk.ops.norm import Norm
from vllm_mpk.ops.route import ENTRY_WIDTH, Route
from vllm_mpk.ops.wide_experts import WideExperts
from vllm_mpk.ops.wide_linear import INPUT_BOX_ROWS, WideLinear, block_rows_for, splits_for

# From here on a wide kernel was measured to be as fast as the kernel for 32 rows, or far faster.
WIDE_FROM = 17


def buffer_rows(operators: list[Operator], most: int) -> int:
    """A wide program takes as many rows as all of its formats do, in whole boxes."""
    limits = (x.body.format.wide_rows for x in operators if isinstance(x.body, WideLinear))
    return INPUT_BOX_ROWS * ceil_div(min([most, *limits]), INPUT_BOX_ROWS)


def widen(operators: list[Operator], sms: int) -> list[Operator]:
    """No norm may have been fused into a projection. Raises if any operator lacks a wide form."""
    shares = shares_of(operators, sms)
    widened: list[Operator] = []
    unnormed: dict[Operand, int] = {}  # Each sum's AddNorm is at this index, and has no norm yet.
    routes: dict[Operand, Columns] = {}  # They are keyed by the router's logits.
    for operator in operators:
        body, operands = operator.body, operator.operands
        if body.pushes:
            raise UnsupportedError("wide steps do not run on several ranks")
        if isinstance(body, Gemm) and not body.format.wide_rows:
            raise UnsupportedError(f"wide steps do not read the weight format {body.format.name}")
        if type(body) is Linear:
            widened += _projection(operator, body, shares[operator])
        elif isinstance(body, Experts):
            widened += _experts(operator, body, routes)
        elif isinstance(body, Norm) and body.groups == 1 and "residual" not in operands:
            if (index := unnormed.pop(operands["input"], None)) is None:
                index = len(widened)
                widened.append(AddNorm(body.width).on(residual=operands["input"]))
            widened[index] = _with_norm(widened[index], operator, body)
        elif body.takes_wide_steps:
            widened.append(operator)
        else:
            raise UnsupportedError(f"{type(body).__name__} has no form for wide steps")
        if isinstance(body, Gemm) and isinstance(widened[-1].body, AddNorm):
            unnormed[operands["output"]] = len(widened) - 1
    return widened


def _projection(operator: Operator, body: Linear, sms: int) -> list[Operator]:
    shared = {field.name: getattr(body, field.name) for field in fields(Projection)}
    operands = dict(operator.operands)
    if "residual" not in operands:
        return [WideLinear(**shared, block_rows=block_rows_for(body.outputs, sms)).on(**operands)]

    splits = 1 if body.soft_cap else splits_for(body.outputs, body.k, sms)
    block_rows = block_rows_for(body.outputs, sms // splits)
    stream = {name: operands.pop(name, None) for name in (*RESIDUAL_OPERANDS, "output")}
    partials = Partials(splits * body.outputs).whole
    return [
        WideLinear(**shared, block_rows=block_rows, splits=splits).on(**operands, output=partials),
        AddNorm(body.outputs, splits).on(partials=partials, **stream),
    ]


def _experts(operator: Operator, body: Experts, routes: dict[Operand, Columns]) -> list[Operator]:
    wide = WideExperts(**{field.name: getattr(body, field.name) for field in fields(body)})
    operands = dict(operator.operands)
    logits = operands.pop("logits")
    if body.gated:
        routes[logits] = own = Partials(ENTRY_WIDTH * body.router.experts).whole
        return [Route(body.router).on(logits=logits, output=own), wide.on(**operands, routes=own)]

    added = *RESIDUAL_OPERANDS, "shared", "shared_gate", "output"
    stream = {name: operands.pop(name, None) for name in added}
    partials = Partials(body.router.top_k * body.width).whole
    return [
        wide.on(**operands, routes=routes[logits], output=partials),
        AddNorm(body.width, body.router.top_k, is_routed=True).on(partials=partials, **stream),
    ]


def _with_norm(adder: Operator, operator: Operator, norm: Norm) -> Operator:
    assert isinstance(adder.body, AddNorm)
    body = replace(adder.body, offset=norm.offset, epsilon=norm.epsilon)
    operands = operator.operands
    return body.on(**adder.operands, weight=operands["weight"], normed=operands["output"])
