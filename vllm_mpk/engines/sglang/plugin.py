"""The `sglang.srt.plugins` entry point. It adds flags, and acts only if they are used."""

import argparse
import logging
import os
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.serving import flags

TESTED = ("1.0.1",)
# SGLang's other processes load plugins before they get the arguments, so the choice goes by this.
_CHOICE = "_VLLM_MPK_SGLANG"
_ARGUMENTS = "sglang.srt.server_args.ServerArgs"

logger = logging.getLogger("sglang.mpk")


def register() -> None:
    HookRegistry.register(f"{_ARGUMENTS}.add_cli_args", _add_flags, HookType.AFTER)
    HookRegistry.register(f"{_ARGUMENTS}.from_cli_args", _read_flags, HookType.AROUND)
    if choice := os.environ.get(_CHOICE):
        _attach(fallback=choice == "fallback")


def _add_flags(_: None, parser: argparse.ArgumentParser) -> None:
    flags.add_group(parser, "SGLang")


def _read_flags(from_cli_args: Callable[..., Any], cls: type, args: argparse.Namespace) -> Any:
    if (settings := flags.take_settings(args)) is not None:
        _select(settings.get("fallback", False))
    return from_cli_args(cls, args)


def _select(fallback: bool) -> None:
    if (installed := version("sglang")).partition("+")[0] not in TESTED:
        cause = f"SGLang {installed} is untested (tested: {', '.join(TESTED)})"
        if not fallback:
            raise SystemExit(str(flags.refusal(UnsupportedError(cause), "SGLang")))
        logger.warning("Serving on stock SGLang, without the megakernel or its routes: %s.", cause)
    elif _CHOICE not in os.environ:
        os.environ[_CHOICE] = "fallback" if fallback else "refuse"
        # SGLang only logs a plugin that fails to load. Here, the same failure stops start-up.
        _attach(fallback)
        HookRegistry.apply_hooks()


def _attach(fallback: bool) -> None:
    from vllm_mpk.engines.sglang.hooks import register_hooks

    register_hooks(fallback)
