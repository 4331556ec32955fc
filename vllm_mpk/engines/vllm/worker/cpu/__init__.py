"""Lets vLLM's CUDA wheel serve on a CPU, by standing in for the CPU operators that it lacks.

Importing this package patches vLLM. Only the plugin's own worker does so, and only without a GPU.
"""

from vllm.v1.worker.cpu_worker import CPUWorker as Worker  # isort: skip (it must patch torch first)

from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from triton.runtime import interpreter
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as moe
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.model_loader import utils as loader_utils
from vllm.triton_utils import tl
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.gpu.sample import gumbel, sampler

from vllm_mpk.engines.vllm import releases
from vllm_mpk.engines.vllm.worker import experts, quantized
from vllm_mpk.engines.vllm.worker.cpu import attention, context_kv, four_bit, fp8  # noqa: F401
from vllm_mpk.ops.experts import run_experts

__all__ = ["Worker"]

_ACTIVATIONS = (  # Layers look these operators up, even if they never call them.
    *("silu_and_mul", "mul_and_silu", "gelu_and_mul", "gelu_tanh_and_mul"),
    *("gelu_new", "gelu_fast", "gelu_quick", "relu_squared"),
)


def _sample(
    logits: torch.Tensor, rows: torch.Tensor, temperature: torch.Tensor, *args: Any, **kwargs: Any
) -> torch.Tensor:
    """Triton's interpreter takes 200 ms for the noise, which a greedy batch does not need."""
    if temperature[rows].any():
        return _gumbel_sample(logits, rows, temperature, *args, **kwargs)
    return logits.argmax(-1)


def _run_experts(layer: Any, *args: Any) -> Any:
    return experts.routed_forward(layer, partial(_mix, layer))(*args)


def _run_routed(routed: Any, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> Any:
    """The start-up check's probes choose the quantised experts themselves."""
    layer = get_forward_context().no_compile_layers[routed.layer_name]
    return _mix(layer, x, ids, weights, experts.describe(layer))


def _mix(layer: Any, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, spec: Any) -> Any:
    routed, biases = layer.routed_experts, experts.own_biases(layer)
    if hasattr(routed, "dequantized"):  # They were repacked.
        gate_up, down = routed.dequantized
        if routed.activation.value == "swigluoai":  # Only the plugin's copy is reordered.
            spec = replace(spec, gate_order=experts.CLAMPED_ORDERS["CPU"])
        return run_experts(x, ids, weights, gate_up, down, spec, [-y.to(x) for y in biases])
    if matrices := quantized.expert_weights(layer):
        settings = routed.quant_method.moe_quant_config
        return fp8.run_experts(settings, x, ids, weights, *matrices, spec)
    return run_experts(x, ids, weights, routed.w13_weight, routed.w2_weight, spec, biases)


def _architecture(model_config: Any) -> tuple[type, str]:
    """A hybrid model gets the class that a GPU would run. Only it pays for those imports."""
    model_class, name = _cpu_architecture(model_config)
    may_be_hybrid = model_config.is_hybrid or name.endswith("MTP")
    if not (may_be_hybrid and releases.takes_hybrid_models()):
        return model_class, name
    from vllm_mpk.engines.vllm.worker.cpu.recurrent import class_on_cuda

    return class_on_cuda(model_class), name


def _speed_up_interpreter() -> None:
    """Triton's interpreter runs vLLM's own kernels. This drops work that changes no result."""
    # It checks each integer operation for overflow, and outside debug mode ignores the outcome.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)

    # It patches triton.language for every call, and restores it for a compiler that never runs.
    patch_language, patched = interpreter._patch_lang, set()

    def patch_once(function: Any) -> Any:
        if function not in patched:
            patch_language(function)
            patched.add(function)
        return interpreter._LangPatchScope()

    interpreter._patch_lang = patch_once


_speed_up_interpreter()
_cpu_architecture = loader_utils.get_model_architecture
loader_utils.get_model_architecture = _architecture
_gumbel_sample, sampler.gumbel_sample = sampler.gumbel_sample, _sample
topk_topp_sampler.HAS_TRITON = False  # That kernel crashes Triton's interpreter.
topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch

# Experts, and on a CPU with AMX small matrices, would be packed for kernels that the wheel lacks.
layer_utils.check_cpu_sgl_kernel = lambda n, k, dtype: False
moe.select_unquantized_moe_backend = lambda moe_config: (moe.UnquantizedMoeBackend.CPU, None)
moe.UnquantizedFusedMoEMethod.process_weights_after_loading = lambda method, layer: None
MoERunner._forward_impl = _run_experts
RoutedExperts.forward_modular = _run_routed

_operators = torch.library.Library("_C", "FRAGMENT")
if not hasattr(torch.ops._C, "init_cpu_memory_env"):  # It only binds memory to a NUMA node.
    _operators.define("init_cpu_memory_env(int[] nodes) -> ()")
    _operators.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")
for _name in _ACTIVATIONS:
    if not hasattr(torch.ops._C, _name):
        _operators.define(f"{_name}(Tensor(a!) output, Tensor input) -> ()")

# Older releases need more. Triton's interpreter has no device library, and pipeline stages call
# more of CUDA's streams than vLLM's stand-ins have.
if hasattr(gumbel, "tldevice"):
    gumbel.tldevice = SimpleNamespace(log1p=lambda x: tl.log(1 + x.to(tl.float64)).to(x.dtype))
for _name in ("wait_event", "record_event", "synchronize"):
    if not hasattr(torch.cuda.Stream, _name):
        setattr(torch.cuda.Stream, _name, lambda *args: None)
setattr(torch.Tensor, "record_stream", lambda *args: None)  # noqa: B010
