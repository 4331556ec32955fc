"""PyTorch forms of the fused kernels that Qwen3.5's class for CUDA calls directly.

They are no torch operators, so a trace cannot record them, and a CPU cannot run them.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import vllm.ir
from vllm.model_executor.layers import fused_allreduce_gemma_rms_norm
from vllm.model_executor.layers.layernorm import GemmaRMSNorm
from vllm.model_executor.models import qwen3_next
from vllm.models.qwen3_5.nvidia import model, mtp


def plain_kernels() -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    """Yields each kernel's owner and name, and its PyTorch form."""
    yield model.Qwen3_5RMSNorm, "forward", GemmaRMSNorm.forward_native
    yield fused_allreduce_gemma_rms_norm, "_can_use_flashinfer", lambda *_: (False, 0)
    yield qwen3_next, "fused_sigmoid_gate_mul", lambda x, gate: (x * gate.sigmoid(), None)
    for module in (model, qwen3_next):  # By this, they would also round a projection's input.
        yield module, "get_input_quant_key", lambda projection: None
    yield mtp, "fused_pre_fc_norms", _joined_norms


def _joined_norms(
    embeddings: torch.Tensor,
    hidden: torch.Tensor,
    embeddings_weight: torch.Tensor,
    hidden_weight: torch.Tensor,
    epsilon: float,
) -> torch.Tensor:
    pairs = (embeddings, embeddings_weight), (hidden, hidden_weight)
    return torch.cat([vllm.ir.ops.rms_norm(x, w.float() + 1.0, epsilon) for x, w in pairs], -1)
