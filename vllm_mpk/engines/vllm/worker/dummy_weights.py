"""Has `--load-format dummy` give a quantised model values that the start-up check can use.

vLLM would draw the scales of activations and of KV from -0.001 to 0.001. Stock then saturates
everything that it rounds, and its softmax cannot take a negative scale, so the check would have no
reference. It leaves words of 4-bit codes unset, and zeros would read back in any layout.
"""

from typing import Any

import torch
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from vllm_mpk.frontend.trace_patches import TracePatches

_FIXED = {
    ("input_scale", "input_global_scale", "q_scale", "k_scale", "v_scale", "prob_scale"): 1,
    ("weight_global_scale",): 1000,  # It divides the weights.
}
_WORDS = ("qweight", "qzeros", "weight_packed", "weight_zero_point")


def usable_dummy_weights() -> TracePatches:
    """Load the model inside this, since vLLM derives further tensors from these."""
    load = DummyModelLoader.load_weights

    def load_and_set(loader: Any, model: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        load(loader, model, *args, **kwargs)
        for name, tensor in model.named_parameters():
            if name.endswith(_WORDS) and tensor.dtype == torch.int32:
                seeded = torch.Generator(tensor.device).manual_seed(0)
                tensor.data.random_(-(1 << 31), 1 << 31, generator=seeded)
            for endings, value in _FIXED.items():
                if name.endswith(endings):
                    tensor.data.fill_(value)

    patches = TracePatches()
    patches.replace_attribute(DummyModelLoader, "load_weights", load_and_set)
    return patches
