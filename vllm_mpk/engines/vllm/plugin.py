"""The `vllm.general_plugins` entry point. It adds flags, and acts only if they are used."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

from vllm.engine.arg_utils import EngineArgs

from vllm_mpk.engines.vllm.settings import WORKER, Settings, engine_args
from vllm_mpk.errors import UnsupportedError


@functools.cache
def register() -> None:
    EngineArgs.add_cli_args = staticmethod(_with_flags(EngineArgs.add_cli_args))
    EngineArgs.from_cli_args = classmethod(_reading_flags(EngineArgs.from_cli_args.__func__))
    EngineArgs.create_engine_config = _checked(EngineArgs.create_engine_config)


def _with_flags(add_cli_args: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(add_cli_args)
    def wrapper(parser: argparse.ArgumentParser) -> Any:
        parser = add_cli_args(parser)
        group = parser.add_argument_group("MPK", "Decode in one persistent kernel (vllm-mpk).")
        group.add_argument(
            "--executor",
            choices=["mpk"],
            default=argparse.SUPPRESS,
            help="Run decode steps in a megakernel compiled from the loaded model.",
        )
        group.add_argument(
            "--mpk-fallback",
            action=argparse.BooleanOptionalAction,
            default=argparse.SUPPRESS,
            help="If the megakernel cannot run this model or configuration, say why and serve on "
            "stock vLLM rather than stop.",
        )
        group.add_argument(
            "--mpk-force",
            action=argparse.BooleanOptionalAction,
            default=argparse.SUPPRESS,
            help="Take the megakernel for every step that it can run. By default a step goes to "
            "whichever path was timed as faster for its batch and context.",
        )
        group.add_argument(
            "--mpk-max-burst",
            type=int,
            default=argparse.SUPPRESS,
            metavar="K",
            help="The most tokens that one launch decodes for a request; 1 turns bursts off. By "
            "default a burst is just long enough to hide vLLM's host loop.",
        )
        return parser

    return wrapper


def _reading_flags(from_cli_args: Callable[..., Any]) -> Callable[..., Any]:
    """The flags take effect after parsing, so their order cannot let another flag undo them."""

    @functools.wraps(from_cli_args)
    def wrapper(cls: type, args: argparse.Namespace) -> Any:
        engine = from_cli_args(cls, args)
        ours = {name[4:]: value for name, value in vars(args).items() if name.startswith("mpk_")}
        if getattr(args, "executor", None) != "mpk":
            for name in ours:
                if ours[name] is not False:
                    raise SystemExit(f"--mpk-{name.replace('_', '-')} needs --executor mpk")
            return engine
        if engine.worker_cls not in ("auto", WORKER):
            raise SystemExit(
                f"--executor mpk brings its own worker, so --worker-cls {engine.worker_cls} "
                "cannot be used with it (--worker-extension-cls can)"
            )
        if getattr(args, "bench_type", None) == "forward":
            raise SystemExit(
                "`vllm bench forward` bypasses the scheduler and would time stock vLLM; "
                "use `vllm bench latency` with --executor mpk"
            )
        theirs = {name: getattr(engine, name) for name in ("scheduler_cls", "additional_config")}
        try:
            vars(engine).update(engine_args(**ours, **theirs))
        except ValueError as error:
            raise SystemExit(str(error)) from None
        return engine

    return wrapper


def _checked(create_engine_config: Callable[..., Any]) -> Callable[..., Any]:
    """Refuse what the configuration rules out, before any process starts or weight loads."""

    @functools.wraps(create_engine_config)
    def wrapper(engine: Any, *args: Any, **kwargs: Any) -> Any:
        if engine.worker_cls != WORKER:
            return create_engine_config(engine, *args, **kwargs)
        from vllm_mpk.engines.vllm import support

        settings = Settings.of(engine)
        if support.is_tested_version():
            support.use_cpu_defaults(engine)
        else:
            engine.scheduler_cls = settings.base_scheduler  # ours relies on vLLM's internals
        config = create_engine_config(engine, *args, **kwargs)
        try:
            support.require_supported(config)
        except UnsupportedError as cause:
            if not settings.fallback:
                raise support.refusal(cause) from None
        return config

    return wrapper
