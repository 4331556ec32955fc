"""The operators of families beyond Qwen and Llama: alone on both executors, then through vLLM."""

import pytest
import torch
from engines import ON_GPU, prompts, running, save
from models import FAMILIES, OTHERS, SPLIT_FROM, make_model, make_other
from rig import Rig

from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.ops.attention import HEAD_SIZES
from vllm_mpk.runtime.decoder import LayerCache

LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1 + pair / 50 for pair in range(48)],
    "long_factor": [2 + pair / 3 for pair in range(48)],
}


@pytest.mark.parametrize("name", OTHERS)
def test_a_family_matches(device, name):
    rig = Rig(make_other(name, device))
    assert rig.worst_error([39, 0, 130], steps=3) <= 1
    assert rig.worst_error([SPLIT_FROM + 300, *range(19)]) <= 1


@pytest.mark.parametrize("window", [1, 16, 33, SPLIT_FROM + 40])
def test_lengths_on_both_sides_of_a_window_match(device, window):
    rig = Rig(make_model("mistral", device, sliding_window=window))
    pasts = [max(0, window + offset) for offset in (-3, -1, 0, 1, 70)]
    assert rig.worst_error(pasts, steps=3) <= 1
    rig.decoder = Rig(make_model("mistral", device, sliding_window=window + 1)).decoder
    assert window > 33 or rig.worst_error(pasts) > 1


def test_what_has_left_the_window_is_never_read(device):
    rig = Rig(make_other("mistral", device)).start([100], block_size=1)
    before = rig.step().logits
    rig.cache[:, rig.inputs.block_table[0, : 101 - 24].long()] = torch.nan
    assert torch.equal(rig.step().logits, before)


def test_layers_with_another_window_may_have_their_own_blocks(device):
    rig = Rig(make_other("gemma2", device)).start([40, 15, 16])
    before, last = rig.step().logits, len(rig.cache[0]) - 1
    written = rig.cache[1].clone()
    block, offset = rig.inputs.slots // 16, rig.inputs.slots % 16
    rig.cache[1, block, :, offset] = 0
    caches = {
        "0": LayerCache(*rig.cache[0].chunk(2, -1)),
        "1": LayerCache(
            *(moved := rig.cache[1].flip(0)).chunk(2, -1), last - rig.inputs.block_table
        ),
    }
    rig.decoder.bind(caches, rig.inputs)
    assert torch.equal(rig.step().logits, before)
    assert torch.equal(moved.flip(0).nan_to_num(), written.nan_to_num())


@pytest.mark.parametrize(
    ("size", "share", "kv_heads"), [(96, 1 / 3, 2), (128, 0.5, 1), (64, 0.25, 1)]
)
def test_rope_on_part_of_a_head_matches(device, size, share, kv_heads):
    sizes = {"hidden_size": 4 * size, "head_dim": size, "num_key_value_heads": kv_heads}
    model = make_other("phi3", device, partial_rotary_factor=share, **sizes)
    assert Rig(model).worst_error([39, 7]) <= 1


@pytest.mark.parametrize("size", HEAD_SIZES)
def test_more_heads_than_a_task_holds_match(device, size):
    model = make_model("qwen3", device, head_dim=size, num_attention_heads=22)
    assert Rig(model).worst_error([SPLIT_FROM + 70, 3, 17]) <= 1


def test_unfused_norms_with_an_offset_match(device):
    rig = Rig(make_other("gemma3_text", device), tuning=Tuning(fused_norms=False, polled=False))
    assert rig.worst_error([39, 7]) <= 1


@pytest.mark.parametrize("family", FAMILIES)
def test_float16_matches(device, family):
    rig = Rig(make_model(family, device, torch.float16))
    assert rig.worst_error([39, 0, SPLIT_FROM + 5], steps=3) <= 1


def test_float16_does_not_overflow_before_a_norm(device):
    model = make_model("llama", device, torch.float16)
    model.model.embed_tokens.weight[:, 3] = 30000
    model.model.layers[0].input_layernorm.weight[3] = 4
    assert Rig(model).start([9]).step().logits.isfinite().all()


def assert_matches_in_vllm(model, folder, lengths=(39, 20, 500), **options):
    if ON_GPU and model.config.head_dim == 256:
        options["attention_backend"] = "TRITON_ATTN"
    with running(save(model, folder), block_size=16, **options) as engine:
        with engine.counting() as counts:
            requests = engine.generate(prompts(*lengths), 8)
        assert counts == {"tokens": 7 * len(lengths)}
        assert engine.error(requests) <= 1


@pytest.mark.every_release
@pytest.mark.parametrize("name", OTHERS)
def test_a_family_matches_in_vllm(name, tmp_path):
    assert_matches_in_vllm(make_other(name), tmp_path)


@pytest.mark.every_release
@pytest.mark.parametrize(("longest", "lengths"), [(256, (39, 200)), (2048, (260, 900))])
def test_long_rope_matches_in_vllm(longest, lengths, tmp_path):
    """vLLM picks the factors by the longest context, and transformers by each prompt's."""
    options = {"rope_parameters": LONG_ROPE.copy(), "original_max_position_embeddings": 256}
    model = make_other("phi3 with partial RoPE", **options)
    assert_matches_in_vllm(model, tmp_path, lengths, max_model_len=longest)


def test_float16_matches_in_vllm(tmp_path):
    assert_matches_in_vllm(make_model("qwen3"), tmp_path, dtype="float16")
