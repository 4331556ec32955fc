"""Finds each quantised layer's weights, and spells the layer as a plain projection.

Repacked weights were followed as they loaded, in repacking.py. FP8 rows are vLLM's live tensors.
Every FP8 kernel that vLLM runs on Hopper with FP8 activations leaves one of these layouts:

| Scales              | Values                                     | Scales' shape              |
|---------------------|--------------------------------------------|----------------------------|
| Per tensor          | A [K, N] view of rows, maybe padded to 16  | [] or [1]                  |
| Per channel         | The same                                   | [N] or [N, 1]              |
| Blocks              | [N, K], where N may be padded to 128       | [N / 128, K / 128]         |
| Experts, per tensor | [experts, N, K]                            | [experts]                  |
| Experts, otherwise  | The same                                   | As above, for each expert  |

The weight-only kernels, Marlin and Humming, repack the values into integers. A reload writes into
the same memory, as vLLM's own CUDA graphs need, so the views that are made here stay right.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from vllm_mpk.engines.vllm.worker import four_bit, repacked
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ops.dequantize import Quantized

_PLAIN_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# Stock needs the last two only to round its activations, which the megakernel does not do.
_KNOWN_TENSORS = {"weight", "bias", "weight_scale", "weight_scale_inv"}
_KNOWN_TENSORS |= {"input_scale", "input_scale_ub"}


class PlainProjection(NamedTuple):
    """Takes the place of a layer's `quant_method`, and leaves the activations unrounded."""

    weight: Quantized

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return nn.functional.linear(x, self.weight.dequantized(x.dtype), bias)


def projections(model: nn.Module) -> Iterator[tuple[Any, Quantized]]:
    """Yields each quantised projection or LM head with its weight, or declines one by name."""
    for name, layer in model.named_modules():
        if not isinstance(layer, LinearBase | ParallelLMHead):
            if isinstance(layer, VocabParallelEmbedding) and repacked.of(layer):
                raise UnsupportedError(f"{name} is a quantized embedding")
            continue
        if followed := repacked.of(layer):
            _require_no_transform(name, layer)
            yield layer, followed.weight(name)
        elif not _is_plain(layer, "weight"):
            yield layer, _projection(name, layer)


def expert_weights(layer: Any) -> tuple[Quantized, Quantized] | None:
    """Returns the gate-up and down weights of a layer of experts, if those are quantised."""
    experts = layer.routed_experts
    if followed := repacked.of(experts):
        if (padded := experts.hidden_size) != (layer.moe_config.hidden_dim_unpadded or padded):
            raise UnsupportedError(
                f"{layer.layer_name} has its hidden size padded to {padded} (use another "
                "--moe-backend)"
            )
        _require_no_undeclared_biases(layer)
        gate_up, down = (
            followed.weight(f"{layer.layer_name}.{x}weight", x) for x in ("w13_", "w2_")
        )
        return gate_up, down
    if _is_plain(experts, "w13_weight"):
        return None
    # A rank's part of an expert may end inside a block. vLLM then cuts the blocks smaller.
    declared = getattr(experts, "weight_block_size", None)
    block = getattr(experts.quant_method, "moe_block_shape", declared)
    if block and block != declared:
        raise UnsupportedError(
            f"{layer.layer_name} has scales for blocks of {block[0]} x {block[1]}, because a rank "
            "holds part of a block (use fewer ranks, or --moe-backend deep_gemm, which pads it)"
        )

    def recognize(part: str) -> Quantized:
        name = f"{layer.layer_name}.{part}"
        values, scales = _values_and_scales(name, experts, part, "--moe-backend triton")
        if scales.dim() == 1:
            scales = scales[:, None, None]
        return Quantized.recognize(name, values, scales, block)

    return recognize("w13_weight"), recognize("w2_weight")


def _require_no_undeclared_biases(layer: Any) -> None:
    """vLLM adds the biases that a GPTQ checkpoint has, even if the model declares none."""
    experts = layer.routed_experts
    biases = (getattr(experts, x, None) for x in getattr(experts, "_loaded_expert_biases", ()))
    if not layer.moe_config.has_bias and any(x is not None and x.any() for x in biases):
        raise UnsupportedError(
            f"{layer.layer_name} has biases in its checkpoint that the model does not declare"
        )


def _is_plain(layer: Any, weight: str) -> bool:
    return getattr(getattr(layer, weight, None), "dtype", None) in _PLAIN_DTYPES


def _projection(name: str, layer: Any) -> Quantized:
    values, scales = _values_and_scales(name, layer, "weight", "--linear-backend cutlass")
    _require_no_transform(name, layer)
    _require_known_tensors(name, layer)
    block = getattr(layer, "weight_block_size", None)
    rows = values if block else values.t()  # `recognize` checks the strides, which tell a square.
    outputs, inputs = sum(layer.logical_widths), four_bit.input_size(layer)
    if not (0 <= len(rows) - outputs < 128 and 0 <= rows.shape[1] - inputs < 16):
        raise UnsupportedError(
            f"{name} has a weight of shape {list(values.shape)}, "
            f"for {inputs} inputs and {outputs} outputs"
        )
    if not block and scales.shape in ((len(rows),), (len(rows), 1)):
        scales = scales.view(-1, 1)[:outputs]
    return Quantized.recognize(name, rows[:outputs, :inputs], scales, block)


def _values_and_scales(
    name: str, layer: Any, weight: str, remedy: str
) -> tuple[torch.Tensor, torch.Tensor]:
    values, scales = getattr(layer, weight, None), getattr(layer, f"{weight}_scale_inv", None)
    if scales is None:  # Both kinds multiply the values, despite the name.
        scales = getattr(layer, f"{weight}_scale", None)
    if values is None or scales is None:
        method = type(layer.quant_method).__name__
        raise UnsupportedError(f"{name} is quantized by {method}, not to scaled FP8 values")
    if values.dtype == torch.int32:
        raise UnsupportedError(f"{name} is repacked, as for Marlin or Humming (use {remedy})")
    return values.detach(), scales.detach()


def _require_no_transform(name: str, layer: Any) -> None:
    """A rotation of the inputs or outputs wraps the layer's method."""
    if hasattr(layer.quant_method, "quant_method"):
        method = type(layer.quant_method).__name__
        raise UnsupportedError(f"{name} has a transform around its quantized weight ({method})")


def _require_known_tensors(name: str, layer: Any) -> None:
    members = vars(layer) | layer._parameters | layer._buffers | layer._modules
    held = {key for key, x in members.items() if isinstance(x, torch.Tensor | nn.Module)}
    if unknown := sorted(held - _KNOWN_TENSORS):
        raise UnsupportedError(f"{name} has {', '.join(unknown)} beside its FP8 values and scales")
