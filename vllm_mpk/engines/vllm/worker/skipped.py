"""Corrects steps that were scheduled behind a burst which then ran on stock."""

from collections import deque
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # a fallback on an untested vLLM imports this module too
    from vllm_mpk.engines.vllm.messages import Grant, Order


class SkippedBursts:
    """The scheduler hears of the switch late, so it may order a burst that decodes one token.

    It takes the rest back when the output arrives. Until then its lengths are too long, and some
    attention back ends would read that far.
    """

    def __init__(self) -> None:
        self._unsettled: deque[dict[str, Grant]] = deque()  # by order, the grants left unused

    def correct(self, step: Any, order: "Order", on_stock: bool) -> None:
        while len(self._unsettled) > order.unsettled:
            self._unsettled.popleft()
        cached = step.scheduled_cached_reqs
        for grants in filter(None, self._unsettled):
            for resumed in step.scheduled_new_reqs:  # its count started again
                grants.pop(resumed.req_id, None)
            for index, name in enumerate(cached.req_ids):
                if name in grants:
                    cached.num_computed_tokens[index] -= grants[name].budget - 1
        self._unsettled.append(dict(order.grants) if on_stock else {})
