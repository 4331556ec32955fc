"""A timeline says when each task of one traced step ran, and what it waited for."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from numpy.typing import NDArray

from vllm_mpk.compiler.inspection import operator_bodies, operator_names, task_sms
from vllm_mpk.compiler.program import Program
from vllm_mpk.ops.attention import Attention
from vllm_mpk.ops.experts import Experts

PICTURE_LAYERS = 2

Times = NDArray[np.float64]


class Share(NamedTuple):
    """An operator takes these microseconds of a step, averaged over the SMs."""

    streaming: float
    dependency: float
    data: float
    floor: float


@dataclass(frozen=True)
class Timeline:
    """Each array has one entry for each task. Times are in microseconds into the step."""

    program: Program
    operators: NDArray[np.str_]
    sms: NDArray[np.int64]
    begin: Times
    end: Times
    dependency: Times
    data: Times

    @staticmethod
    def of(program: Program, spans: NDArray[np.void]) -> "Timeline":
        """`spans` has the shape [tasks, warps]. The warp that waited longest for its inputs stands
        for each task, since the others then wait for it."""
        span = spans[np.arange(len(spans)), spans["dependency_cycles"].argmax(1)]
        # An SM runs its tasks in order, so each begins where the one before it ended.
        origin, sms = spans["begin_ns"].min(), task_sms(program)
        end = (spans["end_ns"].max(1) - origin) / 1e3
        follows = np.diff(sms, prepend=-1) == 0
        begin = np.where(follows, np.roll(end, 1), (spans["begin_ns"].min(1) - origin) / 1e3)
        per_cycle = (end - begin) / np.maximum(span["end_cycle"] - span["begin_cycle"], 1)
        operators = np.array(operator_names(program))[program.sections.tasks["op"]]
        waits = (span[wait] * per_cycle for wait in ("dependency_cycles", "data_cycles"))
        return Timeline(program, operators, sms, begin, end, *waits)

    def shares(
        self, kv_bytes: int, bytes_per_us: float, experts_read: int = 0, state_bytes: int = 0
    ) -> dict[str, Share]:
        """Sum each operator over all layers. The result is in the model's order."""
        bodies = operator_bodies(self.program)
        attentions = sum(isinstance(body, Attention) for body in bodies)
        states = sum(body.keeps_state for body in bodies)
        for_one_row = sum(x.router.top_k for x in bodies if isinstance(x, Experts) and x.gated)
        read: dict[str, float] = {}
        for name, body in zip(operator_names(self.program), bodies, strict=True):
            times = experts_read / for_one_row if isinstance(body, Experts) else 1
            weights = times * body.cost()
            own = kv_bytes / attentions if isinstance(body, Attention) else weights
            own += state_bytes / states if body.keeps_state else 0
            read[name] = read.get(name, 0) + own
        streaming = self.end - self.begin - self.dependency - self.data
        parts = np.stack([streaming, self.dependency, self.data]) / self.program.count("sms")
        return {
            name: Share._make([*parts[:, self.operators == name].sum(1), size / bytes_per_us])
            for name, size in read.items()
        }


def write_trace(timeline: Timeline, path: Path) -> None:
    """Write the Trace Event format, which Perfetto opens, with a track for each SM."""
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "thread_name", "pid": 0, "tid": sm, "args": {"name": f"SM {sm}"}}
        for sm in range(timeline.program.count("sms"))
    ]
    for task, operator in enumerate(timeline.operators):
        begin, end = timeline.begin[task], timeline.end[task]
        waits = {"dependency_us": timeline.dependency[task], "data_us": timeline.data[task]}
        where = {"pid": 0, "tid": int(timeline.sms[task]), "ts": begin, "dur": end - begin}
        events.append({"ph": "X", "name": operator, **where, "args": {"task": task, **waits}})
    path.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}))


def write_picture(timeline: Timeline, path: Path) -> None:
    """Draw layers from the middle of the step. Blank time is spent waiting for a dependency."""
    bodies, ops = operator_bodies(timeline.program), timeline.program.sections.tasks["op"]
    mixers = [op for op, x in enumerate(bodies) if isinstance(x, Attention) or x.keeps_state]
    layer_ends = [timeline.end[ops == op].max() for op in mixers]
    edges = [0, *layer_ends, timeline.end.max()][len(layer_ends) // 2 :][: PICTURE_LAYERS + 1]

    figure = Figure(figsize=(12, 5), layout="constrained")
    axes = figure.subplots()
    left = timeline.begin + timeline.dependency
    visible = (timeline.end > edges[0]) & (left < edges[-1])
    for index, name in enumerate(dict.fromkeys(timeline.operators[visible])):
        shown = visible & (timeline.operators == name)
        widths, color = (timeline.end - left)[shown], colormaps["tab20"](index)
        axes.barh(timeline.sms[shown], widths, 1, left[shown], color=color, label=name)
    axes.set(xlim=(edges[0], edges[-1]), xlabel="µs into the step", ylabel="SM")
    axes.margins(y=0)
    figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=120)
