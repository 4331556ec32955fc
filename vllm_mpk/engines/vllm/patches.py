"""Every lasting change that the plugin makes to vLLM where vLLM offers no extension point.

Only the first two are made in a process that does not use the plugin. `worker/cpu/` holds the
stand-ins for a machine without a GPU, and a trace undoes its own changes.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any


def wrap_engine_args(
    add_cli_args: Callable[..., Any],
    from_cli_args: Callable[..., Any],
    create_engine_config: Callable[..., Any],
) -> None:
    """A plugin cannot declare flags. Each wrapper gets vLLM's method as its first argument."""
    from vllm.engine.arg_utils import EngineArgs

    EngineArgs.add_cli_args = staticmethod(_around(EngineArgs.add_cli_args, add_cli_args))
    unbound = EngineArgs.from_cli_args.__func__
    EngineArgs.from_cli_args = classmethod(_around(unbound, from_cli_args))
    EngineArgs.create_engine_config = _around(EngineArgs.create_engine_config, create_engine_config)


def after_parsing(parser: Any, edit: Callable[[Any], None]) -> None:
    """`vllm serve` reads its arguments before it builds `EngineArgs` from them."""

    def parse(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        parsed, unknown = stock(*args, **kwargs)
        edit(parsed)
        return parsed, unknown

    parser.parse_known_args = _around(parser.parse_known_args, parse)


def stream_bursts_by_token() -> None:
    """`AsyncLLM` takes no class for its output processor or its queues."""
    from vllm.v1.engine import async_llm

    from vllm_mpk.engines.vllm.api_server.token_queue import BurstOutputProcessor, TokenQueue

    async_llm.OutputProcessor = BurstOutputProcessor
    async_llm.RequestOutputCollector = TokenQueue


@functools.cache
def refuse_overlong_lists() -> None:
    """A plugin can check a request's settings only as a logits processor, which ends bursts."""
    from vllm import SamplingParams

    from vllm_mpk.engines.vllm.api_server.list_limits import require_fitting_lists

    def update(stock: Callable[..., Any], settings: Any, *args: Any, **kwargs: Any) -> None:
        stock(settings, *args, **kwargs)  # This adds the model's own stop tokens.
        require_fitting_lists(settings)

    stock = SamplingParams.update_from_generation_config
    SamplingParams.update_from_generation_config = _around(stock, update)


@functools.cache
def count_bursts_in_iteration_details() -> None:
    """Before 0.35 the engine core counts an iteration's tokens, where the scheduler cannot."""
    from vllm.v1.engine import core

    def count(stock: Callable[[Any], Any], step: Any) -> Any:
        details = stock(step)
        if plan := getattr(step, "mpk_plan", None):
            details.num_generation_tokens += sum(x.tokens - 1 for x in plan.budgets.values())
        return details

    if hasattr(core, "compute_iteration_details"):
        core.compute_iteration_details = _around(core.compute_iteration_details, count)


@functools.cache
def allow_quantized_float32() -> None:
    """vLLM's quantised kernels need a 16-bit model, but their stand-ins on a CPU do not."""
    import torch
    from vllm.config import VllmConfig

    def read(stock: Callable[..., Any], model: Any, load: Any) -> Any:
        if model.quantization and model.dtype == torch.float32:
            model = copy.copy(model)
            model.dtype = torch.bfloat16
        return stock(model, load)

    stock = VllmConfig._get_quantization_config
    VllmConfig._get_quantization_config = staticmethod(_around(stock, read))


def adopt_runner(runner: Any, subclass: type) -> None:
    """The CPU worker, and every worker before 0.32, bypass `_make_model_runner`."""
    runner.__class__ = subclass


def sample_from_model_state(model: Any, state: Any) -> None:
    """Before 0.34 the runner takes its logits from the model, not from the model state."""
    model.compute_logits = _around(model.compute_logits, state.logits_or)


def draft_in_the_kernel(runner: Any) -> None:
    """The runner always asks its speculator for the next drafts."""
    runner.speculator.propose = _around(runner.speculator.propose, runner.drafts_or)


def before_loading_weights(model: Any, notify: Callable[[], None]) -> None:
    """Trainers call a model's `load_weights` themselves, so the worker would not hear of it."""

    def load(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        notify()
        return stock(*args, **kwargs)

    if hasattr(model, "load_weights"):
        model.load_weights = _around(model.load_weights, load)


def _around(stock: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    return wrapped
