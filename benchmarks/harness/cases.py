"""The cases and the command line that the benchmarks share."""

import argparse
from pathlib import Path

from vllm_mpk.measure.case import Case

MODELS = Path(__file__).resolve().parents[1] / "models"
OUTPUT_TOKENS, WARM_UP_TOKENS = 512, 32
SPARE_POSITIONS = 64  # a row's last block is part empty


def positions_needed(case: Case) -> int:
    return sum(case.contexts) + case.rows * (OUTPUT_TOKENS + SPARE_POSITIONS)


def model(name: str) -> str:
    return str(MODELS / name) if (MODELS / name).is_dir() else name


def parser(description: str | None, default_cases: str) -> argparse.ArgumentParser:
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
    return result
