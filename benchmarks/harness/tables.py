"""This module lays out recorded runs as Markdown, for the docs and for the terminal."""

import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from results import Row, Run

TIMES = "\N{MULTIPLICATION SIGN}"
NO_RUN = "No run of this benchmark is recorded."
PACKAGES = {"vllm": "vLLM", "sglang": "SGLang", "flashinfer-python": "FlashInfer"}
THROUGH_VLLM = ("engine", "experts", "speculation")  # engine.py records one of these for a model.
# In these benchmarks a variant is a precision, which is shown as part of the model's name.
WITH_PRECISION = (*THROUGH_VLLM, "first_token", "sweep", "turns", "start_up", "kernel")

# A column's title maps to a format string over a row's fields, or to a function of them.
Columns = dict[str, str | Callable[[Row], str]]


class Layout(NamedTuple):
    columns: Columns
    packages: tuple[str, ...] = ()  # The caption gives their versions, and torch's.
    details: Columns | None = None  # They make a second table, with one line for each run.
    order: tuple[str, ...] = ()  # The rows of all runs are sorted by these fields.


_MODEL: Columns = {"Model": "{model}"}
_PROMPT: Columns = {**_MODEL, f"Batch {TIMES} prompt": "{case}"}
_CONTEXT: Columns = {f"Batch {TIMES} context": "{case}"}
_ARMS: Columns = {"Stock": "{stock_ms:.3f}", "Megakernel": "{megakernel_ms:.3f}"}
_FLOOR: Columns = {"Floor": "{floor_ms:.3f}"}
_SPEEDUP: Columns = {"Speed-up": "{speedup:.2f}"}
_SHARE: Columns = {"Tokens from the megakernel": "{megakernel_share:.1%}"}
_VLLM = ("vllm", "flashinfer-python")
_ENGINES: Columns = {
    **_MODEL,
    "Steps were": "{routing}",
    "Plugin's GPU memory, MB": "{plugin_mb:.0f}",
    "Stock's FP8 GEMM": "`{linear_backend}`",
    "Stock's 4-bit GEMM": "`{four_bit_backend}`",
    "Stock's MoE back end": "`{moe_backend}`",
}

LAYOUTS = {
    "engine": Layout(
        {**_PROMPT, "Sampling": "{sampling}", **_ARMS, **_FLOOR, **_SPEEDUP}, _VLLM, _ENGINES
    ),
    "speculation": Layout(
        {
            **_PROMPT,
            "Sampling": "{sampling}",
            "Tokens a round, stock": "{stock_length:.2f} ({acceptance})",
            "Tokens a round, megakernel": "{megakernel_length:.2f} ({acceptance})",
            **_ARMS,
            **_SPEEDUP,
            **_SHARE,
        },
        _VLLM,
        _ENGINES,
    ),
    "first_token": Layout(
        {**_MODEL, "Stock": "{stock_ms:.1f}", "Megakernel": "{megakernel_ms:.1f}"}, _VLLM
    ),
    "experts": Layout(
        {
            **_PROMPT,
            "Sampling": "{sampling}",
            "Distinct experts a layer": "{experts_per_layer:.1f}",
            **_ARMS,
            **_FLOOR,
            **_SPEEDUP,
        },
        _VLLM,
        _ENGINES,
    ),
    "live_server": Layout(
        {
            **_MODEL,
            "Engine": "{variant}",
            "Concurrency": "{concurrency}",
            **_ARMS,
            "Speed-up": "{speedup:.3f}",
            **_SHARE,
        }
    ),
    "arrivals": Layout(
        {
            **_MODEL,
            "Requests a second": "{rate:g}",
            "Server": "{variant}",
            "Median TPOT": "{median_tpot_ms:.2f}",
            "p99 ITL": "{p99_itl_ms:.1f}",
            "Median TTFT": "{median_ttft_ms:.0f}",
            "p99 TTFT": "{p99_ttft_ms:.0f}",
            "Decode-only tokens from the megakernel": "{megakernel_share:.1%}",
            "Mixed steps over the target": "{missed:,} of {mixed:,}",
            "Requests cut off": "{unfinished} of {requests}",
        },
        _VLLM,
        order=("card", "model", "rate"),
    ),
    "sweep": Layout(
        {
            **_PROMPT,
            "Stock": "{stock_ms:.3f}",
            "With the plugin": "{megakernel_ms:.3f}",
            "Speed-up": "{speedup:.3f}",
            "Spread of the starts": "{spread:.1%}",
            **_SHARE,
        },
        _VLLM,
    ),
    "turns": Layout(
        {
            **_MODEL,
            "Cached tokens": "{cached:,}",
            "New tokens": "{new}",
            "Stock": "{stock_ms:.2f}",
            "With the plugin": "{megakernel_ms:.2f}",
            **_SPEEDUP,
            "Medians": "{stock_median_ms:.2f} and {megakernel_median_ms:.2f}",
            "Prompt tokens that the megakernel took": "{megakernel_share:.0%}",
        },
        _VLLM,
    ),
    "start_up": Layout(
        {
            **_MODEL,
            "Cache": "{cache}",
            "Seconds that the plugin adds": "{seconds:.1f}",
            "By phase": lambda x: ", ".join(f"{name} {s:.1f}" for name, s in x["phases"].items()),
            "Plugin's GPU memory, MB": "{plugin_mb:.0f}",
        },
        _VLLM,
    ),
    "accuracy": Layout(
        {
            **_MODEL,
            "Form": lambda x: x["variant"] or "bf16",
            "Weights in FP8": "{fp8_share:.0%}",
            "Weights in 4 bits": "{four_bit_share:.0%}",
            "Stock compiled": lambda x: "yes" if x.get("compiled", True) else "no",
            "Tokens": "{tokens:,}",
            "Stock's KL": "{stock_kl:.3e}",
            "Megakernel's KL": "{megakernel_kl:.3e}",
            "Difference": lambda x: f"{x['megakernel_kl'] - x['stock_kl']:+.1e}",
            "Standard error": "{standard_error:.1e}",
            "Stock's top-1 misses": "{stock_top1_wrong:,}",
            "Megakernel's": "{megakernel_top1_wrong:,}",
            "On both": "{both_top1_wrong:,}",
        },
        ("vllm", "transformers"),
    ),
    "sglang": Layout({**_PROMPT, **_ARMS, **_SPEEDUP}, ("sglang", "flashinfer-python")),
    "generate": Layout(
        {
            **_PROMPT,
            "Tokens timed": "{span}",
            "transformers": "{stock_ms:.3f}",
            "`generate`": "{megakernel_ms:.3f}",
            **_SPEEDUP,
            "Kernel alone": "{kernel_ms:.3f}",
            "Above the kernel": lambda x: f"{x['megakernel_ms'] / x['kernel_ms'] - 1:.1%}",
        },
        ("transformers",),
    ),
    "kernel": Layout(
        {
            **_MODEL,
            **_CONTEXT,
            "Megakernel": "{megakernel_ms:.3f}",
            **_FLOOR,
            "Share of the bandwidth": lambda x: f"{x['floor_ms'] / x['megakernel_ms']:.0%}",
        },
        details={
            **_MODEL,
            "Weights read at batch 1, GB": "{weights_gb:.2f}",
            "Programs and workspaces, MB": "{workspace_mb:.0f}",
            "Cold compile, s": "{compile_seconds:.0f}",
        },
    ),
    "compile_scaling": Layout(
        {
            "Shape": "{model}",
            "Ranks": "{ranks}",
            "Layers": "{layers}",
            "Tasks": "{tasks:,}",
            "Trace, s": "{trace_seconds:.1f}",
            "Compile and verify, s": "{compile_seconds:.1f}",
            "Peak memory, GB": "{peak_gb:.2f}",
            "Above the imports, GB": "{added_gb:.2f}",
        },
        ("transformers",),
    ),
    "stress": Layout(
        {
            "With": lambda x: "" if x["variant"].startswith("tp=") else x["variant"],
            "Ranks": "{ranks}",
            "Steps": "{steps:,}",
            "Launches with other bits": "{wrong_launches}",
        }
    ),
    "soak": Layout(
        {
            **_MODEL,
            "With": "{variant}",
            "Seconds": "{seconds:.0f}",
            "Requests finished": "{whole:,}",
            "Aborted on purpose": "{aborted:,}",
            "Lost": "{lost}",
            "Preemptions": "{preemptions:,}",
            "Flips": "{flips}",
            "Host memory, MiB": "{host_mib[0]:,} to {host_mib[1]:,}",
            "GPU memory, MiB": "{gpu_mib[0]:,} to {gpu_mib[1]:,}",
        },
        ("vllm",),
    ),
    "parallel": Layout(
        {**_PROMPT, "GPUs": "{ranks}", "Stock with NCCL": "{nccl_ms:.3f}", **_ARMS, **_SPEEDUP},
        _VLLM,
    ),
    "overlap": Layout(
        {
            **_MODEL,
            "Ranks": "{ranks}",
            **_CONTEXT,
            "GEMM": "`{projection}`",
            "Pieces summed before its end": "{early_pieces} of {pieces}",
            "The first, µs before": "{earliest_us:.1f}",
            "The last, µs after": "{latest_us:.1f}",
        }
    ),
    "latency_model": Layout(
        {
            **_MODEL,
            "GPUs": "{ranks}",
            **_CONTEXT,
            "A layer as timed, µs": "{layer_us:.1f}",
            "Modelled ms per token": "{least_ms:.2f} to {most_ms:.2f}",
            "Floor": "{floor_ms:.2f}",
        }
    ),
}


def show(run: Run) -> None:
    layout = LAYOUTS[run.benchmark]
    parts = [table(layout.columns, rows_of([run])), *_details([run], layout)]
    print("", *parts, _origin(run, layout.packages), "", sep="\n\n", flush=True)


def section(runs: Sequence[Run]) -> str:
    """Lay out one benchmark's runs, and where they come from."""
    if not runs:
        return NO_RUN
    layout = LAYOUTS[runs[0].benchmark]
    rows = sorted(rows_of(runs), key=lambda row: [row[field] for field in layout.order])
    figures = table({**_card_column(runs), **layout.columns}, rows)
    return f"{figures}\n\n{sources(runs, layout.packages, _details(runs, layout))}"


def sources(runs: Sequence[Run], packages: tuple[str, ...], more: Sequence[str] = ()) -> str:
    """Fold the runs' commands and origins away, under the names of their cards."""
    cards = _join(sorted({short_name(run.card).partition(" as ")[0] for run in runs}))
    commands = "\n".join(dict.fromkeys(_wrap_command(run.command) for run in runs))
    origins = dict.fromkeys(_wrap(_origin(run, packages)) for run in runs)
    title = f"<details><summary>Measured on the {cards}: commands and versions</summary>"
    return "\n\n".join([title, f"```bash\n{commands}\n```", *more, *origins, "</details>"])


def short_name(card: str) -> str:
    """A Hopper GPU that ran another card's code is, say, an "H200 as A100"."""
    names = (re.sub(r"NVIDIA |GeForce |-SXM.*| \d+GB.*", "", x) for x in card.split(" as "))
    return " as ".join(names)


def _card_column(runs: Sequence[Run]) -> Columns:
    return {"Card": "{card}"} if len({run.card for run in runs}) > 1 else {}


def _details(runs: Sequence[Run], layout: Layout) -> list[str]:
    if not layout.details:
        return []
    return [table({**_card_column(runs), **layout.details}, [_fields(run, {}) for run in runs])]


def rows_of(runs: Iterable[Run]) -> list[Row]:
    return [_fields(run, row) for run in runs for row in run.rows]


def _fields(run: Run, row: Row) -> Row:
    fields: dict[str, Any] = {"model": _model(run), "variant": run.variant, **run.details, **row}
    fields["card"] = short_name(run.card)
    if "stock_ms" in row:
        fields.setdefault("speedup", row["stock_ms"] / row["megakernel_ms"])
    if "case" in row:
        case = re.sub(r"\d+", lambda number: f"{int(number[0]):,}", row["case"])
        fields["case"] = case.replace("x", TIMES)
    return fields


def _model(run: Run) -> str:
    """The folders in benchmarks/models have the published names in lower case."""
    name = run.model
    if name.islower() and not name.startswith("gpt-oss"):
        name = re.sub("Fp8|Awq", lambda word: word[0].upper(), name.title())
    return f"{name} ({run.variant})" if run.variant and run.benchmark in WITH_PRECISION else name


def table(columns: Columns, rows: Sequence[Row]) -> str:
    def cell(column: str | Callable[[Row], str], row: Row) -> str:
        try:
            return column.format_map(row) if isinstance(column, str) else column(row)
        except KeyError:  # The run did not measure this.
            return ""

    cells = ([title, *(cell(column, row) for row in rows)] for title, column in columns.items())
    measured = [column for column in cells if any(column[1:])]
    header, *body = (f"| {' | '.join(line)} |" for line in zip(*measured, strict=True))
    return "\n".join([header, "|---" * len(measured) + "|", *body])


def _origin(run: Run, packages: tuple[str, ...]) -> str:
    versions = [
        f"{PACKAGES.get(name, name)} {run.versions[name]}"
        if name in run.versions
        else f"no {PACKAGES.get(name, name)}"
        for name in (*packages, "torch")
    ]
    bandwidth, card = run.details.get("bandwidth_tb_s"), short_name(run.card)
    card += f" ({bandwidth:.2f} TB/s)" if bandwidth else ""
    origin = f"{card} at `{run.commit}`, on {run.date[:10]}, with {_join(versions)}."
    return " ".join(filter(None, [origin, run.details.get("note")]))


def _join(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def _wrap(text: str, width: int = 100, **options: Any) -> str:
    return textwrap.fill(text, width, break_long_words=False, break_on_hyphens=False, **options)


def _wrap_command(command: str) -> str:
    """A line must not break inside quotes, where the shell would keep the backslash."""
    command = re.sub("'.*?'", lambda quoted: quoted[0].replace(" ", "\0"), command)
    lines = (_wrap(line, 98, subsequent_indent=" " * 4) for line in command.splitlines())
    return "\n".join(line.replace("\n", " \\\n") for line in lines).replace("\0", " ")
