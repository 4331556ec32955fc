"""Steps with prompt tokens, in which a request may have any number of the rows."""

import functools
from dataclasses import replace

import pytest
import torch
from models import GEMMA4_EDGE, SPLIT_FROM, make_gemma4, make_model, make_other
from rig import Rig
from verifier import Verifier

from vllm_mpk import _C
from vllm_mpk.compiler import compile_programs
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.runtime.build import kernel_kinds


def prefiller(rig, sms=None):
    graph = rig.decoder.graph.for_prefill(_C.MAX_ROWS)
    return Verifier(rig, graph.max_queries, graph, sms)


@functools.cache
def shared_prefiller(device):
    return prefiller(Rig(make_model("qwen3", device, head_dim=128, num_key_value_heads=1)))


@pytest.mark.emulated
def test_prompts_beside_decoding_requests_have_the_bits_of_one_token_steps(device):
    shared_prefiller(device).require_match([61, 0, 254, 14, 700], [1, 19, 1, 10, 1])


def test_a_chunk_matches_where_its_rows_are_split_differently(device):
    shared_prefiller(device).require_match([SPLIT_FROM - 9, 505], [20, 12], block_size=1)


@pytest.mark.parametrize("past", [0, 45])
def test_one_prompt_may_fill_the_step(device, past):
    steps = shared_prefiller(device).start([past], [_C.MAX_ROWS])
    assert steps.error(steps.step().hidden) <= 1


@pytest.mark.emulated
def test_a_request_reads_the_prefix_that_another_stores_in_the_same_step(device):
    steps = shared_prefiller(device).start([0, 16], [20, 4])
    table, tokens = steps.inputs.block_table, steps.inputs.token_ids
    table[1, 0], tokens[20:] = table[0, 0], tokens[16:20]
    hidden = steps.step().hidden
    torch.testing.assert_close(hidden[20:], hidden[16:20], rtol=0, atol=2e-4 * steps.rig.is_exact)


@pytest.mark.emulated
@pytest.mark.wide
def test_the_wide_kernel_takes_few_rows_too(device):
    rig = shared_prefiller(device).rig
    graph = replace(rig.decoder.graph, takes_wide_steps=True).for_prefill(_C.MAX_WIDE_ROWS)
    steps = Verifier(rig, graph.max_queries, graph)
    for pasts, counts in ([0], [1]), ([40, 7], [1, 12]), ([1100, 30], [9, 60]):
        assert steps.start(pasts, counts).error(steps.step().hidden) <= 1


@pytest.mark.exhaustive
@pytest.mark.parametrize("sms", [1, 16])
def test_groups_of_any_size_match(device, sms):
    prefiller(shared_prefiller(device).rig, sms).require_match([29, 200], [21, 3])


RIGS = {
    "a window shorter than the chunk": lambda x: Rig(make_model("mistral", x, sliding_window=5)),
    "a head for each KV head": lambda x: Rig(make_model("qwen3", x, num_key_value_heads=4)),
    "tiles of five and four heads": lambda x: Rig(
        make_model("qwen3", x, num_attention_heads=9, num_key_value_heads=1, hidden_size=288)
    ),
    "wide heads and shared KV": lambda x: Rig(make_gemma4(x, **GEMMA4_EDGE, head_dim=512)),
    "sinks and experts": lambda x: Rig(make_other("gpt_oss", x, num_local_experts=2)),
    "an FP8 cache": lambda x: Rig(
        make_model("qwen3", x, head_dim=128),
        kv_scales=torch.tensor([[[0.02, 0.03], [0.04, 0.025]]] * 2, device=x),
    ),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", RIGS)
def test_other_forms_of_attention_match(device, name):
    prefiller(RIGS[name](device)).require_match([0, 27, SPLIT_FROM + 9], [13, 10, 1])


def test_prefill_takes_one_kernel_and_a_small_workspace():
    graph = trace_causal_lm(make_model(num_hidden_layers=8))
    decode = compile_programs(graph, 8, Tuning())
    (prefill,) = compile_programs(graph.for_prefill(32), 8, Tuning())
    assert [kind.row_limit for kind in kernel_kinds(prefill)] == [32]
    wide = replace(graph, takes_wide_steps=True).for_prefill(_C.MAX_WIDE_ROWS)
    assert [len(kernel_kinds(x)) for x in compile_programs(wide, 8, Tuning())] == [1]
    assert prefill.count("workspace_bytes") < min(x.count("workspace_bytes") for x in decode) / 2
