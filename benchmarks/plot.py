"""Draw the greedy rows of the first table in docs/benchmarks.md."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
BARS = {"Stock": "tab:gray", "Megakernel": "tab:blue", "Floor": "tab:green"}


def first_table(page: str) -> list[dict[str, str]]:
    table = next(block for block in page.split("\n\n") if block.startswith("|"))
    header, _, *rows = (
        [cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines()
    )
    return [dict(zip(header, row, strict=True)) for row in rows]


def main() -> None:
    table = first_table((DOCS / "benchmarks.md").read_text("utf-8"))
    rows = [row for row in table if row["Sampling"] == "greedy"]
    figure = Figure(figsize=(9, 6), layout="constrained")
    axes, places = figure.subplots(), np.arange(len(rows))
    for offset, (name, color) in enumerate(BARS.items(), -1):
        times = [float(row[name]) for row in rows]
        bars = axes.barh(places + 0.28 * offset, times, 0.28, color=color, label=name)
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
    axes.set_yticks(places, [f"{row['Model']}, {row['Batch × prompt']}" for row in rows])  # noqa: RUF001
    axes.set(xlabel="ms per token, through vLLM on an H100")
    axes.invert_yaxis()
    axes.legend()
    figure.savefig(DOCS / "decode.png", dpi=110)


if __name__ == "__main__":
    main()
