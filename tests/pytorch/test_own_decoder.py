"""A decoder in plain PyTorch, as in the docs, and changes to it."""

import pytest
import torch
from generation import EXAMPLES, padded, regret

import vllm_mpk
from vllm_mpk import UnsupportedError


def build(*change):
    torch.manual_seed(0)
    exec(EXAMPLES[2].replace(*change or ("", "")), names := {"__name__": "example"})
    return names["model"], names["ids"]


def test_the_one_in_the_docs_chooses_the_best_tokens(device):
    model, ids = build()
    assert ids.shape == (1, 11)
    model.to(device, torch.bfloat16 if device == "cuda" else torch.float32)
    inputs = padded(7, 2, device=device)
    ids = vllm_mpk.compile(model).generate(**inputs, max_new_tokens=18)
    model.float()

    def logits_of(x):
        return model(x, torch.arange(x.shape[1], device=device)[None])

    assert regret(logits_of, ids, inputs["attention_mask"]) <= (0.15 if device == "cuda" else 0)


def test_a_rope_table_bounds_the_tokens_that_come_and_not_the_limit():
    model, _ = build()
    angles = torch.arange(12)[:, None] * model.frequencies
    model.register_buffer("table", torch.cat([angles.cos(), angles.sin()], 1))

    def forward(ids, positions):
        x = model.embed(ids)
        rows = model.table.index_select(0, positions.flatten()).view(*ids.shape, -1)
        cos, sin = (half[:, None].repeat(1, 1, 1, 2) for half in rows.chunk(2, -1))
        for layer in model.layers:
            x = layer(x, cos, sin)
        return model.head(model.norm(x))

    model.forward = forward
    decoder, ids = vllm_mpk.compile(model), torch.tensor([[1, 2, 3]])
    longest = decoder.generate(ids, max_new_tokens=10)
    early = decoder.generate(ids, max_new_tokens=999, eos_token_id=longest[0, 3].item())
    assert torch.equal(early, longest[:, :4])
    with pytest.raises(UnsupportedError, match="needs 13 positions, and table has 12"):
        decoder.generate(ids, max_new_tokens=11)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("is_causal=True", "is_causal=False", "not causal"),
        ("F.silu", "F.relu", "unknown operator: aten.relu"),
        (", eps=1e-6", "", "default eps"),
        ("self.head(self.norm(x))", "(self.head(x),)", "return logits"),
    ],
)
def test_another_is_refused_by_name(old, new, cause):
    with pytest.raises(UnsupportedError, match=cause):
        build(old, new)
