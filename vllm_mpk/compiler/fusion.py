"""Folds norms, RoPE, activations and residuals into their neighbours, to save hand-overs."""

import torch

from vllm_mpk.compiler.tasks import Cache, Operator
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.frontend import graph
from vllm_mpk.frontend.graph import Columns, Graph, Node, Weight
from vllm_mpk.ops.attention import Attention
from vllm_mpk.ops.body import Body
from vllm_mpk.ops.embedding import Embedding
from vllm_mpk.ops.linear import Linear
from vllm_mpk.ops.norm import Norm
from vllm_mpk.ops.rotary import Rotary

Operands = dict[str, Columns | Weight | Cache | None]


def fuse(model: Graph, tuning: Tuning) -> list[Operator]:
    """One operator for each node whose value is needed in memory, producers first."""
    needed = {model.hidden.node, model.logits.node}
    operators = []
    for node in reversed(model.nodes):
        if node in needed:
            body, operands = _lower(node, tuning)
            present = {name: value for name, value in operands.items() if value is not None}
            operator = Operator(body, {**present, "output": node.whole})
            _check_dtypes(operator, model)
            needed.update(operator.inputs)
            operators.append(operator)
    return operators[::-1]


def _lower(node: Node, tuning: Tuning) -> tuple[Body, Operands]:
    match node:
        case graph.Embed():
            return Embedding(node.width), {"table": node.table}
        case graph.Angles():
            operands: Operands = {"table": node.table, "frequencies": node.frequencies}
            return Rotary(node.width, node.scale), operands
        case graph.Normalize() if node.weight.size == node.width:
            return Norm(node.width, node.epsilon), {"input": node.input, "weight": node.weight}
        case graph.Attend():
            return _attention(node)
        case graph.Project():
            return _linear(tuning, node.whole)
        case graph.Add() if isinstance(node.right.node, graph.Project):
            return _linear(tuning, node.right, residual=node.left)
        case graph.Add() if isinstance(node.left.node, graph.Project):
            return _linear(tuning, node.left, residual=node.right)
        case graph.GatedSilu(
            gate=Columns(graph.Project() as gate), up=Columns(graph.Project() as up)
        ) if gate.input == up.input and (gate.bias is None) == (up.bias is None):
            return _linear(tuning, node.gate, up=node.up)
    raise UnsupportedError(
        f"unknown operator: {type(node).__name__} where no projection or attention can take it in"
    )


def _peel_norm(x: Columns, group: int) -> tuple[Columns, Weight | None, float]:
    if isinstance(norm := x.node, graph.Normalize) and x.is_whole and norm.weight.size == group:
        return norm.input, norm.weight, norm.epsilon
    return x, None, 0.0


def _peel_rope(x: Columns) -> tuple[Columns, graph.Angles | None]:
    if isinstance(x.node, graph.Rotate) and x.is_whole:
        return x.node.input, x.node.angles
    return x, None


def _parameters(outputs: Columns) -> tuple[Weight, Weight | None]:
    """The rows of a projection's weight and bias that make these of its outputs."""
    project, rows = outputs.node, (outputs.start, outputs.size)
    assert isinstance(project, graph.Project)
    return project.weight.rows(*rows), project.bias and project.bias.rows(*rows)


def _linear(
    tuning: Tuning, outputs: Columns, up: Columns | None = None, residual: Columns | None = None
) -> tuple[Body, Operands]:
    assert isinstance(outputs.node, graph.Project)
    x = outputs.node.input
    source, norm, epsilon = _peel_norm(x, x.size) if tuning.fused_norms else (x, None, 0.0)
    operands: Operands = {"input": source, "norm": norm, "residual": residual}
    operands["weight"], operands["bias"] = _parameters(outputs)
    if up:
        operands["up_weight"], operands["up_bias"] = _parameters(up)
    return Linear(source.size, outputs.size, up is not None, epsilon, tuning.tile_rows), operands


def _attention(node: graph.Attend) -> tuple[Body, Operands]:
    (query, angles), (key, key_angles) = _peel_rope(node.query), _peel_rope(node.key)
    query, query_norm, epsilon = _peel_norm(query, node.head_size)
    key, key_norm, key_epsilon = _peel_norm(key, node.head_size)
    if (angles, query_norm is None, epsilon) != (key_angles, key_norm is None, key_epsilon):
        raise UnsupportedError(f"{node.layer} treats queries and keys differently")
    if angles and angles.width != node.head_size:
        raise UnsupportedError(f"{node.layer} has partial RoPE")
    body = Attention(
        heads=node.width // node.head_size,
        group_size=node.query.size // node.key.size,
        head_size=node.head_size,
        scale=node.scale,
        epsilon=epsilon,
    )
    return body, {
        "query": query,
        "key": key,
        "value": node.value,
        "query_norm": query_norm,
        "key_norm": key_norm,
        "rotary": angles.whole if angles else None,
        "key_cache": Cache(node.layer, "keys"),
        "value_cache": Cache(node.layer, "values"),
    }


def _check_dtypes(operator: Operator, model: Graph) -> None:
    for slot, operand in operator.operands.items():
        if isinstance(operand, Weight):
            expected = torch.float32 if slot in operator.body.float32_weights else model.dtype
            if (dtype := model.weights[operand.name].dtype) != expected:
                raise UnsupportedError(f"{operand.name} has dtype {dtype}, not {expected}")
