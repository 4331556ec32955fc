"""The `vllm.general_plugins` entry point. It adds flags, and acts only if they are used."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

from vllm.engine.arg_utils import EngineArgs

from vllm_mpk.engines.vllm.flags import add_flags, apply_flags, select
from vllm_mpk.engines.vllm.settings import WORKER, Settings
from vllm_mpk.errors import UnsupportedError

IS_PATCHED = hasattr(EngineArgs, "executor")  # see patches/


@functools.cache
def register() -> None:
    if IS_PATCHED:
        from vllm.plugins.decode_backends import register_decode_backend

        register_decode_backend("mpk", select)
    EngineArgs.add_cli_args = staticmethod(_with_flags(EngineArgs.add_cli_args))
    EngineArgs.from_cli_args = classmethod(_reading_flags(EngineArgs.from_cli_args.__func__))
    EngineArgs.create_engine_config = _checked(EngineArgs.create_engine_config)


def _with_flags(add_cli_args: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(add_cli_args)
    def wrapper(parser: Any) -> Any:
        parser = add_cli_args(parser)
        add_flags(parser, IS_PATCHED)
        parse = parser.parse_known_args

        def parse_known_args(*args: Any, **kwargs: Any) -> tuple[argparse.Namespace, list[str]]:
            parsed, unknown = parse(*args, **kwargs)
            apply_flags(parsed, IS_PATCHED)
            return parsed, unknown

        parser.parse_known_args = parse_known_args
        return parser

    return wrapper


def _reading_flags(from_cli_args: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(from_cli_args)
    def wrapper(cls: type, args: argparse.Namespace) -> Any:
        apply_flags(args, IS_PATCHED)  # a program may have set them after parsing
        engine = from_cli_args(cls, args)
        if engine.worker_cls == WORKER and getattr(args, "bench_type", None) == "forward":
            raise SystemExit(
                "`vllm bench forward` bypasses the scheduler and would time stock vLLM; "
                "use `vllm bench latency` with --executor mpk"
            )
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
