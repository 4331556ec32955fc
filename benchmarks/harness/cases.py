"""The benchmarks share these workloads, and the command line that picks from them."""

import argparse
from pathlib import Path
from typing import Any

from vllm_mpk.ir.graph import Graph
from vllm_mpk.measure.case import Case

MODELS = Path(__file__).resolve().parents[1] / "models"
OUTPUT_TOKENS, WARM_UP_TOKENS = 512, 32
SPARE_POSITIONS = 64  # A request's last block is partly empty.
SAMPLINGS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "chat": {"temperature": 0.7, "top_p": 0.8, "top_k": 20},
    "penalty": {"temperature": 0, "repetition_penalty": 1.05},  # Qwen2.5 sets this penalty.
}


def positions_needed(case: Case, tokens: int = OUTPUT_TOKENS) -> int:
    return sum(case.contexts) + case.rows * (tokens + SPARE_POSITIONS)


def halfway(case: Case) -> Case:
    """Return the contexts after half of the output, which are their means over a run."""
    return Case(tuple((rows, prompt + OUTPUT_TOKENS // 2) for rows, prompt in case.groups))


def mean_kv_bytes(graph: Graph, case: Case) -> int:
    return sum(map(graph.kv_bytes, halfway(case).contexts))


def variant_of(graph: Graph, quantization: str | None = None) -> str:
    """Name what tells a run apart from others of the same checkpoint."""
    return ", ".join(filter(None, [quantization, "FP8 KV" if graph.kv_scales else None]))


def model(name: str) -> str:
    return str(MODELS / name) if (MODELS / name).is_dir() else name


def parser(
    description: str | None, default_cases: str, repeats: bool = False
) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    names = ", ".join(sorted(path.name for path in MODELS.iterdir()))
    result.add_argument("models", nargs="+", type=model, help=f"{names}, a folder or a hub name")
    result.add_argument(
        "--cases",
        nargs="+",
        type=Case.parse,
        default=[Case.parse(text) for text in default_cases.split()],
        metavar="ROWSxTOKENS",
        help=f"join ragged rows with +, as in 1x32768+7x39; default: {default_cases}",
    )
    if repeats:
        result.add_argument("--repeats", type=int, default=3, help="default: %(default)s")
    return result
