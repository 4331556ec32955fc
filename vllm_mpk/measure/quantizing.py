"""Gives a transformers model an engine's weights: quantised, and with experts in its layout."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from vllm_mpk.ir.formats import WeightFormat
from vllm_mpk.ops.dequantize import Quantized

EXPERT_WEIGHTS = ("gate_up_proj", "down_proj")


def hold(module: Any, name: str, quantized: Quantized) -> None:
    """Replaces a parameter by a property that dequantises it, to the dtype that the module has."""
    weight = module._parameters.pop(name, None)
    if weight is not None:
        module.register_buffer("dtype_marker", weight.new_empty(0), persistent=False)
        read = property(lambda self: self.quantized[name].dequantized(self.dtype_marker.dtype))
        module.__class__ = type(type(module).__name__, (type(module),), {name: read})
    module.quantized = {**getattr(module, "quantized", {}), name: quantized}


def store_by_output(experts: Any) -> None:
    """Gives transposed experts the shapes that an engine loads. It does not keep their values."""
    for name in EXPERT_WEIGHTS:
        weight = getattr(experts, name)
        setattr(experts, name, nn.Parameter(weight.new_empty(weight.mT.shape)))
    experts.is_transposed = False


def put_gates_first(experts: Any) -> None:
    """Makes experts whose gates and ups alternate take them in two halves, as our copies have."""
    alternating = type(experts)._apply_gate

    def apply_gate(self: Any, both: torch.Tensor) -> torch.Tensor:
        return alternating(self, torch.stack(both.chunk(2, -1), -1).flatten(-2))

    experts.__class__ = type(type(experts).__name__, (type(experts),), {"_apply_gate": apply_gate})
    experts.is_concatenated = True


def matrices(model: nn.Module) -> Iterator[tuple[str, Any, str]]:
    """Yields the path, the module and the name of each weight of a projection or of experts."""
    for path, module in model.named_modules():
        names = ("weight",) if isinstance(module, nn.Linear) else EXPERT_WEIGHTS
        for name in names:
            if name in module._parameters:
                yield f"{path}.{name}", module, name


@torch.no_grad()
def quantize(model: Any, format_of: Callable[[str], WeightFormat | None]) -> Any:
    """`format_of` takes a weight's path, and returns None to leave it as it is."""
    for path, module, name in list(matrices(model)):
        if format := format_of(path):
            hold(module, name, Quantized.of(path, module._parameters[name], format))
    return model
