"""The `vllm.general_plugins` entry point. It adds flags, and acts only if they are used."""

import argparse
import functools
import logging
from collections.abc import Callable
from typing import Any

from vllm.engine.arg_utils import EngineArgs

from vllm_mpk.engines.vllm import patches, releases
from vllm_mpk.engines.vllm.flags import add_flags, apply_flags, select
from vllm_mpk.engines.vllm.settings import SCHEDULER, WORKER, Settings

HAS_EXECUTOR_FLAG = hasattr(EngineArgs, "executor")  # The patch in patches/ gives vLLM the flag.


@functools.cache
def register() -> None:
    if HAS_EXECUTOR_FLAG:
        from vllm.plugins.decode_backends import register_decode_backend

        register_decode_backend("mpk", select)
    patches.wrap_engine_args(_add_cli_args, _from_cli_args, _create_engine_config)
    logging.getLogger("vllm.config.scheduler").addFilter(_is_not_about_our_scheduler)


def _is_not_about_our_scheduler(record: logging.LogRecord) -> bool:
    """vLLM warns that a custom scheduler may lose async scheduling. Ours extends vLLM's choice."""
    return record.args != (SCHEDULER,)


def _add_cli_args(stock: Callable[..., Any], parser: Any) -> Any:
    parser = stock(parser)
    add_flags(parser, HAS_EXECUTOR_FLAG)
    patches.after_parsing(parser, lambda parsed: apply_flags(parsed, HAS_EXECUTOR_FLAG))
    return parser


def _from_cli_args(stock: Callable[..., Any], cls: type, args: argparse.Namespace) -> Any:
    apply_flags(args, HAS_EXECUTOR_FLAG)  # A program may have set them after parsing.
    engine = stock(cls, args)
    if engine.worker_cls == WORKER and getattr(args, "bench_type", None) == "forward":
        raise SystemExit(
            "`vllm bench forward` bypasses the scheduler and would time stock vLLM; "
            "use `vllm bench latency` with --executor mpk"
        )
    return engine


def _create_engine_config(stock: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    """Refuses what the configuration rules out, before any process starts or any weight loads."""
    if engine.worker_cls != WORKER:
        return stock(engine, *args, **kwargs)
    from vllm_mpk.engines.vllm import support

    settings = Settings.of(engine)
    support.use_cpu_defaults(engine)
    if releases.is_tested():
        patches.stream_bursts_by_token()
        if releases.series() >= releases.FIRST_ADJUSTING:
            patches.refuse_overlong_lists()
    elif engine.scheduler_cls == SCHEDULER:  # Our scheduler rests on internals that no probe sees.
        engine.scheduler_cls = settings.base_scheduler
    config = stock(engine, *args, **kwargs)
    if not settings.fallback and (cause := support.refusal_cause(config)):
        raise support.refusal(cause)
    return config
