"""Folds norms, RoPE, activations and residuals into their neighbours, to save dependencies."""

from dataclasses import replace
from typing import Any

import torch

from vllm_mpk.compiler.tasks import Cache, Operator
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir import graph
from vllm_mpk.ir.graph import Columns, Graph, Node, Weight
from vllm_mpk.ops.all_reduce import PIECES, AllReduce
from vllm_mpk.ops.attention import Attention
from vllm_mpk.ops.body import Body
from vllm_mpk.ops.embedding import Embedding
from vllm_mpk.ops.experts import Experts
from vllm_mpk.ops.linear import Linear
from vllm_mpk.ops.norm import Norm
from vllm_mpk.ops.receive import Receive
from vllm_mpk.ops.rotary import Rotary

Operands = dict[str, Columns | Weight | Cache | None]
Lowered = tuple[Body, Operands]


def fuse(model: Graph, tuning: Tuning) -> list[Operator]:
    """One operator for each node whose value is needed in memory, producers first."""
    if model.dtype == torch.float16:  # a fused norm scales last, and float16 could overflow first
        tuning = replace(tuning, fused_norms=False)
    needed = {result.node for result in model.results}
    operators = []
    for node in reversed(model.nodes):
        if node in needed:
            body, operands = _lower(node, model, tuning)
            present = {name: value for name, value in operands.items() if value is not None}
            present.setdefault("output", node.whole)
            operator = Operator(body, present)
            _check_dtypes(operator, model)
            needed.update(operator.inputs)
            operators.append(operator)
    return operators[::-1]


def _lower(node: Node, model: Graph, tuning: Tuning) -> Lowered:
    match node:
        case graph.Embed():
            return _embedding(node, 1.0)
        case graph.Scale(input=Columns(graph.Embed() as embed) as x) if x.is_whole:
            return _embedding(embed, node.factor)
        case graph.Received():
            return Receive(node.width), {"input": Cache.received(node.name)}
        case graph.Add(
            left=Columns(graph.Received() as left), right=Columns(graph.Received() as right)
        ) if left.width == right.width == node.width:
            sent = Cache.received(left.name), Cache.received(right.name)
            return Receive(node.width), {"input": sent[0], "residual": sent[1]}
        case graph.Gather():
            return _pushing(node, model, tuning)
        case graph.Angles():
            operands: Operands = {"table": node.table, "frequencies": node.frequencies}
            return Rotary(node.width, node.scale), operands
        case graph.Attend():
            # An engine keeps layers with different windows in different blocks.
            return _attention(node, own_blocks=model.has_several_windows)
        case graph.Gated(
            gate=Columns(graph.Project() as gate), up=Columns(graph.Project() as up)
        ) if gate.input == up.input and (gate.bias is None) == (up.bias is None):
            return _linear(tuning, node.gate, up=node.up, gelu=node.gelu)
        case graph.GatedExperts():
            return _gated_experts(tuning, node)
    for x, residual in _as_sums(node):
        outputs, scale, cap = _peel_scale(x)
        if isinstance(outputs.node, graph.Project):
            return _linear(tuning, outputs, residual=residual, scale=scale, soft_cap=cap)
        if isinstance(outputs.node, graph.Collective) and (
            outputs.is_whole or not (outputs.start or residual)
        ):
            return _all_reduce(outputs.node, outputs.size, residual, scale=scale, soft_cap=cap)
        if norm := _peel_norm(x, x.size)[1]:
            tiled = node is not model.hidden.node or not model.logits.size
            operands = {"input": norm.input, "weight": norm.weight, "residual": residual}
            return Norm(node.width, norm.offset, norm.epsilon, tiled), operands
    for x, residual in _as_sums(node):
        if lowered := _as_mixture(x, residual):
            return lowered
    raise UnsupportedError(
        f"unknown operator: {type(node).__name__} where no projection or attention can take it in"
    )


def _pushing(node: graph.Gather, model: Graph, tuning: Tuning) -> Lowered:
    """The operator that makes this rank's piece writes it into every rank's copy of the node."""
    own = node.input
    if isinstance(own.node, graph.Project):
        body, operands = _linear(tuning, own)
    else:
        body, operands = _as_mixture(own, None) or _lower(own.node, model, tuning)
    if not (body.can_push and (own.is_whole or isinstance(own.node, graph.Project))):
        raise UnsupportedError(f"unknown operator: a collective of {type(own.node).__name__}")
    output = Columns(node, model.rank.index * own.size, own.size)
    return replace(body, pushes=True), {**operands, "output": output}


def _all_reduce(
    node: graph.Collective, width: int, residual: Columns | None, **epilogue: Any
) -> Lowered:
    gather, span = node.gather, node.width
    pieces = [Columns(gather, start, span) for start in range(0, gather.width, span)]
    body = AllReduce(width, len(pieces), span, gather.input.size, **epilogue)
    return body, {**dict(zip(PIECES, pieces, strict=False)), "residual": residual}


def _as_mixture(x: Columns, residual: Columns | None) -> Lowered | None:
    for routed, shared in _as_sums(x.node) if x.is_whole else []:
        outputs, scale, cap = _peel_scale(routed)
        if isinstance(outputs.node, graph.Mixture) and outputs.is_whole and not cap:
            return _mixture(outputs.node, scale, shared, residual)
    return None


def _as_sums(node: Node) -> list[tuple[Columns, Columns | None]]:
    """The ways to read a node as a value and a residual."""
    if isinstance(node, graph.Add):
        return [(node.right, node.left), (node.left, node.right)]
    return [(node.whole, None)]


def _peel_norm(x: Columns, group: int) -> tuple[Columns, graph.Normalize | None]:
    if isinstance(norm := x.node, graph.Normalize) and x.is_whole and norm.weight.size == group:
        return norm.input, norm
    return x, None


def _peel_rope(x: Columns, head_size: int) -> tuple[Columns, graph.Angles | None]:
    if isinstance(x.node, graph.Rotate) and x.is_whole and x.node.head_size == head_size:
        return x.node.input, x.node.angles
    return x, None


def _peel_scale(x: Columns) -> tuple[Columns, float, float]:
    """x as scale * y, or as cap * tanh(scale * y). Returns y, the scale, and the cap or 0."""
    scale = 1.0
    while x.is_whole and isinstance(node := x.node, graph.Scale) and isinstance(node.factor, float):
        x, scale = node.input, scale * node.factor
    if x.is_whole and isinstance(x.node, graph.Tanh) and scale:
        y, inner_scale, inner_cap = _peel_scale(x.node.input)
        if not inner_cap:
            return y, inner_scale, scale
    return x, scale, 0.0


def _embedding(node: graph.Embed, factor: float | Weight) -> Lowered:
    shard = (0, 0) if node.first is None else (node.first, node.table.size)
    if isinstance(factor, Weight):
        return Embedding(node.width, 1.0, *shard), {"table": node.table, "factor": factor}
    return Embedding(node.width, factor, *shard), {"table": node.table}


def _parameters(outputs: Columns) -> tuple[Weight, Weight | None]:
    """The rows of a projection's weight and bias that make these of its outputs."""
    project, rows = outputs.node, (outputs.start, outputs.size)
    assert isinstance(project, graph.Project)
    return project.weight.rows(*rows), project.bias and project.bias.rows(*rows)


def _linear(
    tuning: Tuning,
    outputs: Columns,
    up: Columns | None = None,
    residual: Columns | None = None,
    **epilogue: Any,
) -> Lowered:
    assert isinstance(outputs.node, graph.Project)
    x = outputs.node.input
    source, norm = _peel_norm(x, x.size) if tuning.fused_norms else (x, None)
    gain = norm.weight if norm else None
    operands: Operands = {"input": source, "norm": gain, "residual": residual}
    operands["weight"], operands["bias"] = _parameters(outputs)
    if up:
        operands["up_weight"], operands["up_bias"] = _parameters(up)
    options = {"gated": up is not None, **_norm_fields(norm), **epilogue}
    return Linear(source.size, outputs.size, tuning.tile_rows, **options), operands


def _gated_experts(tuning: Tuning, node: graph.GatedExperts) -> Lowered:
    x = node.input
    source, norm = _peel_norm(x, x.size) if tuning.fused_norms else (x, None)
    return Experts(node.router, x.size, node.inner, gated=True, **_norm_fields(norm)), {
        "input": source,
        "norm": norm.weight if norm else None,
        "logits": node.logits,
        "weight": node.gate,
        "up_weight": node.up,
    }


def _mixture(
    node: graph.Mixture, scale: float, shared: Columns | None, residual: Columns | None
) -> Lowered:
    gated, gate = node.gated, None
    if shared and isinstance(scaled := shared.node, graph.SigmoidGate) and shared.is_whole:
        shared, gate = scaled.input, scaled.gate
    return Experts(gated.router, node.width, gated.inner, gated=False, scale=scale), {
        "input": gated.whole,
        "logits": gated.logits,
        "weight": node.weight,
        "shared": shared,
        "shared_gate": gate,
        "residual": residual,
    }


def _norm_fields(norm: graph.Normalize | None) -> dict[str, Any]:
    return {"norm_offset": norm.offset, "epsilon": norm.epsilon} if norm else {}


def _attention(node: graph.Attend, own_blocks: bool) -> Lowered:
    size = node.head_size
    (query, angles), (key, key_angles) = _peel_rope(node.query, size), _peel_rope(node.key, size)
    if angles is not key_angles:
        raise UnsupportedError(f"{node.layer} turns queries and keys differently")
    (raw_query, query_norm), (raw_key, key_norm) = _peel_norm(query, size), _peel_norm(key, size)
    if query_norm and key_norm and _norm_fields(query_norm) == _norm_fields(key_norm):
        query, key = raw_query, raw_key
    else:
        query_norm = key_norm = None
    body = Attention(
        heads=node.width // size,
        group_size=node.query.size // node.key.size,
        head_size=size,
        window=node.window,
        scale=node.scale,
        soft_cap=node.soft_cap,
        rotary_width=angles.width if angles else 0,
        **_norm_fields(query_norm),
    )
    return body, {
        "query": query,
        "key": key,
        "value": node.value,
        "query_norm": query_norm.weight if query_norm else None,
        "key_norm": key_norm.weight if key_norm else None,
        "rotary": angles.whole if angles else None,
        "key_cache": Cache(node.layer, "keys"),
        "value_cache": Cache(node.layer, "values"),
        "block_table": Cache(node.layer, "block_table") if own_blocks else None,
    }


def _check_dtypes(operator: Operator, model: Graph) -> None:
    for slot, operand in operator.operands.items():
        if isinstance(operand, Weight):
            expected = torch.float32 if slot in operator.body.float32_weights else model.dtype
            if (dtype := model.weights[operand.name].dtype) != expected:
                raise UnsupportedError(f"{operand.name} has dtype {dtype}, not {expected}")
