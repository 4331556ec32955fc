"""Parses the command line. Nothing heavy is imported until a command runs."""

import argparse
import importlib.metadata
import importlib.util
import os
import sys
from functools import partial
from pathlib import Path

from vllm_mpk import _C
from vllm_mpk.cli import ab
from vllm_mpk.engines.vllm.environment import CPU_NOTICE, use_cpu_if_no_gpu
from vllm_mpk.measure.case import Case
from vllm_mpk.measure.precision import Precision
from vllm_mpk.targets.gpus import KNOWN

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TUNED_CASES = "1x256 1x1024 8x512 4x4096"
_NEEDS = {  # Each command needs a module, which an extra brings.
    **dict.fromkeys(("demo", "serve"), ("vllm", "vllm")),
    **dict.fromkeys(("profile", "tune", "selftest"), ("transformers", "profile")),
}


def main() -> None:
    parser = _parser()
    # Everything after `serve` is vLLM's to parse, --help included.
    serving = sys.argv[1:2] == ["serve"]
    args, for_engine = parser.parse_known_args(["serve"] if serving else None)
    if for_engine and args.command not in ("check", "build"):
        parser.error(f"unrecognized arguments: {' '.join(for_engine)}")
    if (need := _NEEDS.get(args.command)) and not importlib.util.find_spec(need[0]):
        parser.exit(2, "vllm-mpk: {} is not installed. The extra [{}] brings it.\n".format(*need))
    if serving:
        _serve(sys.argv[2:])
    elif args.command == "check":
        from vllm_mpk.cli.check import check

        sys.exit(check(for_engine, args.gpu, args.json))
    elif args.command == "build":
        from vllm_mpk.cli.check import build

        sys.exit(build(for_engine, args.gpu))
    elif args.command == "ab":
        sys.exit(ab.run(args))
    elif args.command in ("status", "switch"):
        from vllm_mpk.cli import status

        sys.exit(status.run(args))
    elif args.command == "selftest":
        from vllm_mpk.cli.selftest import selftest

        sys.exit(selftest())
    elif args.command == "profile":
        from vllm_mpk.cli.profile import profile

        profile(args.model, Precision.of(args), args.case, args.output)
    elif args.command == "tune":
        from vllm_mpk.cli.tune import tune

        tune(args.model, Precision.of(args), args.cases, args.budget)
    else:
        from vllm_mpk.cli.demo import demo

        demo(args.model, args.prompt, args.max_tokens)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="vllm-mpk", description="Decode in one persistent CUDA kernel, inside vLLM."
    )
    parser.add_argument(
        "--version", action="version", version=importlib.metadata.version("vllm-mpk")
    )
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="answer one prompt through vLLM and show the counters")
    demo.add_argument("model", nargs="?", default=DEMO_MODEL, help="default: %(default)s")
    demo.add_argument("--prompt", default="Why is the sky blue?", help="default: %(default)s")
    demo.add_argument("--max-tokens", type=_positive, default=48, help="default: %(default)s")
    commands.add_parser(
        "serve", help="serve MODEL [vllm flags]: `vllm serve --executor mpk`, on the CPU if need be"
    )
    for name, purpose in {
        "check": "say whether a server would run on the megakernel; needs no weights or GPU",
        "build": "fill the kernel cache for a server; needs no weights or GPU",
    }.items():
        usage = "%(prog)s (MODEL [vLLM's flags] | --model-path MODEL [SGLang's flags]) [options]"
        command = commands.add_parser(
            name, help=purpose, description=purpose, usage=usage, allow_abbrev=False
        )
        command.add_argument("--gpu", choices=KNOWN, type=str.lower, help="default: the one here")
        if name == "check":
            command.add_argument("--json", action="store_true", help="print one JSON object")
    ab.add_flags(commands.add_parser("ab", help="compare the megakernel with stock on a server"))
    status = commands.add_parser("status", help="show what a running server's megakernel has done")
    switch = commands.add_parser("switch", help="switch a running server's megakernel on or off")
    switch.add_argument("position", choices=["on", "off"])
    for command in (status, switch):
        command.add_argument("--url", required=True, help="such as http://localhost:8000")
        ab.add_key_flags(command, flips=command is switch)
    status.add_argument("--json", action="store_true", help="print the whole status")
    commands.add_parser("selftest", help="try the kernel on this GPU; needs no checkpoint")
    profile = commands.add_parser("profile", help="show where the time of a decode step goes")
    tune = commands.add_parser("tune", help="find and store the fastest program for this GPU")
    for command in (profile, tune):
        command.add_argument("model", help="a folder or a hub name; only its configuration is read")
        Precision.add_flags(command)
    profile.add_argument(
        "--case",
        type=partial(_case, most=_C.MAX_WIDE_ROWS),
        default="1x256",
        metavar="ROWSxTOKENS",
        help="default: %(default)s",
    )
    profile.add_argument("--output", type=Path, default="mpk-profile", help="default: %(default)s")
    tune.add_argument(
        "--cases",
        nargs="+",
        type=_case,
        default=[_case(text) for text in TUNED_CASES.split()],
        metavar="ROWSxTOKENS",
        help=f"the batches to be fast at; default: {TUNED_CASES}",
    )
    tune.add_argument(
        "--budget", type=_positive, default=600, metavar="SECONDS", help="default: %(default)s"
    )
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _case(text: str, most: int = _C.MAX_ROWS) -> Case:
    if (case := Case.parse(text)).rows > most:
        raise argparse.ArgumentTypeError(f"{text} has more than the kernel's {most} rows")
    return case


def _serve(arguments: list[str]) -> None:
    if use_cpu_if_no_gpu():
        print(CPU_NOTICE, file=sys.stderr, flush=True)
    command = ["-m", "vllm.entrypoints.cli.main", "serve", *arguments, "--executor", "mpk"]
    os.execv(sys.executable, [sys.executable, *command])
