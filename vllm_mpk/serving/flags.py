"""The flags that every engine gets, and the message that points to them."""

import argparse
from typing import Any

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.serving import admin_key


def add_group(
    parser: argparse.ArgumentParser, engine: str, has_executor: bool = False
) -> argparse._ArgumentGroup:
    group = parser.add_argument_group(
        "MPK", "Decode in one persistent kernel (vllm-mpk).", argument_default=argparse.SUPPRESS
    )
    if not has_executor:
        group.add_argument(
            "--executor",
            choices=["mpk"],
            help="Run decode steps in a megakernel compiled from the loaded model.",
        )
    group.add_argument(
        "--mpk-fallback",
        action=argparse.BooleanOptionalAction,
        help="If the megakernel cannot run this model or configuration, say why and serve on "
        f"stock {engine} rather than stop.",
    )
    group.add_argument(
        "--mpk-force",
        action=argparse.BooleanOptionalAction,
        help="Take the megakernel for every step that it can run. By default a step goes to "
        "whichever path was timed as faster for its batch and context.",
    )
    group.add_argument(
        "--mpk-max-burst",
        type=int,
        metavar="K",
        help="The most tokens that one launch decodes for a request; 1 turns bursts off. With "
        "speculation it counts rounds. By default a burst is just long enough to hide "
        f"{engine}'s host loop.",
    )
    group.add_argument(
        "--mpk-wide",
        action=argparse.BooleanOptionalAction,
        help="Take steps of up to 128 tokens with kernels of their own, which is the default. "
        "Without this, a step has at most 32.",
    )
    group.add_argument(
        "--mpk-start-disabled",
        action=argparse.BooleanOptionalAction,
        help="Compile and check the megakernel, but serve on stock until `vllm-mpk switch on`.",
    )
    group.add_argument(
        "--mpk-admin-key",
        metavar="KEY",
        help="Let only clients that also have this key flip the switch. The default is "
        f"${admin_key.VARIABLE}, which keeps it out of the list of processes.",
    )
    return group


def take_settings(args: argparse.Namespace) -> dict[str, Any] | None:
    """Removes the `--mpk-*` flags from `args`. It returns None without `--executor mpk`."""
    given = {name[4:]: vars(args).pop(name) for name in list(vars(args)) if name.startswith("mpk_")}
    if getattr(args, "executor", None) == "mpk":
        return given
    for name in (name for name, value in given.items() if value is not False):
        raise SystemExit(f"--mpk-{name.replace('_', '-')} needs --executor mpk")
    return None


def refusal(
    cause: UnsupportedError | str, engine: str, remedy: str = "--mpk-fallback"
) -> UnsupportedError:
    """Returns the one message that stops start-up."""
    return UnsupportedError(
        f"vllm-mpk cannot run this: {cause}. To serve on stock {engine} instead, add {remedy}."
    )
