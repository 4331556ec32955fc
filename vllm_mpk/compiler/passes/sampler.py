"""Adds the two operators that sample tokens from the logits."""

from vllm_mpk.compiler.tasks import Partials
from vllm_mpk.ir.graph import Graph
from vllm_mpk.ops.body import EngineTensor, Operator, ceil_div
from vllm_mpk.ops.partial_argmax import ARGMAX_WIDTH, PartialArgmax
from vllm_mpk.ops.sample import Sample
from vllm_mpk.ops.sampling import AdjustmentTables

MAX_SLICES = 144  # The sampling task's scratch space holds no more.


def add_sampler(operators: list[Operator], graph: Graph, sms: int) -> list[Operator]:
    """The logits have the real vocabulary only. Slices are whole 16-byte loads."""
    if not (logits := graph.logits).size:
        return operators
    span = 8 * ceil_div(logits.size, 8 * min(sms, MAX_SLICES))
    argmax = PartialArgmax(logits.size, span)
    partials = Partials(argmax.slices * ARGMAX_WIDTH).whole
    scores = Partials(logits.size).whole if graph.adjusts_logits else None
    tables = {x: EngineTensor("sampler", x) for x in AdjustmentTables._fields} if scores else {}
    sampler = [
        argmax.on(logits=logits, output=partials, scores=scores, **tables),
        Sample(logits.size, span).on(logits=logits, partials=partials, adjusted=scores),
    ]
    # In a round, what the drafter needs of the target then loads its weights during the sampling.
    is_round = any(x.body.ends_forward for x in operators)
    head = next(i for i, x in enumerate(operators) if logits.node in x.outputs)
    at = head + 1 if is_round else len(operators)
    return [*operators[:at], *sampler, *operators[at:]]
