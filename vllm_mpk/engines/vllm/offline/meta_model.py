"""Builds the configuration and graph that `vllm serve` would have, without weights or a GPU.

vLLM must be on its CPU platform. What it builds there differs only in the kernels that it calls.
"""

import tempfile
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from vllm.config import ParallelConfig, set_current_vllm_config
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_mpk.engines.meta_weights import WithoutValues
from vllm_mpk.engines.vllm.flags import add_serve_flags
from vllm_mpk.engines.vllm.support import adapter_causes, verification_only_causes
from vllm_mpk.engines.vllm.worker import repacked, repacking
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.frontend.trace_patches import TracePatches
from vllm_mpk.ir.graph import Graph

_GPU_ONLY = {"enable_sleep_mode": False, "enable_cumem_allocator": False, "device_ids": None}
_WEIGHTS = ("weight", "w13_weight")
_FINDING_A_MODEL = (
    *("revision", "code_revision", "trust_remote_code", "hf_token", "hf_overrides"),
    *("hf_config_path", "config_format", "model_impl", "tokenizer", "skip_tokenizer_init"),
)


class Traced(NamedTuple):
    """One worker's graphs."""

    step: Graph
    round: Graph | None = None  # It is a whole speculative round.
    verification_only: str | None = None  # This says why a server with a drafter has no `round`.
    copied_bytes: int = 0  # The quantised weights that cannot be read in place take these.
    held_bytes: int = 0  # The model's own tensors take these, with its drafter's.
    model: torch.nn.Module = torch.nn.Module()  # It has any LoRA slots that the kernel may read.


def serve_config(arguments: Sequence[str]) -> Any:
    """Takes the arguments of `vllm serve`, with or without `--executor mpk`."""
    parser = FlexibleArgumentParser(prog="vllm")
    serve = add_serve_flags(parser.add_subparsers().add_parser("serve", usage="..."))
    args = parser.parse_args(["serve", *arguments, "--executor", "mpk"])
    if args.model_tag is None and args.model == serve.get_default("model"):
        raise ValueError("no model was named")
    args.model = args.model_tag or args.model
    engine = AsyncEngineArgs.from_cli_args(args)
    # With our worker it would get the CPU's defaults, and stop at the first refusal.
    vars(engine).update(_GPU_ONLY, worker_cls="auto", enforce_eager=True)
    engine.compilation_config.custom_ops = ["none"]
    # vLLM would refuse this setting without CUDA graphs.
    is_adaptive = (engine.speculative_config or {}).pop("enable_adaptive_verification", False)
    config = engine.create_engine_config()
    if is_adaptive:
        config.speculative_config.enable_adaptive_verification = True
    # The CPU platform has overridden this flag.
    config.parallel_config.disable_custom_all_reduce = engine.disable_custom_all_reduce
    return config


def bare_config(config: Any, **changes: Any) -> Any:
    """Returns the configuration of the same model in bfloat16, with no other setting."""
    model = config.model_config
    engine = AsyncEngineArgs(model.model, dtype="bfloat16", enforce_eager=True)
    vars(engine).update({name: getattr(model, name) for name in _FINDING_A_MODEL}, **changes)
    engine.compilation_config.custom_ops = ["none"]
    bare = engine.create_engine_config()
    bare.quant_config = bare.model_config.quantization = None
    bare.cache_config.cache_dtype = "auto"
    for part in (bare.model_config.hf_config, bare.model_config.hf_text_config):
        vars(part).pop("quantization_config", None)
    return bare


def trace_on_meta(config: Any) -> list[list[Traced]]:
    """Returns, for each pipeline stage, the graphs of its first two ranks.

    Later ranks have the second's kernels, and data-parallel engines are alike.
    """
    import vllm_mpk.engines.vllm.worker.cpu  # noqa: F401, I001 (it must patch vLLM first)
    from vllm import distributed

    given = config.parallel_config
    ranks, stages = given.tensor_parallel_size, given.pipeline_parallel_size
    config.parallel_config = parallel = ParallelConfig()
    config.device_config.device = torch.device("meta")
    with set_current_vllm_config(config), tempfile.TemporaryDirectory() as folder:
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        try:
            distributed.ensure_model_parallel_initialized(1, 1)
            parallel.tensor_parallel_size, parallel.pipeline_parallel_size = ranks, stages

            def trace(stage: int, rank: int) -> Traced:
                with (
                    _posing(distributed.get_pp_group(), stage, stages),
                    _posing(distributed.get_tp_group(), rank, ranks),
                ):
                    return _build_and_trace(config)

            return [[trace(stage, x) for x in range(min(ranks, 2))] for stage in range(stages)]
        finally:
            config.parallel_config = given
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()


def _posing(group: Any, rank: int, size: int) -> TracePatches:
    """Makes a group of one pose as a member of a larger one. Building a model sends nothing."""
    pose = {"rank": rank, "rank_in_group": rank, "ranks": [*range(size)], "world_size": size}
    patches = TracePatches()
    for name, value in pose.items():
        patches.replace(vars(group), name, value)
    return patches


def _finish_loading(model: torch.nn.Module) -> None:
    """Has vLLM quantise, transpose and repack its weights, as it does once they have loaded."""
    with WithoutValues():
        for module in model.modules():
            method = getattr(module, "quant_method", None)
            has_weights = repacked.of(module) or any(hasattr(module, x) for x in _WEIGHTS)
            if method and has_weights and not type(method).__name__.startswith("Unquantized"):
                method.process_weights_after_loading(module)


def _build(vllm_config: Any, model_config: Any, prefix: str = "") -> torch.nn.Module:
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    with set_default_torch_dtype(model_config.dtype), torch.device("meta"):
        model = initialize_model(vllm_config=vllm_config, model_config=model_config, prefix=prefix)
    for module in model.modules():  # Loading the weights would have chosen this.
        module.cpu_linear = torch.nn.functional.linear
    _finish_loading(model)
    return model


def _add_lora_slots(model: torch.nn.Module, config: Any) -> None:
    from vllm.v1.worker.lora_model_runner_mixin import LoRAModelRunnerMixin

    LoRAModelRunnerMixin().load_lora_model(model, config, torch.device("meta"))


def _build_and_trace(config: Any) -> Traced:
    models: list[torch.nn.Module] = []

    def build(*args: Any, **kwargs: Any) -> torch.nn.Module:
        models.append(_build(*args, **kwargs))
        return models[-1]

    with (layers := repacking.RepackedLayers()).loading():
        traced = _trace_target_and_drafter(config, build)
    if not traced.round:
        layers.release_all_but(models[0])
    together = torch.nn.ModuleList(models)  # A tensor that they share counts once.
    held = sum(x.nbytes for x in chain(together.parameters(), together.buffers()))
    return traced._replace(copied_bytes=layers.copied_bytes, held_bytes=held, model=models[0])


def _trace_target_and_drafter(config: Any, build: Callable[..., torch.nn.Module]) -> Traced:
    from vllm.model_executor.layers.rotary_embedding import _ROPE_DICT

    from vllm_mpk.engines.vllm.worker.trace import trace_model

    try:
        model = build(config, config.model_config)
        if config.lora_config and not any(adapter_causes(config)):
            _add_lora_slots(model, config)
        if not config.speculative_config:
            return Traced(trace_model(model, config))
        from vllm_mpk.engines.vllm.offline import meta_drafter

        meta_drafter.ask_for_aux_states(model, config.speculative_config)
        step = trace_model(model, config)
        if cause := next(verification_only_causes(config), None):
            return Traced(step, verification_only=cause)
        try:
            return Traced(step, meta_drafter.build_and_trace(model, config, build))
        except UnsupportedError as error:
            return Traced(step, verification_only=str(error))
    finally:  # A later model would be given these meta tables, and would repeat these names.
        _ROPE_DICT.clear()
        config.compilation_config.static_forward_context.clear()
