"""Hands the tokens of a burst to a streaming route one at a time."""

from collections import deque
from itertools import pairwise
from typing import Any

from vllm.v1.engine.output_processor import OutputProcessor, RequestOutputCollector

from vllm_mpk import _C

MAX_BACKLOG = 4 * _C.MAX_BURST  # This many tokens may wait for each choice of a request.


class TokenQueue(RequestOutputCollector):
    """vLLM merges a request's outputs whenever its route has yet to take the last one.

    On stock that takes an overloaded server or a stalled client. A burst's tokens arrive at once,
    so they wait in a backlog instead. Past its limit they merge too, which bounds the memory and
    lets the server catch up.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.bursting_choices: set[str] = set()
        self._backlog: deque[Any] = deque()

    def put(self, output: Any) -> None:
        if isinstance(output, Exception):
            self._backlog.clear()
        elif self.output is not None and self.aggregate:
            if len(self._backlog) < MAX_BACKLOG * len(self.bursting_choices):
                return self._backlog.append(output)
            if self._backlog:
                return self._backlog[-1].add(output, aggregate=True)
        super().put(output)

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
            if (name := later.request_id) == earlier.request_id and name in self.request_states:
                queue = self.request_states[name].queue
                if isinstance(queue, TokenQueue):
                    queue.bursting_choices.add(name)
        return super().process_outputs(outputs, *args, **kwargs)
