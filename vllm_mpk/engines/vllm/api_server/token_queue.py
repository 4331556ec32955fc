"""Hands the tokens of a burst to a streaming route one at a time."""

from collections import deque
from itertools import pairwise
from typing import Any, ClassVar

from vllm.v1.engine.output_processor import OutputProcessor, RequestOutputCollector

from vllm_mpk import _C

MAX_BACKLOG = 4 * _C.MAX_BURST


class TokenQueue(RequestOutputCollector):
    """vLLM merges a request's outputs whenever its route has yet to take the last one.

    On stock that takes an overloaded server or a stalled client. A burst's tokens arrive at once,
    so they wait in a backlog instead, which the request's `max_tokens` bounds.
    """

    # A server without parsers may merge what exceeds MAX_BACKLOG, which lets it catch up.
    may_merge: ClassVar[bool] = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.has_bursts = False
        self._backlog: deque[Any] = deque()

    def put(self, output: Any) -> None:
        if isinstance(output, Exception):
            self._backlog.clear()
            super().put(output)
        elif self.output is None or not (self.aggregate and self.has_bursts):
            super().put(output)
        elif self.may_merge and len(self._backlog) >= MAX_BACKLOG:
            self._backlog[-1].add(output, aggregate=True)
        else:
            self._backlog.append(output)

    async def get(self) -> Any:
        output = await super().get()
        self._advance()
        return output

    def get_nowait(self) -> Any:
        output = super().get_nowait()
        self._advance()
        return output

    def _advance(self) -> None:
        if self._backlog:
            super().put(self._backlog.popleft())


class BurstOutputProcessor(OutputProcessor):
    """Tells each queue of its bursts. Requests that never had one are merged as on stock."""

    def process_outputs(self, outputs: list[Any], *args: Any, **kwargs: Any) -> Any:
        for earlier, later in pairwise(outputs):
            if later.request_id == earlier.request_id:
                state = self.request_states.get(later.request_id)
                if state and isinstance(state.queue, TokenQueue):
                    state.queue.has_bursts = True
        return super().process_outputs(outputs, *args, **kwargs)
