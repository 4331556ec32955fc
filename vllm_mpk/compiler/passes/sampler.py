"""The operators that turn logits into tokens."""

from vllm_mpk.compiler.tasks import Operator, Partials
from vllm_mpk.ir.graph import Columns
from vllm_mpk.ops.body import ceil_div
from vllm_mpk.ops.sample import Sample
from vllm_mpk.ops.summarize import SUMMARY_WIDTH, Summarize

MAX_SLICES = 144  # what the sampling task's scratch space holds


def sampler(logits: Columns, sms: int) -> tuple[Operator, Operator]:
    """`logits` has the real vocabulary only. Slices are whole 16-byte loads."""
    span = 8 * ceil_div(logits.size, 8 * min(sms, MAX_SLICES))
    summarize = Summarize(logits.size, span)
    summaries = Partials(summarize.slices * SUMMARY_WIDTH).whole
    return (
        Operator(summarize, {"logits": logits, "output": summaries}),
        Operator(Sample(logits.size, span), {"logits": logits, "summaries": summaries}),
    )
