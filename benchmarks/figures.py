"""Rewrite the tables in the README and the docs, and draw the plot, from benchmarks/results.json.

A table stands between `<!-- results: NAME -->` and `<!-- /results -->`. NAME is a benchmark's, or
`headline`.
"""

import argparse
import json
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from harness.tables import LAYOUTS, headline, rows_of, section
from matplotlib.figure import Figure
from PIL import Image
from results import ROOT, Run, load

BLOCK = re.compile(r"(<!-- results: (\w+) -->\n).*?(<!-- /results -->)", re.DOTALL)
BARS = {
    "stock_ms": ("Stock", "tab:gray"),
    "megakernel_ms": ("Megakernel", "tab:blue"),
    "floor_ms": ("Floor", "tab:green"),
}
PLOT = "docs/decode.png"


def pages(root: Path) -> list[Path]:
    return [root / "README.md", *sorted(root.glob("docs/*.md"))]


def small_first(runs: list[Run]) -> list[Run]:
    """Sorts each card's runs. The floor of a run's first case stands for the size of its model."""
    return sorted(runs, key=lambda run: (run.card, run.rows[0].get("floor_ms", 0)))


def filled(page: str, runs: list[Run]) -> str:
    runs = small_first(runs)

    def fill(block: re.Match[str]) -> str:
        start, name, end = block.groups()
        if name != "headline" and name not in LAYOUTS:
            raise ValueError(f"a page asks for the results of {name}, which has no layout")
        own = [run for run in runs if run.benchmark == name]
        return f"{start}{headline(runs) if name == 'headline' else section(own)}\n{end}"

    return BLOCK.sub(fill, page)


def plotted(runs: list[Run]) -> str:
    """Return all that the plot shows, as JSON. The picture keeps it, since its pixels depend on
    the version of matplotlib and so cannot say whether it is out of date."""
    runs = [run for run in small_first(runs) if run.benchmark in ("engine", "experts")]
    rows = [row for row in rows_of(runs) if row.get("sampling", "greedy") == "greedy"]
    return json.dumps(
        {
            "labels": [f"{row['card']}, {row['model']}, {row['case']}" for row in rows],
            **{field: [row[field] for row in rows] for field in BARS},
        }
    )


def draw(description: str, path: Path) -> None:
    data = json.loads(description)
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
    figure.savefig(path, dpi=110, metadata={"Description": description})


def outdated(root: Path, runs: list[Run]) -> Iterator[Path]:
    for page in pages(root):
        if filled(text := page.read_text("utf-8"), runs) != text:
            yield page
    with Image.open(root / PLOT) as picture:
        is_current = picture.info.get("Description") == plotted(runs)
    if not is_current:
        yield root / PLOT


def update(root: Path, runs: list[Run]) -> None:
    for path in outdated(root, runs):
        if path.suffix == ".md":
            path.write_text(filled(path.read_text("utf-8"), runs), "utf-8")
        else:
            draw(plotted(runs), path)
        print(f"Rewrote {path.relative_to(root)}")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    update(ROOT, load())


if __name__ == "__main__":
    main()
