"""Stands in for the FP8 kernels. Importing this module installs the stand-ins.

Projections go through vLLM's own CUTLASS classes and experts through its Triton one, so weights are
left as on a GPU. Only the compiled operators are replaced. Activations are rounded to FP8 where
stock rounds them on a GPU. Marlin, if it is asked for, multiplies by dequantised weights, and
leaves integers in the layer.
"""

from typing import Any

import torch
from torch.nn.functional import silu
from vllm import _custom_ops
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
from vllm.model_executor.layers.quantization import fp8, modelopt
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w8a8_fp8 as compressed_experts,
)
from vllm.model_executor.layers.quantization.online import fp8 as online
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8DynamicTokenSym
from vllm.model_executor.utils import replace_parameter
from vllm.platforms import PlatformEnum

from vllm_mpk.engines.vllm.worker.cpu.four_bit import apply_dequantized
from vllm_mpk.ir.formats import FP8_MAX, to_fp8
from vllm_mpk.ir.specs import MoESpec
from vllm_mpk.ops.dequantize import Quantized

_SMALLEST_SCALE = 1 / (FP8_MAX * 512)


def run_experts(
    settings: Any,
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    gate_up: Quantized,
    down: Quantized,
    spec: MoESpec,
) -> torch.Tensor:
    """`settings` is the layer's `FusedMoEQuantConfig`."""

    def multiply(inputs: torch.Tensor, weight: Quantized) -> torch.Tensor:
        """Both the inputs and the result are [tokens, chosen experts, features]."""
        result = x.new_empty(*ids.shape, weight.values.shape[1])
        for expert in ids.unique().tolist():
            matrix = weight.read(range(weight.shape[-2]), expert)
            result[ids == expert] = (inputs[ids == expert] @ matrix.T).to(x.dtype)
        return result

    inputs = _rounded(x, settings.a1_scale, settings)[:, None].expand(*ids.shape, -1)
    first, second = multiply(inputs, gate_up).chunk(2, -1)
    gated = spec.swiglu(second, first) if spec.gate_order.up_first else spec.swiglu(first, second)
    outputs = multiply(_rounded(gated, settings.a2_scale, settings), down)
    return (weights[..., None] * outputs).sum(1).to(x.dtype)


def _rounded(x: torch.Tensor, static_scale: torch.Tensor | None, settings: Any) -> torch.Tensor:
    """A dynamic scale covers part of a token, a token, or the whole batch."""
    per_token = x.shape[-1] if settings.per_act_token_quant else x.numel()
    groups = x.reshape(-1, settings.block_shape[1] if settings.block_shape else per_token)
    values, scales = _scaled_fp8_quant(groups, static_scale, use_per_token_if_dynamic=True)
    return (values.float() * scales).view(x.shape)


def _scaled_fp8_quant(
    x: torch.Tensor, scale: torch.Tensor | None = None, use_per_token_if_dynamic: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """The GPU divides by a token's scale, but multiplies by a tensor's inverse. Ties show that."""
    if scale is None and use_per_token_if_dynamic:
        scale = (x.abs().amax(1, keepdim=True).float() / FP8_MAX).clamp(min=_SMALLEST_SCALE)
        return to_fp8(x.float() / scale), scale
    if scale is None:
        scale = x.abs().max().float().view(1) / FP8_MAX
    return to_fp8(x.float() * (1 / scale)), scale


def _silu_and_mul_quant(result: torch.Tensor, x: torch.Tensor, scale: torch.Tensor) -> None:
    gate, up = x.chunk(2, -1)
    result.copy_(_scaled_fp8_quant(silu(gate) * up, scale)[0])


def _cutlass_scaled_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    out_dtype: torch.dtype,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """`b` is [K, N]. As in CUTLASS, the scales' sizes tell what each of them covers."""
    if scale_b.numel() in (1, b.shape[1]):
        scale_b = scale_b.view(1, -1)
    product = _widen(a, torch.atleast_2d(scale_a)) @ _widen(b, scale_b)
    return (product if bias is None else product + bias).to(out_dtype)


def _widen(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    for axis, size in enumerate(values.shape):
        if scales.shape[axis] not in (1, size):
            scales = scales.repeat_interleave(128, axis).narrow(axis, 0, size)
    return values.float() * scales


def _repack(kernel: Any, layer: Any) -> None:
    """The layer has [N, K] with block scales, and otherwise [K, N]."""
    name = "weight_scale_inv" if hasattr(layer, "weight_scale_inv") else "weight_scale"
    rows, scales = layer.weight.data, getattr(layer, name).data
    if not kernel.block_quant:
        rows, scales, widths = rows.T, scales.view(-1, 1), layer.logical_widths
        if len(scales) == len(widths):
            scales = torch.cat([x.expand(n, 1) for x, n in zip(scales, widths, strict=True)])
    layer.dequantized = (_widen(rows, scales).to(layer.params_dtype),)
    replace_parameter(layer, "weight", _as_integers(rows))
    if getattr(layer, "bias", None) is not None:
        layer.bias.data.neg_()


def _as_integers(rows: torch.Tensor) -> torch.Tensor:
    return ~rows.contiguous().view(torch.int32)


class _RepackedExperts(TritonExperts):
    @staticmethod
    def prepare_fp8_weights(layer: Any, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        matrices, scales = tensors[:2], tensors[2:4]
        layer.dequantized = tuple(
            _widen(x, y[:, None, None] if y.dim() == 1 else y).to(layer.params_dtype)
            for x, y in zip(matrices, scales, strict=True)
        )
        return *map(_as_integers, matrices), *scales


def _select_experts(config: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
    if getattr(config, "moe_backend", None) == "marlin":
        return Fp8MoeBackend.MARLIN, _RepackedExperts
    return Fp8MoeBackend.TRITON, TritonExperts


def _use_cutlass_or_marlin(choices: dict[Any, list[Any]]) -> None:
    cutlass = next(x for x in choices[PlatformEnum.CUDA] if x.__name__.startswith("Cutlass"))
    marlins = [x for x in choices[PlatformEnum.CUDA] if x.__name__.startswith("Marlin")]
    for kernel in marlins:
        kernel.process_weights_after_loading, kernel.apply_weights = _repack, apply_dequantized
    choices[PlatformEnum.CPU] = [cutlass, *marlins]
    for kernel in choices[PlatformEnum.CPU]:
        kernel.is_supported = classmethod(lambda *_: (True, None))


_custom_ops.scaled_fp8_quant = _scaled_fp8_quant
_custom_ops.cutlass_scaled_mm = _cutlass_scaled_mm
_operators = torch.library.Library("_C", "FRAGMENT")
if not hasattr(torch.ops._C, "silu_and_mul_quant"):
    _operators.define("silu_and_mul_quant(Tensor(a!) result, Tensor input, Tensor scale) -> ()")
_operators.impl("silu_and_mul_quant", _silu_and_mul_quant, "CPU")
_use_cutlass_or_marlin(kernels._POSSIBLE_FP8_KERNELS)
_use_cutlass_or_marlin(kernels._POSSIBLE_FP8_BLOCK_KERNELS)
for _module in (fp8, modelopt, compressed_experts, online):
    _module.select_fp8_moe_backend = _select_experts

# With CUTLASS, each token gets its own scale.
fp8.cutlass_fp8_supported = online.cutlass_fp8_supported = lambda: True
online.Fp8PerTensorOnlineLinearMethod.activation_quant_key = kFp8DynamicTokenSym
# Compiling this would need a C++ compiler, and real tensors.
online.per_block_cast_to_fp8 = online.per_block_cast_to_fp8.__wrapped__
