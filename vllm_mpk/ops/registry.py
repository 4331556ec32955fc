"""How an operator's file declares its tracing rules and its lowering.

    traced operator ─@rule→ symbolic value ─@pattern→ node ─@lowering→ body and operands

Every file of this package is imported before the first look-up, so nothing lists the operators.
"""

import pkgutil
from bisect import insort
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, partial
from importlib import import_module
from typing import Any, TypeVar

from vllm_mpk import ops
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.builder import Builder
from vllm_mpk.ir.graph import Columns, Graph, Node
from vllm_mpk.ir.values import Apply, Expression
from vllm_mpk.ops.body import Operator
from vllm_mpk.targets.target import Target


@dataclass(frozen=True)
class Context:
    """What a lowering may consult besides its node. The choices come from the compiler's tuning."""

    graph: Graph
    target: Target
    fused_norms: bool
    tile_rows: int


class Stage(Enum):
    """A node is offered to the lowerings stage by stage, in this order, until one takes it.

    It is an error if two lowerings of one stage take the same offer, so no order within a stage
    can matter.
    """

    NODE = auto()  # The body computes the node as it stands.
    RESIDUAL = auto()  # The body computes one side of a sum, and adds the other.
    NESTED_SUM = auto()  # The same, where that side may be a sum too.
    ELEMENTWISE = auto()  # Nothing folds the node in, so it gets a task of its own.


Rule = Callable[..., Any]
Pattern = Callable[[Builder, Apply], Expression | None]
SumLowering = Callable[[Columns, Columns | None, Context], Operator | None]
Function = TypeVar("Function", bound=Callable[..., Any])

_RULES: defaultdict[str, list[Rule]] = defaultdict(list)
_PATTERNS: list[Pattern] = []
_FALLBACK_PATTERNS: list[Pattern] = []
_NODE_LOWERINGS: defaultdict[Stage, list[tuple[type[Node], Callable[..., Any]]]] = defaultdict(list)
_SUM_LOWERINGS: defaultdict[Stage, list[SumLowering]] = defaultdict(list)


def rule(name: str) -> Callable[[Function], Function]:
    """Declares what a traced operator, such as "aten.mm", means.

    The function is called with the builder and the operator's own arguments, tensors among them
    made symbolic, and returns the symbolic result. It raises UnsupportedError for a form that it
    does not know. The next rule for that name is then tried, and the front end's own comes last.
    """
    return partial(_insert, _RULES[name])


def pattern(fallback: bool = False) -> Callable[[Function], Function]:
    """Declares an operator that models spell as elementwise arithmetic.

    The function sees each new pending expression, and returns a node's output or None. Plain
    arithmetic is a `fallback`, so that an operator which ends in a sum or a product goes first.
    """
    return partial(_insert, _FALLBACK_PATTERNS if fallback else _PATTERNS)


def lowering(kind: type[Node], stage: Stage = Stage.NODE) -> Callable[[Function], Function]:
    """Declares a body for nodes of this kind.

    The function takes the node and a `Context`, and returns an `Operator` or None. It folds a
    neighbour in by naming that neighbour's inputs as its own operands.
    """

    def register(function: Function) -> Function:
        _NODE_LOWERINGS[stage].append((kind, function))
        return function

    return register


def residual_lowering(stage: Stage = Stage.RESIDUAL) -> Callable[[Function], Function]:
    """Declares a body that can add a residual to its result.

    The function takes each of `Node.as_sums` as two arguments, and a `Context`.
    """
    return partial(_insert, _SUM_LOWERINGS[stage])


def rules_for(name: str) -> list[Rule]:
    _load_operators()
    return _RULES.get(name, [])


def recognize(builder: Builder, expression: Apply) -> Expression:
    """Returns the output of the node that the expression spells, or leaves it pending."""
    _load_operators()
    for match in (*_PATTERNS, *_FALLBACK_PATTERNS):
        if (result := match(builder, expression)) is not None:
            return result
    return expression


def lower(node: Node, context: Context) -> Operator:
    """Returns the operator that computes the node. Its "output" defaults to the whole node."""
    _load_operators()
    for stage in Stage:
        for answers in _offer(node, stage, context):
            taken = [operator for operator in answers if operator]
            if len(taken) > 1:
                bodies = " and ".join(type(x.body).__name__ for x in taken)
                raise TypeError(f"{bodies} both lower {type(node).__name__} at {stage}")
            if taken:
                body, operands = taken[0].body, taken[0].operands
                output = {"output": node.whole} if "output" in body.operands else {}
                return Operator(body, output | operands)
    raise UnsupportedError(
        f"unknown operator: {type(node).__name__} where no projection or attention can take it in"
    )


def _offer(node: Node, stage: Stage, context: Context) -> Iterator[list[Operator | None]]:
    """Yields the answers of the stage's lowerings to each way of reading the node."""
    yield [take(node, context) for kind, take in _NODE_LOWERINGS[stage] if isinstance(node, kind)]
    for value, residual in node.as_sums():
        yield [take(value, residual, context) for take in _SUM_LOWERINGS[stage]]


@cache
def _load_operators() -> None:
    for module in pkgutil.iter_modules(ops.__path__):
        import_module(f"{ops.__name__}.{module.name}")


def _insert(functions: list[Any], function: Function) -> Function:
    """Keeps the order of file names, so that an engine's order of imports changes no graph."""
    insort(functions, function, key=lambda x: x.__module__)
    return function
