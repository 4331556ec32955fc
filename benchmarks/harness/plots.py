"""The docs' plots. Each picture keeps all that it shows as JSON, since its pixels depend on the
version of matplotlib and so cannot say whether it is out of date."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, ScalarFormatter
from PIL import Image
from results import Run

from harness.tables import rows_of

BARS = {
    "stock_ms": ("Stock", "tab:gray"),
    "megakernel_ms": ("Megakernel", "tab:blue"),
    "floor_ms": ("Floor", "tab:green"),
}
PANELS = {"median_tpot_ms": "Median TPOT", "p99_itl_ms": "p99 ITL", "median_ttft_ms": "Median TTFT"}
COLORS = {"stock": "tab:gray", "tuned": "tab:gray", "plugin": "tab:blue", "target": "tab:blue"}
MARKERS = "os^vD"


class Plot(NamedTuple):
    select: Callable[[Sequence[Run]], Any]  # It gives the data, which is empty if no run has any.
    draw: Callable[[Any], Figure]

    def is_current(self, path: Path, runs: Sequence[Run]) -> bool:
        data = self.select(runs)
        if not path.exists():
            return not data
        with Image.open(path) as picture:
            return picture.info.get("Description") == json.dumps(data)

    def save(self, path: Path, runs: Sequence[Run]) -> None:
        if data := self.select(runs):
            self.draw(data).savefig(path, dpi=110, metadata={"Description": json.dumps(data)})
        else:
            path.unlink()


def _decode_cases(runs: Sequence[Run]) -> dict[str, list[Any]]:
    runs = [run for run in runs if run.benchmark in ("engine", "experts")]
    rows = [row for row in rows_of(runs) if row["sampling"] == "greedy"]
    return {
        "labels": [f"{row['card']}, {row['model']}, {row['case']}" for row in rows],
        **{field: [row[field] for row in rows] for field in BARS},
    }


def _draw_bars(data: dict[str, list[Any]]) -> Figure:
    figure = Figure(figsize=(9, 1 + len(data["labels"]) / 2), layout="constrained")
    axes, places = figure.subplots(), np.arange(len(data["labels"]))
    for offset, (field, (name, color)) in enumerate(BARS.items(), -1):
        bars = axes.barh(places + 0.28 * offset, data[field], 0.28, color=color, label=name)
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
    axes.set_yticks(places, data["labels"])
    axes.set(xlabel="ms per token, through vLLM")
    axes.margins(x=0.08, y=0.02)
    axes.invert_yaxis()
    axes.legend()
    return figure


def _servers(runs: Sequence[Run]) -> dict[str, list[dict[str, Any]]]:
    """Gives each server's curves, by model and card. An overloaded server has no steady figures."""
    servers = defaultdict(list)
    for run in runs:
        if run.benchmark != "arrivals":
            continue
        if rows := [row for row in rows_of([run]) if "unfinished" not in row]:
            curves = {field: [row[field] for row in rows] for field in ("rate", *PANELS)}
            own = {"name": run.variant, "arm": run.details["arm"], **curves}
            servers[f"{rows[0]['model']} on the {rows[0]['card']}"].append(own)
    return servers


def _draw_curves(data: dict[str, list[dict[str, Any]]]) -> Figure:
    figure = Figure(figsize=(11, 3.8 * len(data)), layout="constrained")
    parts = figure.subfigures(len(data), squeeze=False).flat
    for part, (title, servers) in zip(parts, data.items(), strict=True):
        part.suptitle(title)
        for axes, (field, name) in zip(part.subplots(1, len(PANELS)), PANELS.items(), strict=True):
            for index, server in enumerate(servers):
                is_paced = server["arm"] in ("target", "tuned")
                style = MARKERS[index % len(MARKERS)] + ("--" if is_paced else "-")
                axes.plot(server["rate"], server[field], style, color=COLORS[server["arm"]])
            rates = sorted({rate for server in servers for rate in server["rate"]})
            axes.set(xlabel="Requests a second", ylabel=f"{name}, ms", xticks=rates)
            axes.grid(alpha=0.3)
            if field == "median_ttft_ms":  # Near saturation, a queue makes it many times as long.
                axes.set_yscale("log")
                axes.yaxis.set(
                    major_locator=LogLocator(subs=(1, 2, 5)),
                    major_formatter=ScalarFormatter(),
                    minor_formatter=NullFormatter(),
                )
            else:
                axes.set_ylim(bottom=0)
        names = [server["name"] for server in servers]
        part.legend(axes.lines, names, loc="outside lower center", ncols=len(names), frameon=False)
    return figure


PLOTS = {
    "docs/decode.png": Plot(_decode_cases, _draw_bars),
    "docs/arrivals.png": Plot(_servers, _draw_curves),
}
