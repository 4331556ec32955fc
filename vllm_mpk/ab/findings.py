"""What a reader must know before trusting the figures, and the check of --min-speedup."""

from collections.abc import Iterator
from typing import Any

Report = dict[str, Any]
_WIDE = 1.1  # the ratio of an interval's ends, above which "no difference" says little


def problems(report: Report) -> Iterator[str]:
    """Each of these fails --min-speedup, whatever the figures."""
    if report["stopped"]:
        yield f"The run ended early, and only its finished rounds count: {report['stopped']}"
    if failed := sum(failure["count"] for failure in report["failures"]):
        yield f"Failed requests: {failed}. The latencies are those of the others."
    for level in report["levels"]:
        where = f"At concurrency {level['concurrency']}"
        if not level["speedup"]:
            yield f"{where}, fewer than two rounds gave a TPOT for both arms."
        if flipped := sum(round_["switch_flipped"] for round_ in level["rounds"]):
            yield f"{where}, someone else flipped the switch in {_of(flipped, level)}."
        counters = level["arms"][1]["counters"]
        if counters and not counters["megakernel_tokens"]:
            reasons = ", ".join(counters["fallbacks"]) or "nothing was decoded"
            name = report["arms"][1]["name"]
            yield f"{where}, the megakernel made none of the {name} arm's tokens ({reasons})."


def notes(report: Report) -> Iterator[str]:
    baseline, candidate = report["arms"]
    if "reference" in (baseline["backend"], candidate["backend"]):
        yield "The server runs the reference executor on a CPU: this shows correctness, not speed."
    if baseline["model"] != candidate["model"]:
        yield f"The models differ: {baseline['model']} and {candidate['model']}."
    if not candidate["has_plugin"]:
        yield "The candidate runs without the plugin, so none of its tokens is the megakernel's."
    plan = report["plan"]
    done = sum(len(level["rounds"]) for level in report["levels"])
    if done < (planned := plan["rounds"] * len(plan["concurrency"])) and not report["stopped"]:
        yield f"--quick had time for {done} of {planned} rounds."
    for level in report["levels"]:
        where = f"At concurrency {level['concurrency']}"
        if foreign := [n for round_ in level["rounds"] if (n := round_["foreign_tokens"])]:
            yield (
                f"{where}, other traffic shared the server in {_of(len(foreign), level)} "
                f"({sum(foreign):,} tokens or more)."
            )
        gain = level["speedup"]
        if gain and gain["verdict"] == "no difference" and gain["high"] / gain["low"] > _WIDE:
            yield f"{where}, noise could hide a real difference. More rounds narrow the interval."


def gate(report: Report, minimum: float) -> dict[str, Any]:
    measured = {level["concurrency"]: level["speedup"] for level in report["levels"]}
    misses = []
    for concurrency in report["plan"]["concurrency"]:
        if not (gain := measured.get(concurrency)):
            misses.append(f"concurrency {concurrency} has no interval")
        elif gain["low"] < minimum:
            misses.append(f"at concurrency {concurrency} the interval starts at {gain['low']:.3f}")
    if report["problems"]:
        misses.append("the run had problems")
    return {"min_speedup": minimum, "passed": not misses, "misses": misses}


def _of(rounds: int, level: dict[str, Any]) -> str:
    return f"{rounds} of {len(level['rounds'])} rounds"
