"""Adds the two operators that sample tokens from the logits."""

from vllm_mpk.compiler.tasks import Partials
from vllm_mpk.ir.graph import Columns
from vllm_mpk.ops.body import Operator, ceil_div
from vllm_mpk.ops.partial_argmax import ARGMAX_WIDTH, PartialArgmax
from vllm_mpk.ops.sample import Sample

MAX_SLICES = 144  # The sampling task's scratch space holds no more.


def sampler(logits: Columns, sms: int) -> tuple[Operator, Operator]:
    """`logits` has the real vocabulary only. Slices are whole 16-byte loads."""
    span = 8 * ceil_div(logits.size, 8 * min(sms, MAX_SLICES))
    argmax = PartialArgmax(logits.size, span)
    partials = Partials(argmax.slices * ARGMAX_WIDTH).whole
    return (
        argmax.on(logits=logits, output=partials),
        Sample(logits.size, span).on(logits=logits, partials=partials),
    )
