"""Packed weights lose no bit, so a step gives the very bits that it does on plain ones."""

from dataclasses import replace

import pytest
import torch
from cubins import decoder_on_demand
from models import BATCHES, ODD, make_model, make_other
from rig import Rig
from speculating import make_drafter, trace_round

from vllm_mpk import UnsupportedError
from vllm_mpk.compiler import compile_program
from vllm_mpk.compiler.inspection import operator_bodies
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.ir.packed import PACKED
from vllm_mpk.measure.quantizing import matrices
from vllm_mpk.ops.linear import Linear, Project
from vllm_mpk.runtime.packing import PackedWeights


def with_outliers(model):
    """Every matrix gets tiny, zero and large weights, and one stage with too many to be packed."""
    generator = torch.Generator().manual_seed(1)
    for _, module, name in matrices(model):
        weight = getattr(module, name)
        places = torch.randint(weight.numel(), (3, weight.numel() // 4000), generator=generator)
        for own, factor in zip(places, (2.0**-20, 0, 2.0**7), strict=True):
            weight.view(-1)[own] *= factor
        weight.flatten(0, -2)[-1, -64::2] = 0
    return model


def assert_same_bits(model, packs, batches):
    rigs = Rig(model), Rig(model, decoder=decoder_on_demand(packs.pack(trace_causal_lm(model))))
    for pasts in batches:
        plain, packed = (rig.start(pasts).step().logits for rig in rigs)
        assert plain.isfinite().all() and torch.equal(plain, packed)


@pytest.fixture
def packs(monkeypatch):
    monkeypatch.setattr("vllm_mpk.runtime.packing.MOST_UNPACKED", 0.5)
    packs = PackedWeights()
    yield packs
    assert packs.bytes and not packs.left_plain


@pytest.mark.emulated
def test_sizes_that_no_tile_divides_give_the_same_bits(device, packs):
    model = make_model("llama", device, torch.bfloat16, mlp_bias=True, num_hidden_layers=1, **ODD)
    assert_same_bits(with_outliers(model), packs, BATCHES if device != "cpu" else BATCHES[1:2])


def test_experts_give_the_same_bits(device, packs):
    model = with_outliers(
        make_other("qwen2_moe", device, torch.bfloat16, moe_intermediate_size=120)
    )
    assert_same_bits(model, packs, BATCHES if device != "cpu" else BATCHES[1:2])


def test_a_refresh_takes_any_new_values_into_the_same_memory(device):
    model, packs = make_model("qwen3", device, torch.bfloat16), PackedWeights()
    rig = Rig(model, decoder=decoder_on_demand(packs.pack(trace_causal_lm(model))))
    for _, module, name in matrices(model):
        weight = getattr(module, name)
        weight.copy_(weight.flip(0))
    model.model.layers[0].mlp.down_proj.weight[:, ::2] = 0
    expected = Rig(model).start([9]).step().logits
    assert not torch.equal(rig.start([9]).step().logits, expected)
    packs.refresh()
    assert torch.equal(rig.step().logits, expected)


def test_a_tensor_that_packs_badly_stays_plain_and_graphs_share_the_rest():
    model, packs = make_model("qwen3", dtype=torch.bfloat16), PackedWeights()
    pruned = model.model.layers[0].mlp.down_proj.weight
    pruned[:, ::2] = 0
    plain = trace_causal_lm(model)
    most = packs.bytes_needed(plain, trace_causal_lm(model))
    graph = packs.pack(plain)
    packs.pack(trace_causal_lm(model))
    assert packs.left_plain == {"model.layers.0.mlp.down_proj.weight"}
    assert packs.bytes == most - PACKED.bytes(*pruned.shape) == graph.weight_bytes - pruned.nbytes
    assert 0.75 < most / plain.weight_bytes < 0.77


def test_every_pass_of_a_round_reads_one_copy_and_a_tied_table_stays_plain():
    target = make_model("qwen3", dtype=torch.bfloat16, tie_word_embeddings=True)
    plain = trace_round(target, make_drafter("cpu", torch.bfloat16), "autoregressive", 3)
    packs = PackedWeights()
    before, after = (compile_program(x, 8, False, Tuning()) for x in (plain, packs.pack(plain)))
    pairs = list(zip(operator_bodies(before), operator_bodies(after), strict=True))
    assert all(
        new == (replace(old, format=PACKED) if isinstance(old, Linear) else old)
        for old, new in pairs
    )
    assert "target.model.embed_tokens.weight" in after.externals
    shapes = {x.weight.name: (x.width, x.input.size) for x in plain.nodes if isinstance(x, Project)}
    assert packs.bytes == sum(PACKED.bytes(*shape) for shape in shapes.values())


def test_float16_is_declined():
    with pytest.raises(UnsupportedError, match="only bfloat16 weights can be packed"):
        PackedWeights().pack(trace_causal_lm(make_model("qwen3", dtype=torch.float16)))
