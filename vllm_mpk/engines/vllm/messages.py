"""What travels between the scheduler and the worker, on vLLM's own step and output."""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from vllm.v1.outputs import ModelRunnerOutput

from vllm_mpk.serving.path_choice import Report, Route


class Grant(NamedTuple):
    """A request's part in a burst. KV slots are reserved for `budget` tokens."""

    budget: int
    stops: tuple[int, ...]


class Order(NamedTuple):
    """Set on a step as `mpk_order`. Warm-up steps and empty ones have none."""

    route: Route
    grants: dict[str, Grant]  # by request; empty unless the kernel samples
    unsettled: int  # earlier orders whose output the scheduler had not seen


@dataclass
class ReportingOutput(ModelRunnerOutput):
    mpk_report: Report | None = None

    @staticmethod
    def of(output: Any, report: Report) -> "ReportingOutput":
        values = {field.name: getattr(output, field.name) for field in fields(output)}
        return ReportingOutput(**values, mpk_report=report)
