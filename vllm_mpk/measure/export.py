"""Writes a timeline as a Perfetto trace and as a picture."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from vllm_mpk.measure.timeline import Timeline

PICTURE_LAYERS = 2


def write_trace(timeline: Timeline, path: Path) -> None:
    """In the Trace Event format, with a track for each SM."""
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
    """Layers from the middle of the step. Blank time is spent waiting for a dependency."""
    attention = timeline.operators == "attention"
    ops = timeline.program.sections.tasks["op"]
    layer_ends = [timeline.end[ops == op].max() for op in np.unique(ops[attention])]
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
