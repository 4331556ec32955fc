"""Chooses the path of a step with prompt tokens, from times that were measured at start-up."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vllm_mpk.serving.path_choice import Batch
from vllm_mpk.serving.path_timing import Timing

CONTEXTS = (256, 4096, 32768)
BUDGET_SECONDS = 4  # Each of the two kinds of step is timed for at most this long.
FEWEST_TOKENS = 2
SIZES = (FEWEST_TOKENS, 17, 32, 64, 65)  # Our time jumps at 17 rows, and in wide steps at 65.


@dataclass(frozen=True)
class PrefillRouting:
    """A timing's `rows` counts tokens. Without timings, every step that fits is the megakernel's.

    The timed steps are the two extremes of attention's work. In a lone one, all tokens are one
    prompt's. In a crowded one, decoding requests have as many of them as they can.
    """

    max_tokens: int
    lone: Sequence[Timing] | None = None
    crowded: Sequence[Timing] = ()

    def stock_reason(self, batch: Batch) -> str | None:
        """Returns why a step with prompt tokens runs on stock, or None if the kernel takes it."""
        usual = "mixed" if batch.decoding else "prefill"
        if batch.tokens > self.max_tokens or batch.has_lora:
            return usual
        return batch.unfit_prompt or (usual if self._stock_wins(batch) else None)

    def _stock_wins(self, batch: Batch) -> bool:
        if self.lone is None:
            return False
        if batch.tokens == batch.requests + batch.drafts:  # Stock takes it for a decode step.
            return True
        by_token, by_request = batch.pairs / batch.tokens, batch.total_length / batch.requests
        if _excess_ms(self.lone, batch.tokens, by_token) > 0:
            return True
        context = max(by_token, by_request)
        return batch.requests > 1 and _excess_ms(self.crowded, batch.tokens, context) > 0


def _excess_ms(timings: Sequence[Timing], tokens: int, context: float) -> float:
    """Takes the worse of the nearest timed sizes. What lies past the timings is left to stock."""
    sizes = {x.rows for x in timings}
    if not (larger := [size for size in sizes if size >= tokens]):
        return math.inf

    def at(size: int) -> float:
        own = sorted((x.context, x.excess_ms) for x in timings if x.rows == size)
        contexts, excesses = zip(*own, strict=True)
        return float(np.interp(context, contexts, excesses, right=math.inf))

    return max(at(min(larger)), at(max((x for x in sizes if x <= tokens), default=min(sizes))))


def prefill_shapes(max_tokens: int, max_context: int) -> list[tuple[int, int]]:
    """Lists numbers of tokens with contexts, the shortest contexts first."""
    sizes = sorted({min(size, max_tokens, max_context) for size in (*SIZES, max_tokens)})
    contexts = sorted({min(context, max_context) for context in CONTEXTS})
    return [(size, context) for context in contexts for size in sizes if size >= FEWEST_TOKENS]
