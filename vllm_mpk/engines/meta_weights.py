"""Lets an engine finish loading weights that are on the meta device."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class WithoutValues(TorchFunctionMode):
    """Answers what an engine asks about the scales that it loads. No answer changes a layout."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.__bool__, torch.allclose) and args[0].is_meta:
            return True
        if func is torch.isnan:
            return torch.zeros((), dtype=torch.bool, device="cpu")
        if func is torch.unique:
            return args[0][:1]
        if func is torch.distributed.all_reduce:
            return None
        return func(*args, **kwargs or {})
