"""Lowers a graph's nodes to operators, from its results backwards.

An operator folds a neighbour in by reading that neighbour's inputs. A node that no operator reads
is therefore never written to memory, and costs no dependency. Each operator's file in `ops` says
what it can fold.
"""

import torch

from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.graph import Graph, Weight
from vllm_mpk.ops.body import Operator
from vllm_mpk.ops.registry import Context, lower
from vllm_mpk.targets.target import Target


def fuse(graph: Graph, tuning: Tuning, target: Target) -> list[Operator]:
    """Returns one operator for each node whose value is needed in memory, producers first."""
    # A fused norm applies its scale last, and float16 could overflow before that.
    fused_norms = tuning.fused_norms and graph.dtype != torch.float16
    context = Context(graph, target, fused_norms, tuning.tile_rows)
    needed = {result.node for result in graph.results}
    operators = []
    for node in reversed(graph.nodes):
        if node in needed or node.has_effect:
            operator = lower(node, context)
            _check_dtypes(operator, graph)
            needed.update(operator.inputs)
            operators.append(operator)
    return operators[::-1]


def _check_dtypes(operator: Operator, graph: Graph) -> None:
    for name, operand in operator.operands.items():
        if isinstance(operand, Weight):
            expected = operator.body.weight_dtypes.get(name, graph.dtype)
            if (dtype := graph.weights[operand.name].dtype) != expected:
                raise UnsupportedError(f"{operand.name} has dtype {dtype}, not {expected}")
