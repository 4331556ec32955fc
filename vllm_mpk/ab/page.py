"""Renders a report as one HTML file that needs nothing else."""

import io
from base64 import b64encode
from typing import Any

import jinja2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vllm_mpk.ab import summary
from vllm_mpk.ab.report import Report, upgraded

_COLORS = ("#9aa5b1", "#2563eb")  # These are the baseline's and the candidate's.
_INK = "#1f2933"


def render(report: Report) -> str:
    """Returns the HTML for a loaded report.json."""
    report = upgraded(report)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("vllm_mpk.ab", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    svg = b64encode(_plots(report)).decode()
    return environment.get_template("report.html").render(report=report, summary=summary, svg=svg)


def _plots(report: Report) -> bytes:
    """Returns all the plots as one SVG."""
    levels, names = report["levels"], [arm["name"] for arm in report["arms"]]
    figure = Figure(figsize=(11.5, 3.4), layout="constrained")
    gain, tpot, throughput = figure.subplots(1, 3, gridspec_kw={"wspace": 0.06})
    _speedups(gain, levels, report["plan"]["band"])
    arms = [[level["arms"][i] for level in levels] for i in (0, 1)]
    _bars(tpot, [[(f["tpot_ms"] or {}).get("median", np.nan) for f in arm] for arm in arms])
    _bars(throughput, [[f["output_throughput"] for f in arm] for arm in arms])
    figure.legend(tpot.containers, names, loc="outside lower right", ncols=2, frameon=False)
    for axes, title in {
        gain: "Speed-up: rounds and 95% interval",
        tpot: "Median TPOT, ms (lower is better)",
        throughput: "Output tokens/s (higher is better)",
    }.items():
        axes.set_title(title, loc="left", fontsize=10.5, fontweight="bold", color=_INK)
        axes.set_xticks(range(len(levels)), [summary.level_value(report, x) for x in levels])
        axes.set_xlim(-0.6, len(levels) - 0.4)
        axes.set_xlabel(summary.axis_title(report), color=_INK)
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.spines["bottom"].set_color(_COLORS[0])
        axes.tick_params(length=0, labelsize=9, labelcolor=_INK)
        axes.grid(axis="y", color="#e4e7eb")
        axes.set_axisbelow(True)
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return svg.getvalue()


def _speedups(axes: Axes, levels: list[dict[str, Any]], band: float) -> None:
    axes.axhspan(1 - band, 1 + band, color=_COLORS[0], alpha=0.25, linewidth=0)
    axes.axhline(1, color=_COLORS[0], linewidth=1)
    for x, level in enumerate(levels):
        ratios = [round_["speedup"] or np.nan for round_ in level["rounds"]]
        across = x + np.linspace(-0.34, -0.14, len(ratios))
        axes.plot(across, ratios, ".", color=_COLORS[1], alpha=0.4, markersize=5)
        if gain := level["speedup"]:
            ratio = gain["ratio"]
            reach = [[ratio - gain["low"]], [gain["high"] - ratio]]
            axes.errorbar(x, ratio, reach, fmt="o", color=_COLORS[1], capsize=4, markersize=5)
            axes.text(x + 0.1, ratio, f"{ratio:.2f}", va="center", fontsize=9, color=_INK)
    axes.margins(y=0.15)


def _bars(axes: Axes, arms: list[list[float]]) -> None:
    for values, color, shift in zip(arms, _COLORS, (-0.21, 0.21), strict=True):
        bars = axes.bar(np.arange(len(values)) + shift, values, width=0.4, color=color)
        axes.bar_label(bars, fmt=summary.rounded, padding=2, fontsize=7.5, color=_INK)
    axes.margins(y=0.12)
