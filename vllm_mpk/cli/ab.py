"""The flags of `vllm-mpk ab`. The work is in `vllm_mpk.ab`, which loads when the command runs."""

import argparse
import math
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from vllm_mpk.ab.plan import FULL
from vllm_mpk.serving.admin_key import VARIABLE


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exit status: 0 done, 1 could not run or finish, 2 bad flags, 3 missed --min-speedup, "
        "128 + N stopped by signal N."
    )
    add = parser.add_argument
    add(
        "--url",
        action="append",
        required=True,
        help="once: flip this server's switch, and restore it; "
        "twice: compare two servers as they are, with the first as the baseline",
    )
    add_key_flags(parser, flips=True)
    add(
        "--allow-enable",
        action="store_true",
        help="run on a server whose megakernel is switched off, and switch it on for its turns",
    )
    add("--model", help="default: a request's own, if it is served, or else the server's first")
    load = parser.add_mutually_exclusive_group()
    load.add_argument(
        "--concurrency",
        nargs="+",
        type=_at_least(1),
        metavar="N",
        help=f"requests in flight; default: {' '.join(map(str, FULL.levels))}",
    )
    load.add_argument(
        "--request-rate",
        nargs="+",
        type=_positive("rate, such as 2.5"),
        metavar="R",
        help="requests a second, which arrive at random however many are in flight",
    )
    add(
        "--turn-seconds",
        type=_positive("time, such as 30"),
        metavar="S",
        help=f"with --request-rate, how long a turn's arrivals last; default: {FULL.turn_seconds}",
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--prompts",
        type=Path,
        metavar="FILE",
        help="requests in JSON, JSONL or CSV, with their settings, or one prompt a line",
    )
    source.add_argument(
        "--input-len",
        type=_at_least(1),
        metavar="N",
        help=f"tokens in a synthetic prompt; default: {FULL.input_len}",
    )
    add(
        "--output-len",
        type=_at_least(2),  # TPOT starts at the second token.
        metavar="N",
        help=f"tokens in an answer, or with --prompts the most; default: {FULL.output_len}",
    )
    add(
        "--rounds",
        type=_at_least(2),
        metavar="N",
        help=f"at each level of load, rounded up to an even number; default: {FULL.rounds}",
    )
    add("--quick", action="store_true", help="size the load to end within about two minutes")
    add("--out", type=Path, metavar="DIR", help="write report.json and report.html here")
    add(
        "--min-speedup",
        type=_positive("ratio, such as 1.1"),
        metavar="X",
        help="exit with 3 unless the speed-up's whole interval reaches X at every level",
    )


def add_key_flags(parser: argparse.ArgumentParser, flips: bool) -> None:
    parser.add_argument("--api-key", metavar="KEY", help="default: $VLLM_API_KEY")
    if flips:
        purpose = "for a server with --mpk-admin-key"
        parser.add_argument("--admin-key", metavar="KEY", help=f"{purpose}; default: ${VARIABLE}")


def run(args: argparse.Namespace) -> int:
    try:
        from vllm_mpk.ab.command import ab

        return ab(args)
    except KeyboardInterrupt:  # No switch is borrowed here: the experiment has its own handler.
        return 128 + signal.SIGINT


def _at_least(least: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")
        return int(text)

    return number


def _positive(kind: str) -> Callable[[str], float]:
    def number(text: str) -> float:
        with suppress(ValueError):
            if 0 < float(text) < math.inf:
                return float(text)
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive {kind}")

    return number
