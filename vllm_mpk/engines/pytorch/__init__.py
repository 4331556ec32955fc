"""`vllm_mpk.compile`: generation from a PyTorch model, with no engine."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn

    from vllm_mpk.engines.pytorch.compiled import CompiledDecoder


def compile(model: "nn.Module") -> "CompiledDecoder":
    """Compiles a model's decode step for the device that holds its weights, which it shares.

    Args:
        model: A transformers causal LM, or a module from token ids and positions to logits.

    Raises:
        UnsupportedError: It names the operator, dtype or device that cannot be compiled, or gives
            the errors of a failed start-up check.
    """
    # This import is late so that importing the package needs no torch.
    from vllm_mpk.engines.pytorch.compiled import CompiledDecoder

    return CompiledDecoder(model)
