"""One concurrency's rounds, reduced to its entry in the report."""

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from os.path import commonprefix
from typing import Any

from vllm_mpk.ab.experiment import Round, Turn
from vllm_mpk.ab.metrics import figures, median_tpot
from vllm_mpk.ab.speedup import speedup

_SAMPLES = 2
_EXCERPT = 100  # characters


def level(rounds: list[Round], redact: Callable[[str], str]) -> dict[str, Any]:
    entries = [round_entry(round_) for round_ in rounds]
    gain = speedup([entry["speedup"] for entry in entries if entry["speedup"]])
    return {
        "concurrency": rounds[0].concurrency,
        "speedup": gain and asdict(gain),
        "arms": [_arm([round_.turns[i] for round_ in rounds]) for i in (0, 1)],
        "agreement": _agreement(rounds, redact),
        "rounds": entries,
    }


def round_entry(round_: Round) -> dict[str, Any]:
    baseline, candidate = tpots = [median_tpot(turn.replies) for turn in round_.turns]
    return {
        "first": round_.first,
        "tpot_ms": [tpot and 1e3 * tpot for tpot in tpots],
        "speedup": baseline / candidate if baseline and candidate else None,
        "switch_flipped": any(turn.counts and turn.counts.was_flipped for turn in round_.turns),
        "foreign_tokens": sum(turn.counts.foreign for turn in round_.turns if turn.counts),
    }


def _arm(turns: list[Turn]) -> dict[str, Any]:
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
        if (a.text or b.text) and not (a.error or b.error)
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
    """The text on both sides of where the outputs part."""
    shared = commonprefix(outputs)  # noqa: RUF071 (these are not paths)
    return {
        "prompt": _start(prompt),
        "shared": "…" * (len(shared) > _EXCERPT) + shared[-_EXCERPT:],
        "endings": [_start(output[len(shared) :]) for output in outputs],
    }


def _start(text: str) -> str:
    return text[:_EXCERPT] + "…" * (len(text) > _EXCERPT)
