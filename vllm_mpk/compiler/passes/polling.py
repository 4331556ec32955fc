"""Chooses the buffers whose readers poll the data itself, in place of an event's counter."""

from vllm_mpk.compiler.tasks import padded_bytes
from vllm_mpk.ir.graph import Graph, Node
from vllm_mpk.ops.body import Operator
from vllm_mpk.ops.reset_sentinels import ResetSentinels


class Arena(Node):
    """Holds the polled buffers side by side, so that each row of all of them is one range.

    No member is reused, since an iteration must write each element once.
    """

    members: tuple[Node, ...]


def find_arena(operators: list[Operator], graph: Graph, polled: bool) -> Arena:
    """A buffer is polled if all of its readers can poll, and the caller does not read it.

    Without `polled`, only the buffers that peers push into are polled, since no counter crosses
    ranks.
    """
    counted = {result.node for result in graph.results}
    counted.update(
        node for op in operators if not (polled or op.body.pushes) for node in op.outputs
    )
    counted.update(node for op in operators if not op.body.polls for node in op.inputs)
    written = dict.fromkeys(node for op in operators for node in op.outputs)
    members = tuple(node for node in written if node not in counted)
    row_bytes = sum(padded_bytes(node, graph.dtype) for node in members)
    return Arena(row_bytes // graph.dtype.itemsize, members)


def reset_sentinels(arena: Arena) -> Operator:
    return Operator(ResetSentinels(arena.width), {"output": arena.whole})
