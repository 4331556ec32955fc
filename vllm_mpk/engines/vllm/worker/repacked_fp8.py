"""Copies the FP8 weights that vLLM repacks for Marlin or Humming, as on cards without FP8 MMAs.

| The checkpoint's scales | A projection's   | Experts'                                   |
|-------------------------|------------------|--------------------------------------------|
| Per tensor              | [joined layers]  | [experts, 2] for gate and up, or [experts] |
| Per channel             | [N] or [N, 1]    | The same, for each expert                  |
| Blocks                  | [N/128, K/128]   | The same, for each expert                  |
"""

from typing import Any, NamedTuple

import torch
from vllm.config import get_current_vllm_config
from vllm.platforms import current_platform

from vllm_mpk.engines.vllm.quantization import asks_for_repack
from vllm_mpk.engines.vllm.worker.repacked import Loaded, RepackedLayer, has_alternating_rows
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.formats import FP8, FP8_BLOCKS
from vllm_mpk.ops.dequantize import Quantized


class Matrix(NamedTuple):
    """The tensors share no memory with the layer's, which a repack overwrites."""

    values: torch.Tensor
    scales: torch.Tensor


class Fp8Layer(RepackedLayer[Matrix]):
    kind = "fp8"
    is_followed = False  # Most kernels leave FP8 rows, which quantized.py finds by itself.

    @staticmethod
    def suits(layer: Any) -> bool:
        """The layer must not be repacked yet. One that vLLM quantises online has 16 bits still."""
        values = layer._parameters.get("w13_weight", layer._parameters.get("weight"))
        if values is None or values.dtype != FP8:
            return False
        # Hopper's own kernels leave rows, so its layers are spared a passing copy.
        is_other_card = current_platform.is_cuda() and not current_platform.is_device_capability(90)
        return is_other_card or asks_for_repack(get_current_vllm_config())

    def put_aside(self, layer: Any) -> Loaded[Matrix]:
        matrices, biases = {}, {}
        for prefix in ("w13_", "w2_") if hasattr(layer, "w13_weight") else ("",):
            name = f"{prefix}weight"
            scales = getattr(layer, f"{name}_scale_inv", getattr(layer, f"{name}_scale", None))
            if scales is None:
                raise UnsupportedError("has FP8 values without scales")
            rows = getattr(layer, name).data.clone(memory_format=torch.contiguous_format)
            matrices[prefix] = Matrix(rows, scales.data.to(torch.float32, copy=True))
            if (bias := getattr(layer, f"{prefix}bias", None)) is not None:
                biases[prefix] = bias.data.clone()
        return Loaded(matrices, biases)

    def adopt(self, layer: Any, loaded: Loaded[Matrix]) -> None:
        values = (getattr(layer, f"{prefix}weight", None) for prefix in loaded.matrices)
        if not any(x is not None and x.dtype == torch.int32 for x in values):
            return
        self.is_followed = True
        if "w13_" in loaded.matrices and has_alternating_rows(layer):
            raise UnsupportedError("has repacked FP8 experts whose gates and ups alternate")
        self.keep_copies(layer, loaded)

    def copy_of(self, layer: Any, matrix: Matrix) -> Quantized:
        values, scales = matrix
        *experts, outputs, inputs = values.shape
        if block := getattr(layer, "weight_block_size", None):
            shape = (*experts, *FP8_BLOCKS.scales_shape(outputs, inputs))
            is_whole = scales.numel() == torch.Size(shape).numel()
            scales = scales.reshape(shape) if is_whole else scales
        else:
            widths = [outputs // 2] * 2 if experts else layer.logical_widths
            scales = scales.reshape(*experts, -1)
            if scales.shape[-1] == len(widths) and (experts or _has_one_scale(layer)):
                scales = _join_scales(values, scales, widths)
            scales = _by_output(scales, widths)
        return Quantized.recognize("", values, scales, block)


def _has_one_scale(layer: Any) -> bool:
    """A repack may repeat, reorder and rescale the scales, and pad them with zeros."""
    scales = getattr(layer, "weight_scale", None)
    return scales is None or bool(((scales == scales.max()) | (scales == 0)).all())


def _join_scales(values: torch.Tensor, scales: torch.Tensor, widths: list[int]) -> torch.Tensor:
    """Rounds joined layers to their largest scale, in place, as vLLM did before its repack.

    It does so for all experts, and for some methods' projections. That moves values by up to 6%.
    """
    from vllm.model_executor.layers.quantization.utils.w8a8_utils import requantize_with_max_scale

    largest = scales.amax(-1, keepdim=True)
    if not (scales == largest).all():
        matrices = values.view(-1, *values.shape[-2:])
        for matrix, own in zip(matrices, scales.view(-1, len(widths)), strict=True):
            requantize_with_max_scale(matrix, own, widths)
    return largest


def _by_output(scales: torch.Tensor, widths: list[int]) -> torch.Tensor:
    """A layer that the checkpoint has joined already loads only its first scale."""
    if scales.shape[-1] == len(widths):
        scales = scales.where(scales > torch.finfo(scales.dtype).min, scales[..., :1])
        parts = zip(scales.split(1, -1), widths, strict=True)
        return torch.cat([x.expand(*x.shape[:-1], width) for x, width in parts], -1)[..., None]
    if scales.shape[-1] == 1:
        return scales.repeat_interleave(sum(widths), -1)[..., None]
    return scales[..., None]
