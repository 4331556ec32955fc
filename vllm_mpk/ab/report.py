"""Builds the report. It is plain JSON, and the terminal and the page are drawn from it alone."""

import importlib.metadata
import itertools
from collections import Counter
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from vllm_mpk.ab.arms import Arm
from vllm_mpk.ab.experiment import Experiment, Failure
from vllm_mpk.ab.findings import Report, gate, notes, problems
from vllm_mpk.ab.levels import level
from vllm_mpk.ab.speedup import BAND

FORMAT = 1


def build_report(
    experiment: Experiment, prompts: Path | None, minimum: float | None, stopped: str | None
) -> Report:
    plan = experiment.plan
    first, second = (arm.server.address for arm in experiment.arms)
    by_level = itertools.groupby(experiment.rounds, lambda round_: round_.concurrency)
    report = {
        "format": FORMAT,
        "version": importlib.metadata.version("vllm-mpk"),
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "arms": [_arm(arm) for arm in experiment.arms],
        "plan": {
            "concurrency": list(plan.concurrency),
            "rounds": plan.rounds,
            "waves": plan.waves,
            "prompts": prompts and prompts.name,
            "input_len": None if prompts else plan.input_len,
            "output_len": plan.output_len,
            "band": BAND,
        },
        "levels": [
            level(list(rounds), lambda text: first.redact(second.redact(text)))
            for _, rounds in by_level
        ],
        "failures": _failures(experiment.failures),
        "stopped": stopped,
    }
    report["problems"] = list(problems(report))
    report["notes"] = list(notes(report))
    report["gate"] = minimum and gate(report, minimum)
    return report


def _arm(arm: Arm) -> dict[str, Any]:
    status, quote = arm.found or {}, arm.server.address.quote
    return {
        "name": arm.name,
        "url": arm.server.url,
        "model": quote(arm.model),
        "has_plugin": bool(status),
        "enabled": arm.is_enabled,
        "backend": status.get("backend"),
        "device": status.get("device") and quote(status["device"]),
    }


def _failures(failures: list[Failure]) -> list[dict[str, Any]]:
    return [{**asdict(failure), "count": count} for failure, count in Counter(failures).items()]
