"""This module lays out recorded runs as Markdown, for the docs and for the terminal."""

import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from results import Row, Run

TIMES = "\N{MULTIPLICATION SIGN}"
PACKAGES = {"vllm": "vLLM", "sglang": "SGLang", "flashinfer-python": "FlashInfer"}
HEADLINE_CASES = ("1 x 39", "8 x 39", "8 x 4096")
# In these benchmarks a variant is a precision, which is shown as part of the model's name.
WITH_PRECISION = ("engine", "experts", "first_token", "kernel", "speculation")

# A column's title maps to a format string over a row's fields, or to a function of them.
Columns = dict[str, str | Callable[[Row], str]]


class Layout(NamedTuple):
    columns: Columns
    packages: tuple[str, ...] = ()  # The caption gives their versions, and torch's.
    details: Columns | None = None  # They make a second table, with one line for each run.


_CARD: Columns = {"Card": "{card}"}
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
    "Usual burst": "{usual_burst}",
    "Tokens on stock": "{tokens_on_stock:,}",
    "Start-up check's worst error": "{startup_error:.1%}",
    "Plugin's GPU memory, MB": "{plugin_mb:.0f}",
    "Stock's FP8 GEMM": "`{linear_backend}`",
    "Stock's 4-bit GEMM": "`{four_bit_backend}`",
    "Stock's MoE back end": "`{moe_backend}`",
    "Stock's attention": "`{attention_backend}`",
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
            "Server": "{arm}",
            "Median TPOT": "{median_tpot_ms:.2f}",
            "p99 ITL": "{p99_itl_ms:.1f}",
            "Median TTFT": "{median_ttft_ms:.0f}",
            "p99 TTFT": "{p99_ttft_ms:.0f}",
            "Decode-only tokens from the megakernel": "{megakernel_share:.1%}",
            "Mixed steps over the target": "{missed:,} of {mixed:,}",
        },
        _VLLM,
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
        {"Ranks": "{ranks}", "Steps": "{steps:,}", "Launches with other bits": "{wrong_launches}"}
    ),
    "soak": Layout(
        {
            **_MODEL,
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
    print(f"\n{section([run])}\n", flush=True)


def section(runs: Sequence[Run]) -> str:
    """Lay out one benchmark's runs: their commands, their tables, and where they come from."""
    if not runs:
        return "No run of this benchmark is recorded."
    layout = LAYOUTS[runs[0].benchmark]
    commands = "\n".join(dict.fromkeys(_wrap_command(run.command) for run in runs))
    card = _CARD if len({run.card for run in runs}) > 1 else {}
    parts = [f"```bash\n{commands}\n```", _table({**card, **layout.columns}, rows_of(runs))]
    if layout.details:
        parts.append(_table({**card, **layout.details}, [_fields(run, {}) for run in runs]))
    by_origin: dict[str, list[Run]] = {}
    for run in runs:
        by_origin.setdefault(_origin(run, layout.packages), []).append(run)
    for origin, own in by_origin.items():
        counts = "; ".join(_counts(run, is_named=len(runs) > 1) for run in own)
        parts.append(_wrap(f"{origin} The megakernel's counters: {counts}."))
    return "\n\n".join(parts)


def headline(runs: Sequence[Run]) -> str:
    """The README shows a few greedy cases through vLLM, and batch 1 through the other engines."""
    engines = {"engine": "vLLM", "experts": "vLLM", "sglang": "SGLang", "generate": "transformers"}
    chosen = [
        (run, {**_fields(run, row), "engine": engine})
        for benchmark, engine in engines.items()
        for run in runs
        if run.benchmark == benchmark
        for row in run.rows
        if row["case"] in (HEADLINE_CASES if engine == "vLLM" else HEADLINE_CASES[:1])
        and row.get("sampling", "greedy") == "greedy"
        and row.get("span") != "all"
    ]
    columns: Columns = {
        "Engine": "{engine}",
        **_CARD,
        **_PROMPT,
        "Stock": "{stock_ms:.2f}",
        "Megakernel": "**{megakernel_ms:.2f}**",
        "Floor": "{floor_ms:.2f}",
        **_SPEEDUP,
    }
    return f"{_table(columns, [fields for _, fields in chosen])}\n\nTimes are in ms per token."


def rows_of(runs: Iterable[Run]) -> list[Row]:
    return [_fields(run, row) for run in runs for row in run.rows]


def _fields(run: Run, row: Row) -> Row:
    fields: dict[str, Any] = {"model": _model(run), "variant": run.variant, **run.details, **row}
    fields["card"] = run.card.removeprefix("NVIDIA ").split()[0]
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


def _table(columns: Columns, rows: Sequence[Row]) -> str:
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
    bandwidth = run.details.get("bandwidth_tb_s")
    card = f"{run.card} ({bandwidth:.2f} TB/s)" if bandwidth else run.card
    origin = (
        f"Measured on the {card} at `{run.commit}`, on {run.date[:10]}, with {_join(versions)}."
    )
    return " ".join(filter(None, [origin, run.details.get("note")]))


def _counts(run: Run, is_named: bool) -> str:
    counts = _join([f"{count:,} {name}" for name, count in run.counters.items()])
    name = _model(run) if run.benchmark in WITH_PRECISION else run.variant or _model(run)
    return f"{counts} for {name}" if is_named else counts


def _join(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def _wrap(text: str, width: int = 100, **options: Any) -> str:
    return textwrap.fill(text, width, break_long_words=False, break_on_hyphens=False, **options)


def _wrap_command(command: str) -> str:
    """A line must not break inside quotes, where the shell would keep the backslash."""
    command = re.sub("'.*?'", lambda quoted: quoted[0].replace(" ", "\0"), command)
    lines = (_wrap(line, 98, subsequent_indent=" " * 4) for line in command.splitlines())
    return "\n".join(line.replace("\n", " \\\n") for line in lines).replace("\0", " ")
