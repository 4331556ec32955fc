"""Makes an engine's modules use their plain PyTorch form, for as long as a trace lasts."""

from contextlib import ExitStack
from typing import Any

import torch


class TracePatches(ExitStack):
    def replace(self, table: dict[str, Any], name: str, value: Any) -> None:
        if name in table:
            self.callback(table.__setitem__, name, table[name])
        else:
            self.callback(table.pop, name)
        table[name] = value

    def use_native(self, module: Any) -> None:
        """Both engines choose a custom operator's kernel by this attribute."""
        if "_forward_method" in vars(module):
            self.replace(vars(module), "_forward_method", module.forward_native)


def route(
    logits: torch.Tensor, top_k: int, scoring: str, renormalize: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """The chosen experts' weights and ids, by "sigmoid" or "softmax" scores."""
    scores = logits.float().sigmoid() if scoring == "sigmoid" else logits.float().softmax(-1)
    weights, ids = scores.topk(top_k)
    return weights / weights.sum(-1, keepdim=True) if renormalize else weights, ids
