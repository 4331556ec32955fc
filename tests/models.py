"""Small transformers models with seeded weights, and the meaning of "matches"."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from vllm_mpk.compiler.tuning import Tuning

SPLIT_FROM = Tuning().split_from
FAMILIES = ["qwen3", "qwen2", "llama"]
SMALL = {
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 1000,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
}


def make_model(family="qwen3", device="cpu", dtype=None, **overrides):
    """Weights are large enough for errors to show: attention is sharp, and a few channels are
    outliers. They are exact in bf16, so every dtype gets the same model."""
    dtype = dtype or (torch.float32 if device == "cpu" else torch.bfloat16)
    config = AutoConfig.for_model(family, **{**SMALL, **overrides})
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False)
    generator = torch.Generator(device).manual_seed(0)
    for name, weight in model.named_parameters():
        values = torch.randn(weight.shape, generator=generator, device=device)
        if "embed" in name:
            values *= 0.1
            values[:, 5::97] *= 8
        elif "norm" in name:
            values = 1.2 + 0.2 * values
        elif "bias" in name:
            values *= 0.3
        else:
            values *= weight.shape[1] ** -0.5
        weight.copy_(values.bfloat16())
    return model


def rms(x):
    return x.float().square().mean(-1).sqrt()


def error_ratio(ours, exact, stock=None):
    """The worst row's RMS error over its allowance: at most 1 matches, and NaN never does.

    `exact` is from transformers in float32. The allowance is twice the error of `stock` in bf16,
    or without one, 1e-4 of the values' RMS.
    """
    allowed = 1e-4 * rms(exact) if stock is None else 2 * rms(stock - exact)
    return (rms(ours - exact) / allowed).nan_to_num(torch.inf).max().item()
