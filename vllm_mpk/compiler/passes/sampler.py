"""Adds the two operators that sample tokens from the logits."""

from vllm_mpk.compiler.tasks import Partials
from vllm_mpk.ir.graph import Columns
from vllm_mpk.ops.body import Operator, ceil_div
from vllm_mpk.ops.partial_argmax import ARGMAX_WIDTH, PartialArgmax
from vllm_mpk.ops.sample import Sample

MAX_SLICES = 144  # The sampling task's scratch space holds no more.


def add_sampler(operators: list[Operator], logits: Columns, sms: int) -> list[Operator]:
    """`logits` has the real vocabulary only. Slices are whole 16-byte loads."""
    if not logits.size:
        return operators
    span = 8 * ceil_div(logits.size, 8 * min(sms, MAX_SLICES))
    argmax = PartialArgmax(logits.size, span)
    partials = Partials(argmax.slices * ARGMAX_WIDTH).whole
    sampler = [
        argmax.on(logits=logits, output=partials),
        Sample(logits.size, span).on(logits=logits, partials=partials),
    ]
    # In a round, what the drafter needs of the target then loads its weights during the sampling.
    is_round = any(x.body.ends_forward for x in operators)
    head = next(i for i, x in enumerate(operators) if logits.node in x.outputs)
    at = head + 1 if is_round else len(operators)
    return [*operators[:at], *sampler, *operators[at:]]
