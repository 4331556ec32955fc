"""Inputs for `generate`, a measure of its tokens, and the examples in its docs."""

import re
from pathlib import Path

import torch

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE = Path(__file__).parents[2] / "docs/pytorch.md"
EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)


def padded(*lengths, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(3, 1000, (len(lengths), max(lengths)), generator=generator)
    mask = torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.long().to(device)}


def regret(logits_of, ids, mask):
    """How far the worst new token's logit is below the best, in deviations of the logits."""
    worst = 0
    for row, keeps in zip(ids, mask, strict=True):
        tokens, prompt = row[int((keeps == 0).sum()) :], int(keeps.sum())
        logits = logits_of(tokens[None])[0, prompt - 1 : -1].float()
        chosen = logits.gather(1, tokens[prompt:, None])[:, 0]
        worst = max(worst, ((logits.amax(1) - chosen) / logits.std(1)).max().item())
    return worst
