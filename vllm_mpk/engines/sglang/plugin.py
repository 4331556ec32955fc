"""The `sglang.srt.plugins` entry point. It adds flags, and acts only if they are used."""

import argparse
import json
import logging
import os
from collections.abc import Callable
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from vllm_mpk.engines.sglang import releases
from vllm_mpk.serving import admin_key, flags
from vllm_mpk.serving.settings import ServingSettings

# SGLang's other processes load plugins before they get the arguments, so the flags go by this.
_CHOICE = "_VLLM_MPK_SGLANG"
_ARGUMENTS = "sglang.srt.server_args.ServerArgs"

logger = logging.getLogger("sglang.mpk")


def register() -> None:
    HookRegistry.register(f"{_ARGUMENTS}.add_cli_args", _add_flags, HookType.AFTER)
    HookRegistry.register(f"{_ARGUMENTS}.from_cli_args", _read_flags, HookType.AROUND)
    if choice := os.environ.get(_CHOICE):
        _attach(**json.loads(choice))


def _add_flags(_: None, parser: argparse.ArgumentParser) -> None:
    flags.add_group(parser, "SGLang")


def _read_flags(from_cli_args: Callable[..., Any], cls: type, args: argparse.Namespace) -> Any:
    if (given := flags.take_settings(args)) is not None:
        key = given.pop("admin_key", os.environ.get(admin_key.VARIABLE))
        _hide_admin_key()
        try:
            settings = ServingSettings(**given)
            digest = None if key is None else admin_key.digest_of(key).hex()
        except ValueError as error:
            raise SystemExit(str(error)) from None
        _select(settings, digest)
    return from_cli_args(cls, args)


def _hide_admin_key() -> None:
    """SGLang shows its command line to every client, but for the values of these flags."""
    from sglang.srt import server_args

    if secrets := getattr(server_args, "SERVER_ARGS_SECRET_FIELD_NAMES", None):
        server_args.SERVER_ARGS_SECRET_FIELD_NAMES = secrets | {"mpk_admin_key"}


def _select(settings: ServingSettings, digest: str | None) -> None:
    if cause := next(releases.refusal_causes(), None):
        if not settings.fallback:
            raise SystemExit(str(flags.refusal(cause, "SGLang")))
        logger.warning("Serving on stock SGLang, without the megakernel or its routes: %s.", cause)
    elif _CHOICE not in os.environ:
        os.environ[_CHOICE] = json.dumps({"digest": digest, **vars(settings)})
        # SGLang only logs a plugin that fails to load. Here, the same failure stops start-up.
        _attach(digest, **vars(settings))
        HookRegistry.apply_hooks()


def _attach(digest: str | None, **settings: Any) -> None:
    from vllm_mpk.engines.sglang import front_end, hooks

    admin_digest = bytes.fromhex(digest) if digest else None
    both = hooks.of_scheduler(ServingSettings(**settings)) | front_end.hooks(admin_digest)
    for target, hook in both.items():
        HookRegistry.register(target, hook, HookType.AROUND)
