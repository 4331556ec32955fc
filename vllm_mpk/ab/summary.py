"""The sentences and tables that the terminal and the page share."""

from dataclasses import dataclass
from typing import Any

from vllm_mpk.ab.plan import RATE
from vllm_mpk.ab.report import Report, level_name

ITL_NOTE = (
    "One streamed chunk may hold several tokens, and ITL is the time between chunks. "
    "Compare TPOT, which counts tokens."
)
TEXT_COLUMNS = ("Verdict", "Arm", "Stage", "Error")  # The others hold numbers.
_LATENCIES = {"TTFT": "ttft_ms", "TPOT": "tpot_ms", "ITL": "itl_ms", "End to end": "e2el_ms"}


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]


def headline(report: Report) -> str:
    baseline, candidate = (arm["name"] for arm in report["arms"])
    baseline = baseline if baseline == "stock" else f"the {baseline}"
    groups: dict[str, list[dict[str, Any]]] = {}
    for level in report["levels"]:
        if level["speedup"]:
            groups.setdefault(level["speedup"]["verdict"], []).append(level)
    if not groups:
        return "Too few rounds for a verdict."
    sentences = []
    for verdict, levels in groups.items():
        where = f"at {level_name(report, *levels)}"
        ratios = [level["speedup"]["ratio"] for level in levels]
        span = " to ".join(dict.fromkeys(_times(end(ratios)) for end in (min, max)))
        wording = {
            "faster": f"The {candidate} is {span} as fast as {baseline} {where}.",
            "slower": f"The {candidate} is slower {where}, at {span} the speed of {baseline}.",
            "no difference": f"No difference {where}.",
        }
        sentences.append(wording[verdict])
    return " ".join(sentences)


def setting(report: Report) -> str:
    plan, arms = report["plan"], report["arms"]
    models = " and ".join(dict.fromkeys(arm["model"] for arm in arms))
    devices = " and ".join(dict.fromkeys(arm["device"] for arm in arms if arm["device"]))
    load = f"{plan['input_len']} random tokens in, {plan['output_len']} out"
    if plan["prompts"]:
        load = f"prompts from {plan['prompts']}, up to {plan['output_len']} tokens out"
        if not plan["caps_output"]:
            load += " unless a request sets its own limit"
    arrivals = "Poisson arrivals, in requests a second" if plan["axis"] == RATE else None
    return " · ".join(filter(None, (models, devices, load, arrivals)))


def gate_line(gate: dict[str, Any]) -> str:
    outcome = "met" if gate["passed"] else "missed: " + "; ".join(gate["misses"])
    return f"--min-speedup {gate['min_speedup']:g} {outcome}."


def axis_title(report: Report) -> str:
    return level_name(report).capitalize()


def level_value(report: Report, entry: dict[str, Any]) -> str:
    return f"{entry[report['plan']['axis']]:g}"


def rounded(value: float) -> str:
    """Keeps three significant digits or more."""
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def tables(report: Report) -> list[Table]:
    return [t for t in (_speedups(report), _latencies(report), _failures(report)) if t.rows]


def _speedups(report: Report) -> Table:
    rows = []
    for level in report["levels"]:
        gain, counters = level["speedup"], level["arms"][1]["counters"]
        rows.append(
            [
                level_value(report, level),
                gain["verdict"] if gain else "too few rounds",
                _times(gain["ratio"], digits=3) if gain else "-",
                f"{gain['low']:.3f} to {gain['high']:.3f}" if gain else "-",
                str(len(level["rounds"])),
                f"{counters['megakernel_share']:.1%}" if counters else "-",
                "{identical} of {compared}".format(**level["agreement"]),
            ]
        )
    columns = [axis_title(report), "Verdict", "Speed-up", "95% interval", "Rounds"]
    return Table("Speed-up in TPOT", [*columns, "Megakernel tokens", "Same output"], rows)


def _latencies(report: Report) -> Table:
    rows = [
        [
            level_value(report, level),
            arm["name"],
            *(_spread(figures[key]) for key in _LATENCIES.values()),
            rounded(figures["output_throughput"]),
            str(figures["failed"]),
        ]
        for level in report["levels"]
        for arm, figures in zip(report["arms"], level["arms"], strict=True)
    ]
    columns = [axis_title(report), "Arm", *_LATENCIES, "Tokens/s", "Failed"]
    return Table("Latency in ms (median/p99) and output throughput", columns, rows)


def _failures(report: Report) -> Table:
    rows = [
        [
            level_value(report, failure),
            *(str(failure[key]) for key in ("arm", "stage", "count")),
            ": ".join(filter(None, (failure["place"], failure["error"]))),
        ]
        for failure in report["failures"]
    ]
    return Table("Failed requests", [axis_title(report), "Arm", "Stage", "Count", "Error"], rows)


def _spread(ms: dict[str, float] | None) -> str:
    if not ms:
        return "-"
    return f"{rounded(ms['median'])}/{rounded(ms['p99'])}"


def _times(ratio: float, digits: int = 2) -> str:
    return f"{ratio:.{digits}f}\N{MULTIPLICATION SIGN}"
