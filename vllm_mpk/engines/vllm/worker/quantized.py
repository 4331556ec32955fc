"""Finds each quantised layer's weights, and spells the layer as a plain projection.

Repacked weights were followed as they loaded, in repacking.py. FP8 rows are vLLM's live tensors.
A reload writes into the same memory, as vLLM's own CUDA graphs need, so the views that are made
here stay right.
"""

from collections.abc import Iterator
from typing import Any

from torch import nn
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from vllm_mpk.engines.fp8_layers import (
    fp8_projection,
    is_plain,
    require_no_transform,
    values_and_scales,
)
from vllm_mpk.engines.vllm.worker import four_bit, repacked
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ops.dequantize import Quantized


def projections(model: nn.Module) -> Iterator[tuple[Any, Quantized]]:
    """Yields each quantised projection or LM head with its weight, or declines one by name."""
    for name, layer in model.named_modules():
        if not isinstance(layer, LinearBase | ParallelLMHead):
            if isinstance(layer, VocabParallelEmbedding) and repacked.of(layer):
                raise UnsupportedError(f"{name} is a quantized embedding")
            continue
        if followed := repacked.of(layer):
            require_no_transform(name, layer)
            yield layer, followed.weight(name)
        elif not is_plain(layer):
            inputs, block = four_bit.input_size(layer), getattr(layer, "weight_block_size", None)
            yield layer, fp8_projection(name, layer, inputs, block, "--linear-backend cutlass")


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
    if is_plain(experts, "w13_weight"):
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
        values, scales = values_and_scales(name, experts, part, "--moe-backend triton")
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
