"""Has `--load-format dummy` set the scales of activations and of KV to 1.

vLLM would draw them from -0.001 to 0.001. Stock then saturates everything that it rounds, and its
softmax cannot take a negative scale, so the start-up check would have no reference.
"""

from typing import Any

import torch
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from vllm_mpk.frontend.trace_patches import TracePatches

_SCALES = ("input_scale", "q_scale", "k_scale", "v_scale", "prob_scale")


def unit_dummy_scales() -> TracePatches:
    """Load the model inside this, since vLLM derives further tensors from the scales."""
    load = DummyModelLoader.load_weights

    def load_and_set(loader: Any, model: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        load(loader, model, *args, **kwargs)
        for name, tensor in model.named_parameters():
            if name.endswith(_SCALES):
                tensor.data.fill_(1)

    patches = TracePatches()
    patches.replace_attribute(DummyModelLoader, "load_weights", load_and_set)
    return patches
