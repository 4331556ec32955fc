"""Follows each 4-bit layer through vLLM's repack, and keeps its weights in a form that we read.

The checkpoint's tensors are put aside before the repack. If the layer's tensors then read back as
Machete's layout of those, they are used in place. Otherwise the layer gets a copy of our own. vLLM
repacks again in each reload, which repeats the proof or refreshes the copy.
"""

from typing import Any

import torch

from vllm_mpk.engines.vllm.worker import checkpoint_layouts
from vllm_mpk.engines.vllm.worker.checkpoint_layouts import Stored
from vllm_mpk.engines.vllm.worker.repacked import Loaded, RepackedLayer, has_alternating_rows
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ops.dequantize import Quantized

SAMPLE_OUTPUTS = 128  # The proof reads so many at a time, with all of their inputs.
_KNOWN_TENSORS = {
    *("qweight", "weight", "weight_packed", "weight_shape", "bias"),
    *("scales", "weight_scale", "weight_scale_2", "weight_global_scale"),
    *("qzeros", "weight_zero_point", "w_zp"),
    *("input_scale", "input_global_scale"),  # Stock may round its activations by these.
    *("g_idx", "weight_g_idx", "g_idx_sort_indices"),  # The orders that use these are declined.
}


class FourBitLayer(RepackedLayer[Stored]):
    kind = "four_bit"

    def __init__(self, layer: Any, inputs: dict[str, int]) -> None:
        super().__init__()
        self._inputs = inputs  # Each matrix has so many.
        # Some kernels add names for the same tensors, and those are still there in a reload.
        self._names = list(layer._parameters)

    def put_aside(self, layer: Any) -> Loaded[Stored]:
        matrices, biases = {}, {}
        for prefix, inputs in self._inputs.items():
            tensors = _tensors(layer, self._names, prefix)
            if unknown := sorted(tensors.keys() - _KNOWN_TENSORS):
                raise UnsupportedError(f"has {', '.join(unknown)} beside its 4-bit weights")
            matrices[prefix] = checkpoint_layouts.read(tensors, inputs)
            if "bias" in tensors and (not prefix or layer.moe_config.has_bias):
                biases[prefix] = tensors["bias"].to(layer.params_dtype, copy=True)
        if "w13_" in matrices and has_alternating_rows(layer):
            kind, values, scales, zeros, global_scale = matrices["w13_"]
            zeros = None if zeros is None else _gates_first(zeros)
            sides = _gates_first(scales), zeros, global_scale
            matrices["w13_"] = Stored(kind, _gates_first(values), *sides)
            if biases:
                biases["w13_"] = _gates_first(biases["w13_"])
        return Loaded(matrices, biases)

    def adopt(self, layer: Any, loaded: Loaded[Stored]) -> None:
        if in_place := self._in_place(layer, loaded):
            self._weights, self.cause = {"": in_place}, None
        else:
            self.keep_copies(layer, loaded)

    def refresh(self, layer: Any, loaded: Loaded[Stored]) -> None:
        super().refresh(layer, loaded)
        if not (self.is_copied or self._in_place(layer, loaded)):
            raise RuntimeError(f"vllm-mpk: {layer.prefix} no longer reads back as its checkpoint")

    def copy_of(self, layer: Any, matrix: Stored) -> Quantized:
        _, values, scales, zeros, global_scale = matrix
        if matrix.kind == "int4":
            group = 2 * values.shape[-1] // scales.shape[-1]
            return Quantized.int4("", values, scales, zeros, group)
        if global_scale is None:
            return Quantized.mxfp4("", values, scales)
        return Quantized.nvfp4("", values, scales, global_scale[..., None, None])

    def _in_place(self, layer: Any, loaded: Loaded[Stored]) -> Quantized | None:
        stored = loaded.matrices.get("")
        values, scales, zeros = checkpoint_layouts.roles(_tensors(layer, self._names))
        if stored is None or stored.kind != "int4" or values is None or scales is None:
            return None
        try:
            found = Quantized.machete("", values, scales, None if stored.zeros is None else zeros)
        except UnsupportedError:
            return None
        return found if _reads_back(found, stored) else None


def _gates_first(alternating: torch.Tensor) -> torch.Tensor:
    return torch.cat([alternating[:, 0::2], alternating[:, 1::2]], 1)


def _tensors(layer: Any, names: list[str], prefix: str = "") -> dict[str, torch.Tensor]:
    found = {x.removeprefix(prefix): getattr(layer, x, None) for x in names if x.startswith(prefix)}
    return {name: x.data for name, x in found.items() if x is not None and x.numel()}


def inputs_of_matrices(layer: Any) -> dict[str, int]:
    """Returns each 4-bit matrix's inputs by its prefix. The layer must not be repacked yet."""

    def is_packed(prefix: str) -> bool:
        tensors = _tensors(layer, list(layer._parameters), prefix)
        return checkpoint_layouts.roles(tensors)[0] is not None

    if not hasattr(layer, "quant_method"):
        return {}
    if is_packed("w13_"):
        return {"w13_": layer.hidden_size, "w2_": layer.intermediate_size_per_partition}
    return {"": input_size(layer)} if is_packed("") else {}


def input_size(layer: Any) -> int:
    """Takes a projection or an LM head, and counts this rank's inputs."""
    if hasattr(layer, "embedding_dim"):
        return layer.embedding_dim
    return getattr(layer, "input_size_per_partition", layer.input_size)


def _reads_back(found: Quantized, stored: Stored) -> bool:
    """Compares the first, the middle and the last outputs. `check` has only their shapes.

    Machete rounds the product of a scale and its zero point, by at most a sixteenth of the scale.
    A wrong code is off by all of it.
    """
    outputs, pairs = stored.values.shape
    if found.shape != (outputs, 2 * pairs):
        return False
    last = outputs - SAMPLE_OUTPUTS
    for first in () if stored.values.is_meta else {0, last // 2, last}:
        sample = slice(first, first + SAMPLE_OUTPUTS)
        errors = found.read(range(outputs)[sample]) - stored.dequantized(sample)
        scales = stored.scales[sample, :, None].float()
        if not (errors.unflatten(1, (scales.shape[1], -1)).abs() <= scales.abs() / 8).all():
            return False
    return True
