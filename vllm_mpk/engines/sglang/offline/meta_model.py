"""Builds the arguments and the model that SGLang's server would have, without weights or a GPU."""

import argparse
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt import distributed, runtime_context
from sglang.srt.configs import model_execution
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.dp_attention import initialize_dp_attention
from sglang.srt.layers.moe import initialize_moe_config
from sglang.srt.layers.quantization import fp8
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from sglang.srt.mem_cache.kv_cache_dtype import configure_kv_cache_dtype
from sglang.srt.model_executor.model_runner_components.spec_aux_hidden_state import (
    resolve_spec_aux_hidden_state_config,
)
from sglang.srt.model_loader import loader
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.server_args import ServerArgs
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from sglang.srt.utils.server_args_config_parser import ConfigArgumentMerger

from vllm_mpk.engines.meta_weights import WithoutValues
from vllm_mpk.frontend.trace_patches import TracePatches
from vllm_mpk.ir.formats import FP8
from vllm_mpk.serving import flags
from vllm_mpk.serving.settings import ServingSettings

_BACKENDS = ("attention_backend", "prefill_attention_backend", "decode_attention_backend")


def parse(arguments: Sequence[str]) -> tuple[argparse.Namespace, ServingSettings]:
    """Takes the arguments of `sglang.launch_server`, with or without `--executor mpk`."""
    parser = argparse.ArgumentParser(prog="sglang.launch_server", usage="...")
    ServerArgs.add_cli_args(parser)
    flags.add_group(parser, "SGLang")
    if "--config" in (arguments := [*arguments, "--executor", "mpk"]):
        arguments = ConfigArgumentMerger(parser).merge_config_with_args(arguments)
    given = flags.take_settings(args := parser.parse_args(arguments)) or {}
    given.pop("admin_key", None)
    return args, ServingSettings(**given)


def backends_named(args: argparse.Namespace) -> list[str]:
    return [backend for name in _BACKENDS if (backend := getattr(args, name))]


class MetaRunner:
    """It has what a trace reads of SGLang's model runner. Making one publishes the arguments."""

    device = "cpu"
    model: torch.nn.Module

    def __init__(self, args: argparse.Namespace) -> None:
        on_cpu = {**vars(args), **dict.fromkeys(_BACKENDS), "attention_backend": "triton"}
        self._args = ServerArgs.from_cli_args(argparse.Namespace(**on_cpu | {"device": "cpu"}))
        ranks = runtime_context.SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0)
        runtime_context.publish(self._args, role="scheduler", ranks=ranks)
        self.model_config = ModelConfig.from_server_args(self._args)
        algorithm = runtime_context.get_spec().speculative_algorithm
        self.spec_algorithm = SpeculativeAlgorithm.from_string(algorithm)
        self.kv_cache_dtype = self._kv_dtype(quantization=None)

    def model_context(self) -> AbstractContextManager[None]:
        return nullcontext()  # `built` has selected the target.

    @contextmanager
    def built(self) -> Iterator[None]:
        """Inside the block it has its model."""
        config, target = self.model_config, model_execution.ModelRole.TARGET
        self.spec_aux_config = resolve_spec_aux_hidden_state_config(
            server_args=self._args,
            model_config=config,
            spec_algorithm=self.spec_algorithm,
            is_draft_worker=False,
        )
        with _one_rank(self._args), _as_on_hopper():
            initialize_moe_config()
            choices = model_execution.resolve_model_execution_configs({target: config})
            runtime_context.install_model_execution_configs(choices)
            with model_execution.model_role_scope(target):
                quantization = loader._get_quantization_config(config, LoadConfig())
                self.kv_cache_dtype = self._kv_dtype(quantization)
                with set_default_torch_dtype(config.dtype), torch.device("meta"):
                    self.model = loader._initialize_model(config, LoadConfig(), quantization)
                    _finish_loading(self.model)
                yield

    def _kv_dtype(self, quantization: Any) -> torch.dtype:
        _, dtype = configure_kv_cache_dtype(
            server_args_kv_cache_dtype=runtime_context.get_model().kv_cache_dtype,
            quant_config=quantization,
            model_dtype=self.model_config.dtype,
            is_draft_worker=False,
            is_dflash=False,
            speculative_draft_attention_backend=None,
        )
        return dtype


@contextmanager
def _one_rank(args: Any) -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        try:
            distributed.initialize_model_parallel()
            initialize_dp_attention(server_args=args)
            yield
        finally:
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()


def _as_on_hopper() -> TracePatches:
    """Has SGLang lay FP8 weights out as it would there, without the kernels that it lacks."""
    from sglang.srt.layers.rotary_embedding import factory

    def quantize_rows(weight: torch.Tensor, group: int) -> tuple[torch.Tensor, torch.Tensor]:
        return weight.to(FP8), weight.new_empty(len(weight), 1, dtype=torch.float32)

    patches = TracePatches()
    patches.replace_attribute(fp8, "cutlass_fp8_supported", lambda: True)
    patches.replace_attribute(fp8, "per_token_group_quant_fp8", quantize_rows)
    patches.replace_attribute(CompressedTensorsConfig, "_check_scheme_supported", _is_supported)
    if not find_spec("vllm"):  # Without a GPU, SGLang imports a kernel from there.
        kernels = SimpleNamespace(rotary_embedding=None)
        patches.replace(sys.modules, "vllm", SimpleNamespace(_custom_ops=kernels))
        patches.replace(sys.modules, "vllm._custom_ops", kernels)
    patches.callback(factory._ROPE_DICT.clear)  # A later model would be given these meta tables.
    return patches


def _is_supported(*args: Any, **kwargs: Any) -> bool:
    return True


def _finish_loading(model: Any) -> None:
    """Has SGLang quantise and transpose its FP8 projections, as it does once they have loaded."""
    with WithoutValues():
        for layer in model.modules():
            method = getattr(layer, "scheme", None) or getattr(layer, "quant_method", None)
            if hasattr(layer, "weight") and "fp8" in type(method).__name__.lower():
                layer.quant_method.process_weights_after_loading(layer)
