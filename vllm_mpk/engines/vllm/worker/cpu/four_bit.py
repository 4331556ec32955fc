"""Stands in for the 4-bit kernels. Importing this module installs the stand-ins.

vLLM chooses among Hopper's kernels, and Machete's tensors are laid out as on a GPU. Any other
kernel multiplies by dequantised weights. Like Marlin, it leaves the layer's tensors in an order
that means nothing to the plugin.
"""

import functools
import re
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn.functional import linear
from vllm import _custom_ops
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.kernels.linear.mixed_precision import machete
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import break_fp4_bytes
from vllm.model_executor.parameter import permute_param_layout_
from vllm.platforms import PlatformEnum

from vllm_mpk.engines.vllm.worker import checkpoint_layouts
from vllm_mpk.engines.vllm.worker.checkpoint_layouts import nibbles

# Machete's blocks have 64 inputs of 128 outputs, and run along the outputs first. In a block, each
# bit of a nibble's index adds this many (inputs, outputs). That was read off a GPU.
_MACHETE_BITS = (
    *((0, 8), (8, 0), (1, 0), (16, 0), (32, 0), (2, 0), (4, 0)),
    *((0, 1), (0, 2), (0, 4), (0, 16), (0, 32), (0, 64)),
)
_MARLINS_LEAST_SCALE = 2**-6 / 448  # It takes NVFP4's subnormal scales for zero.
_EXPERT_MODULES = (
    *("auto_awq", "auto_gptq", "moe_wna16", "modelopt", "mxfp4"),
    *(
        f"compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_{x}"
        for x in ("wna16", "wna16_marlin", "w4a4_nvfp4", "w4a4_mxfp4")
    ),
)


@functools.lru_cache(8)
def machete_order(inputs: int, outputs: int) -> torch.Tensor:
    """Returns, for each nibble in memory, its place in a matrix of [inputs, outputs]."""
    places = torch.zeros(1, dtype=torch.int64, device="cpu")
    for input_step, output_step in _MACHETE_BITS:
        places = torch.cat([places, places + input_step * outputs + output_step])
    corners = torch.arange(inputs * outputs, device="cpu").view(inputs, outputs)[::64, ::128]
    return (corners[..., None] + places).flatten()


def _machete_prepack(words: torch.Tensor, **_: Any) -> torch.Tensor:
    if words.is_meta:
        return words.contiguous()
    codes = nibbles(words.T).T
    ordered = codes.flatten()[machete_order(*codes.shape)]
    return (ordered[::2] | ordered[1::2] << 4).view(torch.int32).view(words.shape)


def _machete_mm(
    a: torch.Tensor,
    b_q: torch.Tensor,
    b_type: Any,
    b_group_zeros: torch.Tensor | None,
    b_group_scales: torch.Tensor,
    b_group_size: int,
) -> torch.Tensor:
    groups, outputs = b_group_scales.shape
    ordered = nibbles(b_q.data).flatten()
    codes = torch.empty_like(ordered).index_put_((machete_order(a.shape[1], outputs),), ordered)
    weight = (codes.view(groups, -1, outputs).float() - b_type.bias) * b_group_scales[:, None]
    if b_group_zeros is not None:
        weight += b_group_zeros[:, None]
    return a @ weight.flatten(0, 1).to(a.dtype)


def _repack_integers(kernel: Any, layer: Any) -> None:
    def by_input(name: str, **packed: int) -> torch.Tensor:
        original = getattr(layer, name)
        alias = torch.Tensor._make_subclass(type(original), original.data)
        vars(alias).update(vars(original))
        return permute_param_layout_(alias, input_dim=0, output_dim=1, **packed).data

    codes = nibbles(by_input(kernel.w_q_name, packed_dim=0).T).T
    scales, zeros = by_input(kernel.w_s_name)[:, None], kernel.config.weight_type.bias
    if kernel.config.zero_points:
        zeros = nibbles(by_input(kernel.w_zp_name, packed_dim=1))[:, None]
    weight = (codes.unflatten(0, (len(scales), -1)).float() - zeros) * scales
    _keep(layer, weight.flatten(0, 1).T, getattr(layer, kernel.w_q_name))
    kernel._transform_param(layer, kernel.w_s_name, lambda x: x.data.flatten())


def _repack_floats(kernel: Any, layer: Any) -> None:
    scales = layer.weight_scale.data[..., None].float()
    if layer.weight_scale.dtype == torch.uint8:
        scales = (scales - 127).exp2()
    else:
        is_kept = scales >= scales.max() * _MARLINS_LEAST_SCALE
        scales = scales * is_kept * layer.weight_global_scale.data
    values = break_fp4_bytes(layer.weight.data, torch.float32).view(*scales.shape[:2], -1)
    _keep(layer, (values * scales).flatten(1), layer.weight)


def _keep(layer: Any, weight: torch.Tensor, values: torch.Tensor) -> None:
    layer.dequantized = (weight.to(layer.params_dtype),)
    values.data.bitwise_not_()
    if getattr(layer, "bias", None) is not None:
        layer.bias.data.neg_()


def apply_dequantized(kernel: Any, layer: Any, x: torch.Tensor, bias: Any = None) -> torch.Tensor:
    return linear(x, layer.dequantized[0], None if bias is None else -bias)


def _repack_experts(method: Any, layer: Any) -> None:
    matrices, named = [], layer._parameters.items()
    sizes = {"w13_": layer.hidden_size, "w2_": layer.intermediate_size_per_partition}
    for prefix, inputs in sizes.items():
        tensors = {k[len(prefix) :]: x.data for k, x in named if k.startswith(prefix) and x.numel()}
        matrices.append(checkpoint_layouts.read(tensors, inputs).dequantized())
        for tensor in checkpoint_layouts.roles(tensors)[:1]:
            assert tensor is not None
            tensor.bitwise_not_()
        if layer.moe_config.has_bias:
            tensors["bias"].neg_()
    layer.dequantized = tuple(x.to(layer.params_dtype) for x in matrices)


def _use_hoppers(choices: dict[Any, list[Any]], repack: Any) -> None:
    """Other plugins' kernels, and those for other GPUs, are left out."""
    repacking = ("Marlin", "Humming", "Triton")
    choices[PlatformEnum.CPU] = []
    for kernel in choices[PlatformEnum.CUDA]:
        if kernel.__name__.startswith(repacking):
            kernel.is_supported = kernel.can_implement = classmethod(lambda *_: (True, None))
            kernel.process_weights_after_loading, kernel.apply_weights = repack, apply_dequantized
        if kernel.__name__.startswith(("Machete", *repacking)):
            choices[PlatformEnum.CPU].append(kernel)


def _use_for_experts(module: Any) -> None:
    """The back end is Marlin in name only. It builds no kernel, and pads no experts."""
    for name, member in list(vars(module).items()):
        if re.fullmatch(r"select_\w*(wna16|fp4)_moe_backend", name):
            oracle = vars(import_module(member.__module__)).values()
            choice = next(filter(_is_enum, oracle)).MARLIN, TritonExperts
            setattr(module, name, lambda *_, choice=choice, **__: choice)
        elif _is_method(member) and re.search("AWQ|GPTQ|WNA16|[fF]p4", name):
            member.process_weights_after_loading = _repack_experts
            member.maybe_roundup_sizes = FusedMoEMethodBase.maybe_roundup_sizes


def _is_enum(member: Any) -> bool:
    return isinstance(member, type) and hasattr(member, "MARLIN")


def _is_method(member: Any) -> bool:
    return isinstance(member, type) and issubclass(member, FusedMoEMethodBase)


_custom_ops.machete_prepack_B, _custom_ops.machete_mm = _machete_prepack, _machete_mm
machete.current_platform = SimpleNamespace(is_cuda=lambda: True, is_device_capability=bool)
# A model on the CPU may be in float32, which stands for 16 bits here.
_group_sizes = machete.query_machete_supported_group_sizes(torch.bfloat16)
machete.query_machete_supported_group_sizes = lambda dtype: _group_sizes
_use_hoppers(kernels._POSSIBLE_KERNELS, _repack_integers)
_use_hoppers(kernels._POSSIBLE_NVFP4_KERNELS, _repack_floats)
_use_hoppers(kernels._POSSIBLE_MXFP4_KERNELS, _repack_floats)
for _name in _EXPERT_MODULES:
    if find_spec(_path := f"vllm.model_executor.layers.quantization.{_name}"):
        _use_for_experts(import_module(_path))
