"""Makes a trace a whole round of speculation. It calls one of these on the target's logits.

A drafter is traced like any model, once for each of its forward passes. It drafts greedily. With
`token_offsets`, its token t is the target's t + token_offsets[t].
"""

from collections.abc import Callable

from torch import Tensor

from vllm_mpk.ops.accept import accept
from vllm_mpk.ops.draft import draft
from vllm_mpk.ops.ngram import look_up


def autoregressive_round(
    logits: Tensor,
    state: Tensor,
    drafter: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]],
    drafts: int,
    token_offsets: Tensor | None = None,
) -> None:
    """This is EAGLE's and MTP's form. The drafter maps ids, positions and a hidden state to logits
    and its next state. Its first pass pairs each of the target's states with the token after it."""
    ids, positions = accept(logits, drafts)
    for made in range(1, drafts + 1):
        draft_logits, state = drafter(ids, positions, state)
        ids, positions = draft(draft_logits, token_offsets, made, is_parallel=False)


def parallel_round(
    logits: Tensor,
    drafter: Callable[[Tensor, Tensor], Tensor],
    drafts: int,
    mask_token: int,
    token_offsets: Tensor | None = None,
) -> None:
    """This is DFlash's form. The drafter makes one pass, over the last token and a mask for each
    draft. It knows the context by its KV alone, which the trace must have stored by now."""
    draft(drafter(*accept(logits, drafts, mask_token)), token_offsets, drafts, is_parallel=True)


def ngram_round(logits: Tensor, drafts: int, shortest: int, longest: int) -> None:
    """The drafts are what followed an earlier match of the request's last tokens."""
    ids, _ = accept(logits, drafts)
    look_up(ids, shortest, longest)
