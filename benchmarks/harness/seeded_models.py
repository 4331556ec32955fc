"""Small models with seeded weights, whose sizes suit every format and every kernel of stock's."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCABULARY = 4096
_SIZES = {
    "num_hidden_layers": 4,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": VOCABULARY,
    "tie_word_embeddings": False,
}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 4, "moe_intermediate_size": 384}
NAMES = {
    "seeded-dense": ("qwen3", _SIZES),
    "seeded-mixture": ("qwen3_moe", {**_SIZES, **_EXPERTS, "norm_topk_prob": True}),
}
_OUTLIER_SHARE, _OUTLIER_FACTOR = 0.002, 8


@torch.no_grad()
def write(name: str, folder: Path) -> str:
    """A few weights of each matrix are outliers, and so are a few channels of the embedding."""
    family, sizes = NAMES[name]
    config = AutoConfig.for_model(family, **sizes)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    seeded = torch.Generator().manual_seed(0)
    for path, weight in model.named_parameters():
        values = torch.randn(weight.shape, generator=seeded)
        if "embed" in path:
            values[:, 5::97] *= _OUTLIER_FACTOR
        elif "norm" in path:
            values = 1.2 + 0.2 * values
        else:
            values[torch.rand(weight.shape, generator=seeded) < _OUTLIER_SHARE] *= _OUTLIER_FACTOR
            values *= weight.shape[-1] ** -0.5
        weight.copy_(values)
    model.save_pretrained(folder)
    return str(folder)


def write_tokenizer(folder: Path) -> None:
    """Each token is a word. A server needs a tokenizer for stop strings and logprobs."""
    words = {f"w{x}": x for x in range(VOCABULARY)}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def prompts(count: int) -> list[list[int]]:
    seeded = torch.Generator().manual_seed(0)
    return [
        torch.randint(VOCABULARY, (20 + x % 16,), generator=seeded).tolist() for x in range(count)
    ]
