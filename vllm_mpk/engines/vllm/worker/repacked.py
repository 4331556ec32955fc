"""A quantised layer that is followed through vLLM's repack, with its weights in a form we read."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import torch
from torch import nn

from vllm_mpk.engines.copies import checksums
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ops.dequantize import Quantized

ATTRIBUTE = "mpk_repacked"

Matrix = TypeVar("Matrix")


@dataclass(frozen=True)
class Loaded(Generic[Matrix]):
    """A layer's tensors as its checkpoint has them."""

    matrices: dict[str, Matrix]
    biases: dict[str, torch.Tensor]


class RepackedLayer(ABC, Generic[Matrix]):
    """A projection has one matrix, whose prefix is empty. Experts have `w13_` and `w2_`."""

    kind: str  # The status counts its copies under this name.
    is_followed = True

    def __init__(self) -> None:
        self._weights: dict[str, Quantized] = {}
        # It says why we cannot read the layer, in words that follow the layer's name.
        self.cause: str | None = "has not been through vLLM's repack"
        self._checksums: torch.Tensor | None = None
        self.is_copied = False
        self.biases: dict[str, torch.Tensor] = {}  # A repack may reorder the layer's own.

    @abstractmethod
    def put_aside(self, layer: Any) -> Loaded[Matrix]:
        """Call it before the repack."""

    @abstractmethod
    def adopt(self, layer: Any, loaded: Loaded[Matrix]) -> None:
        """Call it after the first repack."""

    @abstractmethod
    def copy_of(self, layer: Any, matrix: Matrix) -> Quantized: ...

    def keep_copies(self, layer: Any, loaded: Loaded[Matrix]) -> None:
        self._weights = {prefix: self.copy_of(layer, x) for prefix, x in loaded.matrices.items()}
        self.is_copied, self.biases, self.cause = True, loaded.biases, None

    def refresh(self, layer: Any, loaded: Loaded[Matrix]) -> None:
        """In a reload, vLLM's tensors end where they were, as its CUDA graphs need. So do ours."""
        self._checksums = None
        for prefix, weight in self._weights.items() if self.is_copied else ():
            for name, part in self.copy_of(layer, loaded.matrices[prefix]).parts.items():
                weight.parts[name].copy_(part)
        for prefix, bias in self.biases.items():
            bias.copy_(loaded.biases[prefix])

    def weight(self, name: str, prefix: str = "") -> Quantized:
        if self.cause:
            raise UnsupportedError(f"{name} {self.cause}")
        return replace(self._weights[prefix], name=name)

    @property
    def copies(self) -> list[torch.Tensor]:
        return [part for x in self._weights.values() for part in x.parts.values() if self.is_copied]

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


def of(layer: Any) -> RepackedLayer[Any] | None:
    own = vars(layer).get(ATTRIBUTE)
    return own if own and own.is_followed else None


def has_alternating_rows(experts: Any) -> bool:
    """vLLM loads the experts of this activation as gate, up, gate, up, and so on."""
    return experts.activation.value == "swigluoai"
