"""`--executor mpk` and the `--mpk-*` flags, turned into vLLM's own arguments."""

import argparse
import importlib
import os
from typing import Any

import vllm.envs

from vllm_mpk.engines.vllm import releases
from vllm_mpk.engines.vllm.settings import ITL_FLAG, PACK_FLAG, WORKER, Settings
from vllm_mpk.serving import admin_key
from vllm_mpk.serving.flags import add_group, take_settings

MIDDLEWARE = "vllm_mpk.engines.vllm.api_server.middleware.MpkMiddleware"


def add_flags(parser: argparse.ArgumentParser, has_executor: bool) -> None:
    group = add_group(parser, "vLLM", has_executor)
    group.add_argument(
        PACK_FLAG,
        action=argparse.BooleanOptionalAction,
        help="Decode from a lossless 12-bit copy of the bfloat16 weights. It takes three quarters "
        "as much memory again, which the KV cache loses. `vllm-mpk check` gives the figures.",
    )
    group.add_argument(
        "--mpk-penalties",
        action=argparse.BooleanOptionalAction,
        help="Sample penalties, logit_bias and min_tokens in the kernel, and give logprobs in "
        "bursts, which is the default. "
        "Without this, vLLM samples those, and half as many kernels are compiled.",
    )
    group.add_argument(
        "--mpk-prefill",
        action=argparse.BooleanOptionalAction,
        help="Run short prompts, and chunks beside decoding requests, in the kernel too, if the "
        "step's tokens fit. This is the default.",
    )
    group.add_argument(
        "--mpk-lora",
        action=argparse.BooleanOptionalAction,
        help="With --enable-lora, decode the steps that have adapters too, with kernels and a "
        "workspace of their own. This is the default.",
    )
    group.add_argument(
        ITL_FLAG,
        type=float,
        metavar="MS",
        help="While requests decode, feed prompts in chunks that keep a step within so many "
        "milliseconds, by measured step times. Prompts then take longer to their first token.",
    )


def apply_flags(args: argparse.Namespace, has_executor: bool) -> None:
    """This runs after parsing, so that no order of flags lets another undo ours.

    Only vLLM's own arguments are left, since its other processes read them before plugins load.
    """
    if (given := take_settings(args)) is None:
        return
    try:
        _keep_admin_key(args, given.pop("admin_key", None))
        if given:
            args.additional_config = Settings(**given).added_to(args.additional_config)
        if not has_executor:
            select(args)
    except ValueError as error:
        raise SystemExit(str(error)) from None
    is_python_server = hasattr(args, "middleware") and not vllm.envs.VLLM_USE_RUST_FRONTEND
    if is_python_server and MIDDLEWARE not in args.middleware:
        args.middleware = [MIDDLEWARE, *args.middleware]  # The operator's own then see our routes.


def _keep_admin_key(args: argparse.Namespace, key: str | None) -> None:
    """The key stays out of the settings, which vLLM logs. Its API servers get these arguments."""
    if not hasattr(args, "middleware"):
        if key is not None:
            raise ValueError("--mpk-admin-key guards a server's route, so it needs `vllm serve`")
    elif key is not None:
        args.admin_key_digest = admin_key.digest_of(key)
    elif admin_key.VARIABLE in os.environ and not hasattr(args, "admin_key_digest"):
        args.admin_key_digest = admin_key.digest_of(os.environ[admin_key.VARIABLE])


def select(args: Any) -> None:
    """Makes these parsed or engine arguments decode with the megakernel, if they do not yet."""
    if args.worker_cls not in ("auto", WORKER):
        raise ValueError(
            f"--executor mpk brings its own worker, so --worker-cls {args.worker_cls} "
            "cannot be used with it (--worker-extension-cls can)"
        )
    vars(args).update(Settings.of(args).engine_args(args.scheduler_cls, args.additional_config))


def add_serve_flags(parser: argparse.ArgumentParser) -> Any:
    """Adds the flags of `vllm serve`, from wherever this release keeps them."""
    if releases.series() >= (0, 33):
        home = "common"
    else:
        home = "launchers" if releases.series() >= (0, 29) else "openai"
    return importlib.import_module(f"vllm.entrypoints.{home}.cli_args").make_arg_parser(parser)
