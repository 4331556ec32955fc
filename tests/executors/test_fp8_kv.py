"""An FP8 KV cache on both executors, against transformers with a cache that rounds."""

import functools

import pytest
import torch
from models import SPLIT_FROM, make_model, make_other
from rig import Rig, stored_like

from vllm_mpk import UnsupportedError
from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.ops.sampling import Sampling
from vllm_mpk.runtime.decoder import LayerCache


def rig_for(model, largest=8.0):
    """Each head has scales of its own, under which values of about `largest` saturate."""
    shape = model.config.num_hidden_layers, 2, model.config.num_key_value_heads
    factors = 1 + 2 * torch.rand(shape, generator=torch.Generator().manual_seed(0))
    return Rig(model, kv_scales=(factors * largest / 448).to(model.device))


@functools.cache
def shared_rig(device):
    return rig_for(make_model("qwen3", device, head_dim=128))


@pytest.fixture
def rig(device):
    return shared_rig(device)


@pytest.mark.emulated
@pytest.mark.parametrize("block_size", [1, 16, 48])
def test_lengths_around_every_edge_match(rig, block_size):
    pasts = [0, 1, 31, 32, 33, 63, 64, 65, 97, 290]
    assert rig.worst_error(pasts, block_size=block_size) <= 1


def test_long_contexts_match(rig):
    longest = 5000 if rig.device.type == "cuda" else 900
    assert rig.worst_error([longest, 7, SPLIT_FROM + 33], layout="LBNHC") <= 1


@pytest.mark.parametrize(
    "name", ["mistral", "phi3", pytest.param("gemma2", marks=pytest.mark.slow)]
)
def test_other_head_sizes_and_windows_match(device, name):
    assert rig_for(make_other(name, device)).worst_error([20, 130, 530]) <= 1


@pytest.mark.emulated
def test_float16_matches(device):
    model = make_model("qwen3", device, torch.float16)
    assert rig_for(model).worst_error([20, 130]) <= 1


@pytest.mark.parametrize("largest", [0.3, 3e4], ids=["saturated", "subnormal"])
def test_values_at_either_end_of_the_range_match(device, largest):
    assert rig_for(make_model("qwen3", device, head_dim=128), largest).worst_error([40, 3]) <= 1


def test_a_step_writes_its_own_slots_as_stock_would(rig):
    before = rig.start([5, 70]).cache.view(torch.uint8).clone()
    rig.step()
    changed = (rig.cache.view(torch.uint8) != before).any(-1).any(2).nonzero()
    slots = {(layer, block * 16 + at) for layer, block, at in changed.tolist()}
    assert slots == {(layer, slot) for layer in (0, 1) for slot in rig.inputs.slots.tolist()}
    for row, slot in enumerate(rig.inputs.slots.tolist()):
        ours, stock = rig.cache[0, slot // 16, :, slot % 16], rig.entries(row)[0, :, -1]
        assert (ours.float() == stock.float()).float().mean() > 0.85
        torch.testing.assert_close(ours.float(), stock.float(), rtol=0.13, atol=1)


def test_another_heads_scale_does_not_match(device):
    rig = rig_for(make_model("qwen3", device, head_dim=128)).start([39])
    rig.kv_scales.copy_(rig.kv_scales.flip(-1))
    assert rig.error(rig.step(), fields=["logits"]) > 2


def test_the_reference_follows_the_executor_only_at_a_tie():
    """FP8 has 20, 22 and 24, and nothing between them."""
    values = torch.tensor([[[22.9999, 23.0001, 22.9, 23.0001, 23.0001]]])
    chosen = torch.tensor([24, 22, 24, 20, torch.nan])
    assert stored_like(values, torch.ones(1), chosen).flatten().tolist() == [24, 22, 22, 24, 24]


def test_a_burst_reads_what_it_wrote(rig):
    burst = rig.start([62], steps=4).decoder.burst([Sampling(budget=3)], 63)
    logits = burst.last.logits.clone()
    rig.tokens[0][63:65] = burst.tokens[0, :2]
    rig.advance(2)
    assert torch.equal(rig.step().logits, logits)


def test_floors_count_a_byte_an_element():
    graph = trace_causal_lm(make_model(dtype=torch.bfloat16))
    one_layer = graph.with_fp8_kv({"1": (torch.tensor(1.0), torch.ones(2))})
    assert (graph.kv_bytes(10), one_layer.kv_bytes(10)) == (10 * 256 * 4, 10 * 256 * 3)


def test_a_cache_of_another_dtype_is_declined(rig):
    halves = rig.start([5]).cache[0].to(rig.model.dtype).chunk(2, -1)
    with pytest.raises(UnsupportedError, match=r"not torch\.float8_e4m3fn"):
        rig.decoder.bind(dict.fromkeys("01", LayerCache(*halves)), rig.inputs)
