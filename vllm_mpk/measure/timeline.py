"""One traced step: when each task ran, and what it waited for."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vllm_mpk import _C
from vllm_mpk.compiler.program import Program
from vllm_mpk.ops.attention import Attention
from vllm_mpk.ops.body import Body
from vllm_mpk.ops.experts import Experts

Times = NDArray[np.float64]


class Share(NamedTuple):
    """Microseconds of a step, averaged over the SMs."""

    streaming: float
    dependency: float
    data: float
    floor: float


@dataclass(frozen=True)
class Timeline:
    """Arrays by task. Times are in microseconds from the start of the step."""

    program: Program
    operators: NDArray[np.str_]
    sms: NDArray[np.int64]
    begin: Times
    end: Times
    dependency: Times
    data: Times

    @staticmethod
    def of(program: Program, spans: NDArray[np.void]) -> "Timeline":
        """From [tasks, warps] spans. The warp that waited longest for its inputs stands for each
        task, since the others then wait for it."""
        span = spans[np.arange(len(spans)), spans["dependency_cycles"].argmax(1)]
        # One warp's ends follow each other, so a task begins where the last on its SM ended.
        origin, sms = spans["begin_ns"].min(), task_sms(program)
        end = (spans["end_ns"].max(1) - origin) / 1e3
        follows = np.diff(sms, prepend=-1) == 0
        begin = np.where(follows, np.roll(end, 1), (spans["begin_ns"].min(1) - origin) / 1e3)
        per_cycle = (end - begin) / np.maximum(span["end_cycle"] - span["begin_cycle"], 1)
        operators = np.array(operator_names(program))[program.sections.tasks["op"]]
        waits = (span[wait] * per_cycle for wait in ("dependency_cycles", "data_cycles"))
        return Timeline(program, operators, sms, begin, end, *waits)

    def shares(self, kv_bytes: int, bytes_per_us: float, experts_read: int = 0) -> dict[str, Share]:
        """By operator, in the model's order, with all layers summed."""
        bodies = operator_bodies(self.program)
        attentions = sum(isinstance(body, Attention) for body in bodies)
        for_one_row = sum(x.router.top_k for x in bodies if isinstance(x, Experts) and x.gated)
        read: dict[str, float] = {}
        for name, body in zip(operator_names(self.program), bodies, strict=True):
            times = experts_read / for_one_row if isinstance(body, Experts) else 1
            weights = times * body.cost() * self.program.dtype.itemsize
            own = kv_bytes / attentions if isinstance(body, Attention) else weights
            read[name] = read.get(name, 0) + own
        streaming = self.end - self.begin - self.dependency - self.data
        parts = np.stack([streaming, self.dependency, self.data]) / self.program.count("sms")
        return {
            name: Share._make([*parts[:, self.operators == name].sum(1), size / bytes_per_us])
            for name, size in read.items()
        }


def task_sms(program: Program) -> NDArray[np.int64]:
    """By task, the SM whose queue holds it."""
    return np.repeat(np.arange(program.count("sms")), np.diff(program.sections.queue_starts))


def operator_bodies(program: Program) -> list[Body]:
    variants = dict(program.sections.tasks[["op", "body"]].tolist())
    return [program.variants[variants[op]].body for op in range(program.count("operators"))]


def operator_names(program: Program) -> list[str]:
    """A projection is named for the modules of its weights, so all layers share the name."""
    names = []
    for body, operator in zip(operator_bodies(program), program.sections.operators, strict=True):
        if isinstance(body, Experts):
            names.append("experts' gate + up" if body.gated else "experts' down")
            continue
        externals = dict(zip(body.operands, operator["operands"]["external"], strict=False))
        modules = [
            program.externals[externals[slot]].split(".")[-2:][0]
            for slot in ("weight", "up_weight")
            if externals.get(slot, _C.NONE) != _C.NONE
        ]
        names.append(" + ".join(dict.fromkeys(modules)) or type(body).__name__.lower())
    return names
