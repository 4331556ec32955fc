"""Several tokens a request, against transformers and against one-token steps."""

import functools
from dataclasses import replace

import pytest
import torch
from models import GEMMA4_EDGE, SPLIT_FROM, error_ratio, make_gemma4, make_model, make_other
from rig import Rig
from speculating import seeing_later_queries
from verifier import Verifier

from vllm_mpk import UnsupportedError
from vllm_mpk.frontend.trace import trace
from vllm_mpk.frontend.transformers import copy_to_trace, trace_causal_lm
from vllm_mpk.ir.graph import Rank
from vllm_mpk.ir.int4 import Machete
from vllm_mpk.measure.quantizing import quantize
from vllm_mpk.runtime.decoder import Decoder
from vllm_mpk.runtime.packing import PackedWeights


def test_4_bit_and_packed_weights_verify_drafts(device):
    model = make_model("qwen3", device, num_hidden_layers=1)
    quantize(model, lambda path: Machete.of(128, True) if "mlp" in path else None)
    graph = trace_causal_lm(model)
    if graph.dtype == torch.bfloat16:
        graph = PackedWeights().pack(graph)
    Verifier(Rig(model), 4, graph).require_match([9, 40, 21], [4, 3, 4])


def test_a_sink_counts_once_for_each_of_a_requests_rows(device):
    """Every row takes every expert, so that rounding cannot change the choice."""
    rig = Rig(make_other("gpt_oss", device, num_local_experts=2))
    Verifier(rig, 4).require_match([0, 22, SPLIT_FROM + 9], [4, 3, 2])
    assert rig.worst_error([0, SPLIT_FROM + 9], steps=1) <= 1


@functools.cache
def shared_verifier(device):
    """Four heads share a KV head, as in most models of 8B."""
    return Verifier(Rig(make_model("qwen3", device, head_dim=128, num_key_value_heads=1)), 16)


@pytest.fixture
def verifier(device):
    return shared_verifier(device)


@pytest.mark.emulated
@pytest.mark.parametrize("block_size", [16, 1])
def test_differing_counts_match_across_block_and_slice_edges(verifier, block_size):
    verifier.require_match([0, 14, 30, 32, 61, 254], [4, 5, 3, 1, 16, 3], block_size=block_size)


def test_a_few_rows_match(verifier):
    verifier.require_match([39], [4])
    verifier.require_match([5, 100, 31], [4, 4, 4])


@pytest.mark.emulated
def test_counts_match_where_a_requests_rows_are_split_differently(verifier):
    assert verifier.rig.decoder.executors[1].program.size != (
        verifier.rig.decoder.executors[0].program.size
    )
    verifier.require_match([SPLIT_FROM - 2, 510, 700, 3], [5, 6, 16, 2])
    verifier.require_match([4093 if verifier.rig.device.type == "cuda" else 2045], [8])


@pytest.mark.parametrize("sms", [1, 4, pytest.param(16, marks=pytest.mark.emulated)])
def test_groups_of_any_size_match(verifier, sms):
    """The more SMs a KV head has, the smaller the groups are."""
    Verifier(verifier.rig, 16, sms=sms).require_match([29, 200], [16, 3])


@pytest.mark.parametrize("window", [1, 3, 33, pytest.param(1200, marks=pytest.mark.emulated)])
def test_rows_on_both_sides_of_a_window_match(device, window):
    verifier = Verifier(Rig(make_model("mistral", device, sliding_window=window)), 8)
    verifier.require_match([max(0, window - 4), window + 27, window + 70], [8, 8, 5])


def test_what_has_left_the_first_rows_window_is_never_read(device):
    verifier = Verifier(Rig(make_model("mistral", device, sliding_window=33)), 8)
    before = verifier.start([108], [8], block_size=1).step().logits.clone()
    verifier.cache[:, verifier.inputs.block_table[0, : 109 - 33].long()] = torch.nan
    assert torch.equal(verifier.step().logits, before)


SHAPES = {
    "one head for each KV head": {"num_key_value_heads": 4},
    "seven heads": {"num_attention_heads": 7, "num_key_value_heads": 1, "hidden_size": 448},
    "tiles of five and four heads": {
        "num_attention_heads": 9,
        "num_key_value_heads": 1,
        "hidden_size": 288,
    },
    "head size 96": {"head_dim": 96},
    "head size 256": {"head_dim": 256, "num_key_value_heads": 1},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_other_shapes_match(device, shape):
    verifier = Verifier(Rig(make_model("qwen3", device, **SHAPES[shape])), 16)
    verifier.require_match([27, 1, SPLIT_FROM + 120], [16, 3, 11])


@pytest.mark.emulated
def test_wide_heads_and_shared_kv_match(device):
    rig = Rig(make_gemma4(device, **GEMMA4_EDGE, head_dim=512))
    Verifier(rig, 5).require_match([0, 6, 22, SPLIT_FROM + 9], [3, 5, 4, 2])


def test_a_request_may_fill_the_step(device):
    Verifier(Rig(make_model("llama", device, head_dim=128)), 32).require_match([45], [32])


@pytest.mark.emulated
def test_an_fp8_cache_matches(device):
    scales = torch.tensor([[[0.02, 0.03], [0.04, 0.025]]] * 2, device=device)
    verifier = Verifier(Rig(make_model("qwen3", device, head_dim=128), kv_scales=scales), 8)
    verifier.require_match([0, 29, 62, 64, 508], [3, 8, 5, 2, 8])


@pytest.mark.parametrize("name", ["qwen2_moe", "gemma2"])
def test_other_families_match(device, name):
    Verifier(Rig(make_other(name, device)), 4).require_match([22, 3, 47], [4, 1, 3])


def test_a_later_row_never_changes_an_earlier_one(verifier):
    before = verifier.start([30, 7], [6, 2]).step().logits.clone()
    verifier.inputs.token_ids[3] = -1  # An engine marks a missing draft so.
    after = verifier.step().logits
    assert (after == before).all(1).tolist() == [True] * 3 + [False] * 3 + [True] * 2
    assert after.isfinite().all()


def test_rows_past_the_last_request_write_no_kv(verifier):
    verifier.start([30, 7], [3, 2]).step(requests=1)
    blocks, offsets = verifier.inputs.slots // 16, verifier.inputs.slots % 16
    is_written = verifier.cache[0, blocks, 0, offsets, 0].isfinite()
    assert is_written.tolist() == [True] * 3 + [False] * 2


@pytest.mark.parametrize("past", [0, 29, 508])
def test_rows_may_see_their_later_siblings(device, past):
    rig = Rig(make_model("qwen3", device, num_key_value_heads=1))
    graph = seeing_later_queries(trace_causal_lm(rig.model), ["0", "1"])
    verifier = Verifier(rig, 12, graph).start([past], [12])
    sees = torch.ones(past + 12, past + 12, dtype=torch.bool, device=device).tril()
    sees[past:] = True
    exact, stock = (
        model(rig.tokens[0][None], attention_mask=sees[None, None]).logits[0, past:].float()
        for model in (rig.exact_model, rig.model)
    )
    assert error_ratio(verifier.step().logits, exact, None if rig.is_exact else stock) <= 1


def test_a_named_result_is_kept(device):
    model = copy_to_trace((rig := Rig(make_model("qwen3", device))).model)

    def forward(ids, positions):
        inputs = {"input_ids": ids[None], "position_ids": positions[None], "use_cache": False}
        entering = []
        with model.model.layers[1].register_forward_pre_hook(lambda _, x: entering.append(x[0])):
            hidden = model.model(**inputs).last_hidden_state
        return {"hidden": hidden, "entering": entering[0]}

    verifier = Verifier(rig, 4, trace(model, forward, {}, Rank())).start([20], [4])
    exact, stock = (
        x(rig.tokens[0][None], output_hidden_states=True).hidden_states[1][0, 20:].float()
        for x in (rig.exact_model, rig.model)
    )
    ours = verifier.step().named["entering"]
    assert error_ratio(ours, exact, None if rig.is_exact else stock) <= 1


@pytest.mark.parametrize(("head_size", "rows"), [(64, 33), (256, 32)])
def test_too_many_tokens_a_request_are_declined(head_size, rows):
    graph = trace_causal_lm(make_model(head_dim=head_size))
    with pytest.raises(UnsupportedError, match=f"{rows} tokens a request are too many"):
        Decoder(replace(graph, max_queries=rows))
