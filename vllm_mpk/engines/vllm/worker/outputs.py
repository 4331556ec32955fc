"""Wraps a step's pending output, on its way from the worker to the scheduler."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput

from vllm_mpk.engines.vllm.messages import WorkerStats
from vllm_mpk.runtime.decoder import Decoder, naming_faults


@dataclass
class OutputWithStats(ModelRunnerOutput):
    mpk_stats: WorkerStats | None = None
    # In a burst of rounds, each request has the drafts that each round accepted.
    mpk_accepted: list[list[int]] = field(default_factory=list)


class _Wrapper(AsyncModelRunnerOutput):
    _output: Any

    def get_kv_connector_output(self) -> Any:
        return self._output.get_kv_connector_output()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._output, name)


class PendingOutput(_Wrapper):
    """Adds the worker's stats to an output, and names a time-out that vLLM meets as it waits."""

    def __init__(
        self,
        output: Any,
        decoders: list[Decoder],
        stats: WorkerStats | None,
        accepted: torch.Tensor | None = None,
    ) -> None:
        """`accepted` is on its way to the host, ahead of the output's own tokens."""
        self._output, self._decoders, self._stats, self._accepted = (
            output,
            decoders,
            stats,
            accepted,
        )

    def get_output(self) -> Any:
        with naming_faults(*self._decoders):
            output = self._output.get_output()
        if self._stats is None:
            return output
        values = {x.name: getattr(output, x.name) for x in fields(output)}
        if self._accepted is not None:
            values["mpk_accepted"] = self._accepted.tolist()
        return OutputWithStats(**values, mpk_stats=self._stats)


class TimedOutput(_Wrapper):
    """Says when the output has arrived. vLLM waits for it anyway, so this adds no wait."""

    def __init__(self, output: Any, on_ready: Callable[[], None]) -> None:
        self._output, self._on_ready = output, on_ready

    def get_output(self) -> Any:
        output = self._output.get_output()
        self._on_ready()
        return output


class CountedOutput(_Wrapper):
    """Counts the tokens past each request's first, which only the output tells the host."""

    def __init__(self, output: Any, count: Callable[[int], None]) -> None:
        self._output, self._count = output, count

    def get_output(self) -> Any:
        output = self._output.get_output()
        self._count(sum(len(tokens) - 1 for tokens in output.sampled_token_ids if tokens))
        return output
