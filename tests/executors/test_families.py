"""The operators of families beyond Qwen and Llama, on both executors."""

import pytest
import torch
from models import FAMILIES, OTHERS, SPLIT_FROM, make_model, make_other
from rig import Rig

from vllm_mpk.compiler import compile_program
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.ops.attention import HEAD_SIZES
from vllm_mpk.runtime.decoder import LayerCache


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
    # In bf16, one more position in several hundred changes less than rounding does.
    wider = window + (64 if device == "cuda" and window > SPLIT_FROM else 1)
    rig.decoder = Rig(make_model("mistral", device, sliding_window=wider)).decoder
    assert rig.worst_error(pasts) > 1


@pytest.mark.emulated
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


def test_interleaved_rope_on_a_whole_head_matches(device):
    model = make_other("glm4", device, head_dim=128, partial_rotary_factor=1.0, num_hidden_layers=1)
    assert Rig(model).worst_error([39, 7]) <= 1


@pytest.mark.parametrize("size", HEAD_SIZES)
def test_more_heads_than_a_task_holds_match(device, size):
    model = make_model("qwen3", device, head_dim=size, num_attention_heads=22)
    assert Rig(model).worst_error([SPLIT_FROM + 70, 3, 17]) <= 1


@pytest.mark.emulated
def test_unfused_norms_with_an_offset_match(device):
    rig = Rig(make_other("gemma3_text", device), tuning=Tuning(fused_norms=False, polled=False))
    assert rig.worst_error([39, 7]) <= 1


@pytest.mark.parametrize("family", FAMILIES)
def test_float16_matches(device, family):
    rig = Rig(make_model(family, device, torch.float16))
    assert rig.worst_error([39, 0, SPLIT_FROM + 5], steps=3) <= 1


@pytest.mark.gpu
def test_float16_does_not_overflow_before_a_norm():
    """The reference executor norms in float32, so it would not overflow either way."""
    model = make_model("llama", "cuda", torch.float16)
    model.model.embed_tokens.weight[:, 3] = 30000
    model.model.layers[0].input_layernorm.weight[3] = 4
    assert Rig(model).start([9]).step().logits.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_norms_are_fused_only_in_a_dtype_that_cannot_overflow(dtype):
    graph = trace_causal_lm(make_model("llama", dtype=dtype))
    fused, unfused = (
        compile_program(graph, 8, False, Tuning(fused_norms=choice)).code
        for choice in (True, False)
    )
    assert (fused == unfused) == (dtype == torch.float16)
