"""Chooses kernels that stock can run where Marlin, Humming or FlashInfer is missing."""

from importlib.util import find_spec
from typing import Any

import torch

from harness.four_bit import FORMS


def delta_net_options() -> dict[str, Any]:
    """vLLM would prefill a gated delta net with FlashInfer, even where that is missing."""
    return {} if find_spec("flashinfer") else {"gdn_prefill_backend": "triton"}


def four_bit_options(form: str) -> dict[str, Any]:
    """Returns an engine's options. The engine must run in this process, which may be patched."""
    if find_spec("humming") or not torch.cuda.is_available():  # A CPU has stand-ins for them.
        return {}
    from vllm.model_executor.kernels.linear import MarlinLinearKernel

    MarlinLinearKernel.can_implement = classmethod(lambda *_: (False, "it may be missing"))
    kind = FORMS[form]
    if kind.values == "mxfp4":
        return {"moe_backend": "triton_unfused"}
    if kind.values == "nvfp4":
        _emulate_only_the_weights()
        return {"linear_backend": "emulation", "moe_backend": "emulation"}
    return {"moe_backend": "triton" if kind.method == "compressed-tensors" else "emulation"}


def _emulate_only_the_weights() -> None:
    """vLLM's emulation would round activations to FP4, which Hopper's own kernels do not."""
    from vllm.model_executor.layers.fused_moe.experts import nvfp4_emulation_moe
    from vllm.model_executor.layers.quantization.utils import nvfp4_emulation_utils

    nvfp4_emulation_utils.ref_nvfp4_quant_dequant = lambda x, *_, **__: x
    nvfp4_emulation_moe.moe_kernel_quantize_input = lambda **given: (given["A"], None)
