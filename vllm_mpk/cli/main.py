"""Parses the command line. Nothing heavy is imported until a command runs."""

import argparse
import importlib.metadata
import importlib.util
import os
import sys
from pathlib import Path

from vllm_mpk import _C
from vllm_mpk.engines.vllm.environment import CPU_NOTICE, use_cpu_if_no_gpu

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_NEEDS = {  # by command, the extra that brings each module
    "demo": {"vllm": "vllm"},
    "serve": {"vllm": "vllm"},
    "profile": {"matplotlib": "profile", "transformers": "profile"},
}


def main() -> None:
    parser = _parser()
    # Everything after `serve` is vLLM's to parse, --help included.
    serving = sys.argv[1:2] == ["serve"]
    args = parser.parse_args(["serve"] if serving else None)
    for module, extra in _NEEDS[args.command].items():
        if importlib.util.find_spec(module) is None:
            sys.exit(f"vllm-mpk: {module} is not installed. The extra [{extra}] brings it.")
    if serving:
        _serve(sys.argv[2:])
    elif args.command == "profile":
        from vllm_mpk.cli.profile import profile

        profile(args.model, args.batch, args.context, args.output)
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
    profile = commands.add_parser("profile", help="show where the time of a decode step goes")
    profile.add_argument("model", help="a folder or a hub name; only its configuration is read")
    batches = range(1, _C.MAX_ROWS + 1)
    profile.add_argument(
        "--batch", type=int, choices=batches, default=1, metavar="N", help="default: 1"
    )
    profile.add_argument("--context", type=_positive, default=256, help="default: %(default)s")
    profile.add_argument("--output", type=Path, default="mpk-profile", help="default: %(default)s")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _serve(arguments: list[str]) -> None:
    if use_cpu_if_no_gpu():
        print(CPU_NOTICE, file=sys.stderr, flush=True)
    command = ["-m", "vllm.entrypoints.cli.main", "serve", *arguments, "--executor", "mpk"]
    os.execv(sys.executable, [sys.executable, *command])
