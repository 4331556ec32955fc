"""`vllm_mpk.compile(model, pack_weights=True)`."""

import pytest
import torch
from generation import padded
from models import make_model

import vllm_mpk
from vllm_mpk import UnsupportedError
from vllm_mpk.engines.copies import checksums
from vllm_mpk.runtime.packing import PackedWeights


def logits(decoder, device):
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(decoder.generate(**padded(5, 3, device=device), **options).logits).tolist()


def test_packed_weights_give_the_same_bits_and_follow_the_model(device, monkeypatch):
    model = make_model(device=device, dtype=torch.bfloat16, num_hidden_layers=1)
    plain, packed = vllm_mpk.compile(model), vllm_mpk.compile(model, pack_weights=True)
    refreshes, refresh = [], PackedWeights.refresh
    monkeypatch.setattr(PackedWeights, "refresh", lambda x: refreshes.append(refresh(x)))
    before = logits(packed, device)
    assert before == logits(plain, device) and not refreshes

    weight = model.model.layers[0].mlp.down_proj.weight
    weight.data.copy_(weight.roll(8, 1))  # No row's sum changes.
    assert before != logits(packed, device) == logits(plain, device) and len(refreshes) == 1

    model.lm_head.weight = torch.nn.Parameter(-model.lm_head.weight, requires_grad=False)
    assert logits(packed, device) == logits(plain, device)
    assert packed._snapshot.graph.weight_bytes < 0.8 * plain._snapshot.graph.weight_bytes


def test_packing_is_refused_by_its_cause(monkeypatch):
    with pytest.raises(UnsupportedError, match="only bfloat16 weights"):
        vllm_mpk.compile(make_model(num_hidden_layers=1), pack_weights=True)
    monkeypatch.setattr("vllm_mpk.engines.pytorch.packing.free_bytes", lambda _: 0)
    with pytest.raises(UnsupportedError, match=r"pack_weights needs \d\.\d MB .* room for 0\.0 MB"):
        vllm_mpk.compile(make_model(dtype=torch.bfloat16, num_hidden_layers=1), pack_weights=True)


@pytest.mark.parametrize("factor", [2, -1])
@pytest.mark.parametrize("shape", [(512, 1024), (2, 512, 512), (510, 510)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_checksums_show_a_write_that_moves_all_bits_alike(shape, factor, is_transposed, device):
    """Doubling adds 128 to each weight's bits, and 512 of those are nothing in 16 bits."""
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    weight = (weight.mT if is_transposed else weight).to(device, torch.bfloat16)
    before = checksums([weight])
    assert torch.equal(before, checksums([weight]))
    assert not torch.equal(before, checksums([weight.mul_(factor)]))
