"""Follows each 4-bit layer through vLLM's repack, and keeps its weights in a form that we read.

The checkpoint's tensors are put aside before the repack. If the layer's tensors then read back as
Machete's layout of those, they are used in place. Otherwise the layer gets a copy of our own. vLLM
repacks again in each reload, which repeats the proof or refreshes the copy.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from vllm_mpk.engines.copies import checksums, free_bytes
from vllm_mpk.engines.vllm.worker import checkpoint_layouts
from vllm_mpk.engines.vllm.worker.checkpoint_layouts import Stored
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ops.dequantize import Quantized

SAMPLE_OUTPUTS = 128  # The proof reads so many at a time, with all of their inputs.
_REPACK_ROOM = 8  # A layer is repacked and copied within so many times its own bytes.
_ATTRIBUTE = "mpk_four_bit"
_KNOWN_TENSORS = {
    *("qweight", "weight", "weight_packed", "weight_shape", "bias"),
    *("scales", "weight_scale", "weight_scale_2", "weight_global_scale"),
    *("qzeros", "weight_zero_point", "w_zp"),
    *("input_scale", "input_global_scale"),  # Stock may round its activations by these.
    *("g_idx", "weight_g_idx", "g_idx_sort_indices"),  # The orders that use these are declined.
}
_OUT_OF_MEMORY = (
    "is in a layout that needs a copy of the 4-bit weights, and the GPU has no room for one"
)


class Loaded(NamedTuple):
    """A layer's tensors as its checkpoint has them."""

    matrices: dict[str, Stored]
    biases: dict[str, torch.Tensor]


class FourBitLayer:
    """A projection has one matrix, whose prefix is empty. Experts have `w13_` and `w2_`."""

    def __init__(self, layer: Any, inputs: dict[str, int]) -> None:
        self._inputs = inputs  # Each matrix has so many.
        # Some kernels add names for the same tensors, and those are still there in a reload.
        self._names = list(layer._parameters)
        self._weights: dict[str, Quantized] = {}
        # It says why we cannot read the layer, in words that follow the layer's name.
        self.cause: str | None = "has not been through vLLM's repack"
        self._checksums: torch.Tensor | None = None
        self.is_copied = False
        self.biases: dict[str, torch.Tensor] = {}  # A repack may reorder the layer's own.

    def weight(self, name: str, prefix: str = "") -> Quantized:
        if self.cause:
            raise UnsupportedError(f"{name} {self.cause}")
        return replace(self._weights[prefix], name=name)

    @property
    def copies(self) -> list[torch.Tensor]:
        return [x.values for x in self._weights.values()] if self.is_copied else []

    def release(self, cause: str) -> None:
        self._weights, self.cause, self.is_copied, self.biases = {}, cause, False, {}

    def watch(self, layer: nn.Module) -> None:
        """Takes checksums, unless it has done so since the last repack."""
        if self._checksums is None:
            self._checksums = self._current_checksums(layer)

    def is_current(self, layer: nn.Module) -> bool:
        """Says whether only repacks have changed the layer and its copy since `watch`."""
        before, self._checksums = self._checksums, self._current_checksums(layer)
        return before is None or torch.equal(before, self._checksums)

    def _current_checksums(self, layer: nn.Module) -> torch.Tensor:
        """The copy counts too, since sleep may have discarded it."""
        tensors = *layer.parameters(recurse=False), *self.copies
        return checksums(x for x in tensors if not x.is_meta)

    def put_aside(self, layer: Any) -> Loaded:
        """Call it before the repack."""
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

    def adopt(self, layer: Any, loaded: Loaded) -> None:
        """Call it after the first repack."""
        if in_place := self._in_place(layer, loaded):
            self._weights = {"": in_place}
        else:
            self._weights = {prefix: _copy_of(x) for prefix, x in loaded.matrices.items()}
            self.is_copied, self.biases = True, loaded.biases
        self.cause = None

    def refresh(self, layer: Any, loaded: Loaded) -> None:
        """In a reload, vLLM's tensors end where they were, as its CUDA graphs need. So do ours."""
        self._checksums = None
        if self.is_copied:
            for prefix, weight in self._weights.items():
                weight.values.copy_(_copy_of(loaded.matrices[prefix]).values)
            for prefix, bias in self.biases.items():
                bias.copy_(loaded.biases[prefix])
        elif not self._in_place(layer, loaded):
            raise RuntimeError(f"vllm-mpk: {layer.prefix} no longer reads back as its checkpoint")

    def _in_place(self, layer: Any, loaded: Loaded) -> Quantized | None:
        stored = loaded.matrices.get("")
        values, scales, zeros = checkpoint_layouts.roles(_tensors(layer, self._names))
        if stored is None or stored.kind != "int4" or values is None or scales is None:
            return None
        try:
            found = Quantized.machete("", values, scales, None if stored.zeros is None else zeros)
        except UnsupportedError:
            return None
        return found if _reads_back(found, stored) else None


class FourBitLayers:
    """Holds the 4-bit layers of a target and its drafter."""

    def __init__(self) -> None:
        self._layers: dict[nn.Module, FourBitLayer] = {}
        self._is_loading = self._is_out_of_memory = False

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Models must be built and loaded inside this."""
        self._is_loading = True
        with register_module_module_registration_hook(self._follow):
            yield
        self._is_loading = False
        self.watch()

    @property
    def copied_bytes(self) -> int:
        return sum(x.nbytes for layer in self._layers.values() for x in layer.copies)

    @property
    def counts(self) -> tuple[int, int]:
        """Returns how many layers there are, and how many of those have copies."""
        return len(self._layers), sum(x.is_copied for x in self._layers.values())

    def release_all_but(self, kept: nn.Module | None) -> None:
        for layer in self._layers.keys() - set(kept.modules() if kept else ()):
            self._layers.pop(layer).release("is not read by the megakernel")

    def watch(self) -> None:
        """Call it before an update. A worker extension may have had the layers repacked."""
        for layer, own in self._layers.items():
            if own.is_copied:
                own.watch(layer)

    def are_current(self) -> bool:
        """Weights that arrive in the kernel's layout bypass the repack, and so our copies."""
        found = [x.is_current(layer) for layer, x in self._layers.items() if x.is_copied]
        return all(found)

    def _follow(self, parent: nn.Module, name: str, layer: Any) -> None:
        if layer is None or of(layer) or not (inputs := inputs_of_matrices(layer)):
            return
        self._layers[layer] = vars(layer)[_ATTRIBUTE] = FourBitLayer(layer, inputs)
        method = layer.quant_method
        method.process_weights_after_loading = partial(
            self._process, method.process_weights_after_loading
        )

    @torch.no_grad()
    def _process(self, repack: Callable[[Any], None], layer: Any) -> None:
        own = self._layers.get(layer)
        if own and self._is_loading and not self._is_out_of_memory:
            loaded = None
            with self._giving_up(own):
                self._require_room_to_repack(layer)
                loaded = own.put_aside(layer)
            repack(layer)
            if loaded:
                with self._giving_up(own):
                    own.adopt(layer, loaded)
        elif own and not own.cause:
            loaded = own.put_aside(layer)
            repack(layer)
            own.refresh(layer, loaded)
        else:
            repack(layer)

    def _require_room_to_repack(self, layer: nn.Module) -> None:
        """vLLM's repack cannot be tried twice, so the copies must give way before it fails."""
        tensors = [x for x in layer.parameters(recurse=False) if not x.is_meta]
        needed = _REPACK_ROOM * sum(x.nbytes for x in tensors)
        if needed and self.copied_bytes and free_bytes(tensors[0].device) < needed:
            raise torch.OutOfMemoryError

    @contextmanager
    def _giving_up(self, own: FourBitLayer) -> Iterator[None]:
        """vLLM goes on loading, so that stock can serve. The trace then declines the layer."""
        try:
            yield
        except UnsupportedError as error:
            own.release(str(error).lstrip())
        except torch.OutOfMemoryError:
            self._is_out_of_memory = True
            for each in self._layers.values():
                each.release(_OUT_OF_MEMORY)


def of(layer: Any) -> FourBitLayer | None:
    return vars(layer).get(_ATTRIBUTE)


def has_alternating_rows(experts: Any) -> bool:
    """vLLM loads the experts of this activation as gate, up, gate, up, and so on."""
    return experts.activation.value == "swigluoai"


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


def _copy_of(stored: Stored) -> Quantized:
    _, values, scales, zeros, global_scale = stored
    if stored.kind == "int4":
        return Quantized.int4("", values, scales, zeros, 2 * values.shape[-1] // scales.shape[-1])
    if global_scale is None:
        return Quantized.mxfp4("", values, scales)
    return Quantized.nvfp4("", values, scales, global_scale[..., None, None])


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
