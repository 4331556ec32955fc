"""Builds the report. It is plain JSON, and the terminal and the page are drawn from it alone."""

import importlib.metadata
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict
from datetime import UTC, datetime
from os.path import commonprefix
from pathlib import Path
from typing import Any

from vllm_mpk.ab.experiment import Arm, Experiment, Failure, Round, Turn
from vllm_mpk.ab.plan import CONCURRENCY, RATE, name_of
from vllm_mpk.ab.stats import BAND, figures, median_tpot, speedup

Report = dict[str, Any]
FORMAT = 2
_SAMPLES = 2
_EXCERPT_CHARACTERS = 100
_WIDE = 1.1  # If an interval's ends differ by more than this ratio, "no difference" says little.


def build_report(
    experiment: Experiment, prompts: Path | None, minimum: float | None, stopped: str | None
) -> Report:
    plan = experiment.plan
    first, second = (arm.server.address for arm in experiment.arms)
    by_level = itertools.groupby(experiment.rounds, lambda round_: round_.level)
    settings = _settings_sent(experiment)
    report = {
        "format": FORMAT,
        "version": importlib.metadata.version("vllm-mpk"),
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "arms": [_arm(arm) for arm in experiment.arms],
        "plan": {
            "axis": plan.axis,
            plan.axis: list(plan.levels),
            "rounds": plan.rounds,
            **({"turn_seconds": plan.turn_seconds} if plan.axis == RATE else {"waves": plan.waves}),
            "prompts": prompts and prompts.name,
            "input_len": None if prompts else plan.input_len,
            "output_len": plan.output_len,
            "caps_output": plan.caps_output or not any("max_tokens" in x for x in settings),
            "settings": sorted({first.quote(name) for fields in settings for name in fields}),
            "band": BAND,
        },
        "levels": [
            level(plan.axis, list(rounds), lambda text: first.redact(second.redact(text)))
            for _, rounds in by_level
        ],
        "failures": _failures(plan.axis, experiment.failures),
        "stopped": stopped,
    }
    report["problems"] = list(_problems(report))
    report["notes"] = [*_notes(report), *_replaced_models(experiment)]
    report["gate"] = minimum and gate(report, minimum)
    return report


def upgraded(report: Report) -> Report:
    """Returns a stored report in today's format, and leaves the argument as it is."""
    if (found := report.get("format")) not in (1, FORMAT):
        raise ValueError(f"this version reads report formats 1 to {FORMAT}, not {found}")
    if found == FORMAT:
        return report
    # Format 1 knew only concurrencies, and its earliest reports lack the other two keys.
    plan = {"axis": CONCURRENCY, "caps_output": True, "settings": [], **report["plan"]}
    return {**report, "format": FORMAT, "plan": plan}


def _arm(arm: Arm) -> dict[str, Any]:
    status, quote = arm.switch.found if arm.switch else {}, arm.server.address.quote
    return {
        "name": arm.name,
        "url": arm.server.url,
        "model": quote(arm.models.default),
        "has_plugin": bool(status),
        "enabled": status.get("enabled", False) if arm.flips_to is None else arm.flips_to,
        "backend": status.get("backend"),
        "device": status.get("device") and quote(status["device"]),
    }


def _settings_sent(experiment: Experiment) -> list[dict[str, Any]]:
    return [x.prompt.settings for round_ in experiment.rounds for x in round_.turns[0].replies]


def _replaced_models(experiment: Experiment) -> list[str]:
    named = [fields["model"] for fields in _settings_sent(experiment) if "model" in fields]
    notes = {
        arm.server.address.quote(f"Requests that name the model {name} went to {chosen}.")
        for arm, name in itertools.product(experiment.arms, named)
        if (chosen := arm.models.choose(name)) != name
    }
    return sorted(notes)


def _failures(axis: str, failures: list[Failure]) -> list[dict[str, Any]]:
    entries = [{**asdict(failure), "count": count} for failure, count in Counter(failures).items()]
    return [{axis: entry.pop("level"), **entry} for entry in entries]


def level(axis: str, rounds: list[Round], redact: Callable[[str], str]) -> dict[str, Any]:
    """Reduces one level's rounds to its entry in the report."""
    entries = [round_entry(round_) for round_ in rounds]
    gain = speedup([entry["speedup"] for entry in entries if entry["speedup"]])
    return {
        axis: rounds[0].level,
        "speedup": gain and asdict(gain),
        "arms": [_arm_figures([round_.turns[i] for round_ in rounds]) for i in (0, 1)],
        "agreement": _agreement(rounds, redact),
        "rounds": entries,
    }


def round_entry(round_: Round) -> dict[str, Any]:
    baseline, candidate = tpots = [median_tpot(turn.replies) for turn in round_.turns]
    return {
        "first": round_.first,
        "tpot_ms": [tpot and 1e3 * tpot for tpot in tpots],
        "speedup": baseline / candidate if baseline and candidate else None,
        "switch_flipped": False,  # Readers expect it, but no round with a flip is reported.
        "foreign_tokens": sum(turn.counts.foreign for turn in round_.turns if turn.counts),
    }


def _arm_figures(turns: list[Turn]) -> dict[str, Any]:
    replies = [reply for turn in turns for reply in turn.replies]
    counts = [turn.counts for turn in turns if turn.counts]
    megakernel = sum(count.megakernel for count in counts)
    fallbacks = sum((Counter(count.fallbacks) for count in counts), Counter[str]())
    counters = {
        "megakernel_tokens": megakernel,
        "megakernel_share": megakernel / max(1, megakernel + fallbacks.total()),
        "fallbacks": dict(fallbacks.most_common()),
    }
    return {
        **figures(replies, sum(turn.seconds for turn in turns)),
        "counters": counters if counts else None,
    }


def _agreement(rounds: list[Round], redact: Callable[[str], str]) -> dict[str, Any]:
    pairs = [
        (a, b)
        for round_ in rounds
        for a, b in zip(*(turn.replies for turn in round_.turns), strict=True)
        # A server without a tokenizer sends no text, and that is not agreement.
        if (a.text or b.text) and not (a.error or b.error) and a.prompt.is_repeatable
    ]
    differing = [(a, b) for a, b in pairs if a.text != b.text]
    return {
        "compared": len(pairs),
        "identical": len(pairs) - len(differing),
        "samples": [
            _sample(*map(redact, (str(a.prompt), a.text, b.text))) for a, b in differing[:_SAMPLES]
        ],
    }


def _sample(prompt: str, *outputs: str) -> dict[str, Any]:
    """Returns the text on both sides of the point where the outputs diverge."""
    shared = commonprefix(outputs)  # noqa: RUF071 (these are not paths)
    return {
        "prompt": _start(prompt),
        "shared": "…" * (len(shared) > _EXCERPT_CHARACTERS) + shared[-_EXCERPT_CHARACTERS:],
        "endings": [_start(output[len(shared) :]) for output in outputs],
    }


def _start(text: str) -> str:
    return text[:_EXCERPT_CHARACTERS] + "…" * (len(text) > _EXCERPT_CHARACTERS)


def level_name(report: Report, *levels: dict[str, Any]) -> str:
    axis = report["plan"]["axis"]
    return name_of(axis, *(level[axis] for level in levels))


def _problems(report: Report) -> Iterator[str]:
    """Each of these fails --min-speedup, whatever the figures."""
    if report["stopped"]:
        yield f"The run ended early, and only its finished rounds count: {report['stopped']}"
    if failed := sum(failure["count"] for failure in report["failures"]):
        yield f"Failed requests: {failed}. The latencies are those of the others."
    for level in report["levels"]:
        where = f"At {level_name(report, level)}"
        if not level["speedup"]:
            yield f"{where}, fewer than two rounds gave a TPOT for both arms."
        counters = level["arms"][1]["counters"]
        if counters and not counters["megakernel_tokens"]:
            reasons = ", ".join(counters["fallbacks"]) or "nothing was decoded"
            name = report["arms"][1]["name"]
            yield f"{where}, the megakernel made none of the {name} arm's tokens ({reasons})."


def _notes(report: Report) -> Iterator[str]:
    """A reader should know these before trusting the figures, but they fail nothing."""
    baseline, candidate = report["arms"]
    if "reference" in (baseline["backend"], candidate["backend"]):
        yield "The server runs the reference executor on a CPU: this shows correctness, not speed."
    if baseline["model"] != candidate["model"]:
        yield f"The models differ: {baseline['model']} and {candidate['model']}."
    if not candidate["has_plugin"]:
        yield "The candidate runs without the plugin, so none of its tokens is the megakernel's."
    plan = report["plan"]
    done = sum(len(level["rounds"]) for level in report["levels"])
    if done < (planned := plan["rounds"] * len(plan[plan["axis"]])) and not report["stopped"]:
        yield f"--quick had time for {done} of {planned} rounds."
    for level in report["levels"]:
        where = f"At {level_name(report, level)}"
        if foreign := [n for round_ in level["rounds"] if (n := round_["foreign_tokens"])]:
            yield (
                f"{where}, other traffic shared the server in {len(foreign)} of "
                f"{len(level['rounds'])} rounds ({sum(foreign):,} tokens or more)."
            )
        gain = level["speedup"]
        if gain and gain["verdict"] == "no difference" and gain["high"] / gain["low"] > _WIDE:
            yield f"{where}, noise could hide a real difference. More rounds narrow the interval."


def gate(report: Report, minimum: float) -> dict[str, Any]:
    axis = report["plan"]["axis"]
    measured = {level[axis]: level["speedup"] for level in report["levels"]}
    misses = []
    for planned in report["plan"][axis]:
        name = name_of(axis, planned)
        if not (gain := measured.get(planned)):
            misses.append(f"{name} has no interval")
        elif gain["low"] < minimum:
            misses.append(f"at {name} the interval starts at {gain['low']:.3f}")
    if report["problems"]:
        misses.append("the run had problems")
    return {"min_speedup": minimum, "passed": not misses, "misses": misses}
