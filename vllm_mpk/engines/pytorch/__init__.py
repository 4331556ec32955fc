"""`vllm_mpk.compile`: generation from a PyTorch model, with no engine."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn

    from vllm_mpk.engines.pytorch.compiled import CompiledDecoder


def compile(model: "nn.Module") -> "CompiledDecoder":
    """Compile a model's decode step, for the device that holds its weights. They are shared.

    Args:
        model: A transformers causal LM, or a module from token ids and positions to logits.

    Raises:
        UnsupportedError: With the operator, dtype or device that cannot be compiled.
    """
    from vllm_mpk.engines.pytorch.compiled import (
        CompiledDecoder,  # importing the package needs no torch
    )

    return CompiledDecoder(model)
