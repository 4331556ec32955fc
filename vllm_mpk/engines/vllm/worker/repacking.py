"""Follows a model's quantised layers as vLLM loads and reloads them.

Each layer's tensors are put aside before vLLM's repack. What the layer holds afterwards decides
whether the megakernel reads that, or a copy of our own.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from vllm_mpk.engines.copies import free_bytes
from vllm_mpk.engines.vllm.worker.four_bit import FourBitLayer, inputs_of_matrices
from vllm_mpk.engines.vllm.worker.repacked import ATTRIBUTE, RepackedLayer
from vllm_mpk.engines.vllm.worker.repacked_fp8 import Fp8Layer
from vllm_mpk.errors import UnsupportedError

_REPACK_ROOM = 8  # A layer is repacked and copied within so many times its own bytes.
_OUT_OF_MEMORY = "is in a layout that needs a copy of the weights, and the GPU has no room for one"


class RepackedLayers:
    """Holds the quantised layers of a target and its drafter."""

    def __init__(self) -> None:
        self._layers: dict[nn.Module, RepackedLayer[Any]] = {}
        self._is_loading = self._is_out_of_memory = False

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Models must be built and loaded inside this."""
        self._is_loading = True
        with register_module_module_registration_hook(self._follow):
            yield
        self._is_loading = False
        self.watch()

    def of_kind(self, kind: str) -> list[RepackedLayer[Any]]:
        return [x for x in self._layers.values() if x.kind == kind and x.is_followed]

    @property
    def sizes(self) -> Counter[str]:
        """Returns the bytes of each kind of copy."""
        sizes: Counter[str] = Counter()
        for layer in self._layers.values():
            sizes[layer.kind] += sum(x.nbytes for x in layer.copies)
        return sizes

    @property
    def copied_bytes(self) -> int:
        return self.sizes.total()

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
        if not hasattr(layer, "quant_method") or ATTRIBUTE in vars(layer):
            return
        if inputs := inputs_of_matrices(layer):
            self._layers[layer] = FourBitLayer(layer, inputs)
        elif Fp8Layer.suits(layer):
            self._layers[layer] = Fp8Layer()
        else:
            return
        vars(layer)[ATTRIBUTE] = self._layers[layer]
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
    def _giving_up(self, own: RepackedLayer[Any]) -> Iterator[None]:
        """vLLM goes on loading, so that stock can serve. The trace then declines the layer."""
        try:
            yield
        except UnsupportedError as error:
            own.release(str(error).lstrip())
        except torch.OutOfMemoryError:
            self._is_out_of_memory = True
            for each in self._layers.values():
                each.release(_OUT_OF_MEMORY)
