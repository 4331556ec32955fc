"""These short tables pick their rows from the runs of several benchmarks."""

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timedelta
from itertools import product
from typing import NamedTuple

from results import Row, Run

from harness.tables import NO_RUN, THROUGH_VLLM, TIMES, Columns, rows_of, sources, table

EAGLE = "EAGLE-3, 3 drafts, synthetic acceptance"
RATE = 8  # The table of loads shows so many requests a second.
TOGETHER = timedelta(minutes=1)  # Servers that start within this count as one run.

Server = tuple[Row, Run]
Line = tuple[Row, Sequence[Run]]  # It is a row of a table, and the runs that its figures are from.


class Pick(NamedTuple):
    """It names one row of engine.py's."""

    label: str
    model: str
    variant: str = ""
    case: str = "1 x 39"
    sampling: str = "greedy"

    def among(self, runs: Sequence[Run]) -> Line | None:
        """Finds the latest, on any card."""
        for run in sorted(runs, key=lambda run: run.date, reverse=True):
            if run.benchmark in THROUGH_VLLM and run.key[1:3] == (self.model, self.variant):
                for row, fields in zip(run.rows, rows_of([run]), strict=True):
                    if (row["case"], row["sampling"]) == (self.case, self.sampling):
                        return {**fields, "label": self.label}, [run]
        return None


HEADLINE = (
    Pick("Qwen3-0.6B, bf16", "qwen3-0.6b"),
    Pick("Qwen3-8B, bf16", "qwen3-8b"),
    Pick("Qwen3-8B, bf16, losslessly packed by the plugin", "qwen3-8b", "packed"),
    Pick("Qwen3-8B, FP8", "qwen3-8b-fp8-channel"),
    Pick("Qwen3-8B, 4-bit (W4A16)", "qwen3-8b-w4a16"),
    Pick("Qwen3-8B, FP8, with EAGLE-3 (synthetic acceptance)", "qwen3-8b-fp8-channel", EAGLE),
    Pick("Qwen3.5-9B, bf16, a hybrid", "qwen3.5-9b"),
    Pick("Qwen3-30B-A3B, FP8, a mixture of experts", "qwen3-30b-a3b-fp8-block"),
)
LOADS = (
    *(Pick(f"Batch {rows}", "qwen3-8b", case=f"{rows} x 39") for rows in (32, 64, 128)),
    Pick("Batch 32, FP8", "qwen3-8b-fp8-channel", case="32 x 39"),
    Pick(
        "Batch 8, FP8, with EAGLE-3 (synthetic acceptance)", "qwen3-8b-fp8-channel", EAGLE, "8 x 39"
    ),
    Pick("Batch 4, two adapters of rank 16", "qwen3-8b", "2 LoRA adapters of rank 16", "4 x 39"),
    Pick("Qwen3-0.6B, batch 1", "qwen3-0.6b"),
    Pick("Qwen3-0.6B, batch 1, with a repetition penalty", "qwen3-0.6b", sampling="penalty"),
)
_FIGURES: Columns = {
    "Card": "{card}",
    "Stock": "{stock_ms:.2f}",
    "With the plugin": "**{megakernel_ms:.2f}**",
    "Speed-up": "{speedup:.2f}",
}


def headline(runs: Sequence[Run]) -> str:
    rows = [line[0] for pick in HEADLINE if (line := pick.among(runs))]
    caption = "Times are in ms per token, through vLLM, for one greedy request."
    return f"{table({'Model': '{label}', **_FIGURES}, rows)}\n\n{caption}"


def load(runs: Sequence[Run]) -> str:
    lines = [line for pick in LOADS if (line := pick.among(runs))] + [*_under_arrivals(runs)]
    if not lines:
        return NO_RUN
    columns: Columns = {
        "Case": "{label}",
        **_FIGURES,
        "With the plugin": "{megakernel_ms:.2f}",
        "Tokens from the megakernel": "{megakernel_share:.1%}",
        "Steps were": lambda row: "forced" if row["routing"] == "forced" else "",
    }
    caption = (
        "The model is Qwen3-8B in bf16 unless a row says otherwise. Times are in ms. A batch has\n"
        "prompts of 39 tokens, and its time is per token. Arrivals take 1,024 in and 256 out,\n"
        "and their share of tokens is that of the steps without a prompt."
    )
    origins = sources([run for _, own in lines for run in own], ("vllm", "flashinfer-python"))
    return "\n\n".join([table(columns, [row for row, _ in lines]), caption, origins])


def _under_arrivals(runs: Sequence[Run]) -> Iterator[Line]:
    """Each server has a run of its own. Cards and hosts differ, so only those that started together
    are compared."""
    servers = [
        (row, run)
        for run in sorted(runs, key=lambda run: run.date)
        if (run.benchmark, run.model) == ("arrivals", "qwen3-8b")
        for row in rows_of([run])
        if row["rate"] == RATE and "unfinished" not in row
    ]

    def pairs(our_arm: str, stock_arm: str) -> list[tuple[Server, Server]]:
        return [
            (ours, stock)
            for ours, stock in product(servers, repeat=2)
            if (ours[0]["arm"], stock[0]["arm"]) == (our_arm, stock_arm)
            and _ran_together(ours[1], stock[1])
        ]

    def line(label: str, field: str, ours: Server, stock: Server) -> Line:
        figures = {"stock_ms": stock[0][field], "megakernel_ms": ours[0][field]}
        row = {**ours[0], **figures, "label": label, "speedup": stock[0][field] / ours[0][field]}
        return row, [stock[1], ours[1]]

    arrivals = f"{RATE} requests a second"
    if plain := pairs("plugin", "stock"):
        yield line(f"Median TPOT at {arrivals}", "median_tpot_ms", *plain[-1])
    if paced := pairs("target", "tuned"):
        ours, tuned = min(paced, key=lambda x: abs(x[0][0]["p99_itl_ms"] - x[1][0]["p99_itl_ms"]))
        target, tokens = ours[0]["target_ms"], tuned[0]["batched_tokens"]
        setting = f"at {arrivals}: a target of {target:g} ms against {tokens} tokens a step"
        yield line(f"p99 ITL {setting}", "p99_itl_ms", ours, tuned)
        yield line(f"Median TTFT {setting}", "median_ttft_ms", ours, tuned)


def _ran_together(one: Run, other: Run) -> bool:
    first, second = (datetime.fromisoformat(x.details["started"]) for x in (one, other))
    return one.card == other.card and abs(first - second) < TOGETHER


def targets(runs: Sequence[Run]) -> str:
    """Shows the kernel as Hopper ran other targets' code, and its own code for the same models."""
    kernels = [run for run in runs if run.benchmark == "kernel"]
    models = {(run.model, run.variant) for run in kernels if " as " in run.card}
    chosen = [run for run in kernels if (run.model, run.variant) in models]
    if not chosen:
        return NO_RUN
    chosen.sort(
        key=lambda run: (run.model, run.variant, int(run.details["target"].removeprefix("sm_")))
    )
    columns: Columns = {
        "Model": "{model}",
        f"Batch {TIMES} context": "{case}",
        "Code": "{target}",
        "Card": "{card}",
        "SMs": "{sms}",
        "Megakernel": "{megakernel_ms:.3f}",
        "Floor": "{floor_ms:.3f}",
        "Share of the floor": lambda row: f"{row['floor_ms'] / row['megakernel_ms']:.0%}",
    }
    return f"{table(columns, rows_of(chosen))}\n\n{sources(chosen, ())}"


SUMMARIES: dict[str, Callable[[Sequence[Run]], str]] = {
    "headline": headline,
    "load": load,
    "targets": targets,
}
