"""`vllm-mpk ab`: its flags."""

import argparse
from pathlib import Path


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", action="append", required=True, help="the server")
    parser.add_argument("--out", type=Path, metavar="DIR", help="where to write the reports")


def run(args: argparse.Namespace) -> int:
    raise SystemExit("vllm-mpk: ab cannot measure yet.")
