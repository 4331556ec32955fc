"""What a compiled decode step consists of, as text and as a picture."""

from collections import Counter
from os import PathLike
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from vllm_mpk import _C
from vllm_mpk.compiler.inspection import operator_bodies, operator_names, task_sms
from vllm_mpk.ops.attention import Attention
from vllm_mpk.runtime.decoder import Decoder


class Operator(NamedTuple):
    name: str
    tasks: int


class Explanation:
    """Describes the program for short contexts. The one for long contexts also splits attention."""

    def __init__(self, decoder: Decoder, check_errors: dict[str, float]) -> None:
        self._program = program = decoder.executors[0].program
        tasks = np.bincount(program.sections.tasks["op"]).tolist()
        self.backend, self.self_check = decoder.backend, check_errors
        self.operators = list(map(Operator, operator_names(program), tasks))
        self.tasks, self.events, self.sms = map(program.count, ("tasks", "events", "sms"))
        self.layers = len(decoder.graph.attentions)
        self.tasks_run = sum(decoder.tasks_run().values())

    def __repr__(self) -> str:
        uses, tasks = Counter[str](), Counter[str]()
        for name, count in self.operators:
            uses[name] += 1
            tasks[name] += count
        width = max(map(len, uses))
        return "\n".join(
            [
                f"{len(self.operators)} operators, {self.tasks} tasks and {self.events} events "
                f"on {self.sms} SMs, for the {self.backend} executor",
                f"{'':{width}}  operators   tasks",
                *(f"{name:{width}}  {uses[name]:9}  {tasks[name]:6}" for name in uses),
            ]
        )

    def draw(self, path: str | PathLike[str] | None = None, layer: int = 0) -> Figure:
        """Draws one layer's task graph, and saves it to `path` in the format of its suffix."""
        shown, sections = self._operators_of(layer), self._program.sections
        tasks, sms = sections.tasks, task_sms(self._program)
        places = np.stack([tasks["op"], sms], 1).astype(float)
        is_shown = np.isin(tasks["op"], shown)
        signallers = np.repeat(np.arange(len(tasks)), tasks["signal_count"])
        signalled = np.concatenate(
            [sections.signals[a : a + n] for a, n in tasks[["first_signal", "signal_count"]]]
        )

        events, edges = [], []
        for event in set(tasks["wait_event"][is_shown].tolist()) - {_C.NONE}:
            waiters = places[is_shown & (tasks["wait_event"] == event)]
            events.append(place := (waiters[:, 0].min() - 0.5, waiters[:, 1].mean()))
            producers = places[signallers[(signalled == event) & is_shown[signallers]]]
            edges += [(place, task) for task in (*producers, *waiters)]

        figure = Figure(figsize=(1.3 * len(shown) + 1, 6), layout="constrained")
        axes = figure.subplots()
        axes.add_collection(LineCollection(edges, colors="0.7", linewidths=0.4, zorder=1))
        size, colors = min(36, 1200 / self.sms), colormaps["tab10"](tasks["op"][is_shown] % 10)
        axes.scatter(tasks["op"][is_shown], sms[is_shown], size, colors, marker="s", label="task")
        columns, heights = np.transpose(events)
        axes.scatter(columns, heights, 16, "black", marker="D", label="event")
        names = [self.operators[op].name.replace(" + ", " +\n") for op in shown]
        axes.set_xticks(shown, names)
        axes.set(title=f"Layer {layer}", ylabel="SM")
        figure.legend(loc="outside right upper")
        if path is not None:
            figure.savefig(path, dpi=120)
        return figure

    def _operators_of(self, layer: int) -> range:
        """A layer ends with the last add to the residual stream before the next one's attention."""
        if layer not in range(self.layers):
            raise ValueError(f"layer is {layer!r}, not one of 0 to {self.layers - 1}")
        bodies, variants = operator_bodies(self._program), self._program.variants
        tasks = self._program.sections.tasks[["op", "body"]].tolist()
        adds = {op for op, body in tasks if "residual" in variants[body].operands}
        attentions = [op for op, body in enumerate(bodies) if isinstance(body, Attention)]
        edges = [
            max((op + 1 for op in adds if op < end), default=0)
            for end in (*attentions, len(bodies))
        ]
        return range(edges[layer], max(edges[layer + 1], attentions[layer] + 1))
