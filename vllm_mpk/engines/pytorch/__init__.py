"""`vllm_mpk.compile`: generation from a PyTorch model, with no engine."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn

    from vllm_mpk.engines.pytorch.compiled import CompiledDecoder


def compile(model: "nn.Module", *, pack_weights: bool = False) -> "CompiledDecoder":
    """Compiles a model's decode step for the device that holds its weights, which it shares.

    Args:
        model: A transformers causal LM, or a module from token ids and positions to logits.
        pack_weights: Decode from a lossless 12-bit copy of the bfloat16 weights, which takes three
            quarters as much memory again.

    Raises:
        UnsupportedError: It names the operator, dtype or device that cannot be compiled, gives
            the errors of a failed start-up check, or says that a packed copy does not fit.
    """
    # This import is late so that importing the package needs no torch.
    from vllm_mpk.engines.pytorch.compiled import CompiledDecoder

    return CompiledDecoder(model, pack_weights)
