"""The command line that both benchmarks share."""

import argparse
from pathlib import Path
from typing import NamedTuple

MODELS = Path(__file__).parent / "models"
OUTPUT_TOKENS = 512


class Case(NamedTuple):
    batch: int
    context: int

    def __str__(self) -> str:
        return f"{self.batch} x {self.context}"


def case(text: str) -> Case:
    batch, context = text.split("x")
    return Case(int(batch), int(context))


def model(name: str) -> str:
    return str(MODELS / name) if (MODELS / name).is_dir() else name


def parser(description: str | None, default_cases: str) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    names = ", ".join(sorted(path.name for path in MODELS.iterdir()))
    result.add_argument("models", nargs="+", type=model, help=f"{names}, a folder or a hub name")
    result.add_argument(
        "--cases",
        nargs="+",
        type=case,
        default=[case(text) for text in default_cases.split()],
        metavar="BATCHxTOKENS",
        help=f"default: {default_cases}",
    )
    return result
