"""Rewrite the tables in the README and the docs, and draw the plots, from benchmarks/results.json.

A table stands between `<!-- results: NAME -->` and `<!-- /results -->`. NAME is a benchmark's, or
one of the summaries: `headline`, `load` or `targets`.
"""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path

from harness.plots import PLOTS
from harness.summaries import SUMMARIES
from harness.tables import LAYOUTS, section
from results import ROOT, Run, load

BLOCK = re.compile(r"(<!-- results: (\w+) -->\n).*?(<!-- /results -->)", re.DOTALL)
ARRIVALS_PLOT = "![TPOT, ITL and TTFT against the rate of arrivals, for each server](arrivals.png)"


def pages(root: Path) -> list[Path]:
    return [root / "README.md", *sorted(root.glob("docs/*.md"))]


def small_first(runs: list[Run]) -> list[Run]:
    """Sorts each card's runs. The floor of a run's first case stands for the size of its model."""
    return sorted(runs, key=lambda run: (run.card, run.rows[0].get("floor_ms", 0)))


def block(name: str, runs: list[Run]) -> str:
    if name in SUMMARIES:
        return SUMMARIES[name](runs)
    if name not in LAYOUTS:
        raise ValueError(f"a page asks for the results of {name}, which has no layout")
    own = [run for run in runs if run.benchmark == name]
    return f"{ARRIVALS_PLOT}\n\n{section(own)}" if name == "arrivals" and own else section(own)


def filled(page: str, runs: list[Run]) -> str:
    return BLOCK.sub(lambda found: f"{found[1]}{block(found[2], runs)}\n{found[3]}", page)


def outdated(root: Path, runs: list[Run]) -> Iterator[Path]:
    runs = small_first(runs)
    for page in pages(root):
        if filled(text := page.read_text("utf-8"), runs) != text:
            yield page
    for name, plot in PLOTS.items():
        if not plot.is_current(root / name, runs):
            yield root / name


def update(root: Path, runs: list[Run]) -> None:
    runs = small_first(runs)
    for path in outdated(root, runs):
        name = str(path.relative_to(root))
        if name in PLOTS:
            PLOTS[name].save(path, runs)
        else:
            path.write_text(filled(path.read_text("utf-8"), runs), "utf-8")
        print(f"Rewrote {name}")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    update(ROOT, load())


if __name__ == "__main__":
    main()
