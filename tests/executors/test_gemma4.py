"""Gemma 4's attention and norms, on both executors. test_experts.py has its experts."""

import pytest
import torch
from models import GEMMA4_EDGE, GEMMA4_EXPERTS, SPLIT_FROM, error_ratio, make_gemma4
from rig import Rig, RoundingCache, passing

import vllm_mpk
from vllm_mpk import UnsupportedError
from vllm_mpk.compiler import compile_program
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.runtime.decoder import LayerCache
from vllm_mpk.runtime.executor import StepInputs

WIDE = {"head_dim": 512, "num_key_value_heads": 1, "num_attention_heads": 3}


@pytest.mark.emulated
@pytest.mark.parametrize("has_fp8_kv", [False, True])
def test_wide_heads_with_normed_values_match(device, has_fp8_kv):
    scales = torch.tensor([[[0.02], [0.03]]] * 2, device=device) if has_fp8_kv else None
    rig = Rig(make_gemma4(device, **WIDE), kv_scales=scales)
    assert rig.worst_error([0, 7, 8, 23, 41], steps=2) <= 1
    assert rig.worst_error([SPLIT_FROM + 75, 15], steps=1, block_size=3) <= 1


def paged(kv, block_size, past):
    """Returns a cache with the past of [rows, heads, positions, columns], in reversed blocks."""
    kv = kv.clone()
    kv[:, :, past:] = torch.nan
    blocks = kv.unflatten(2, (-1, block_size)).transpose(1, 2).flatten(0, 1).flip(0).contiguous()
    table = torch.arange(len(blocks), device=kv.device).flip(0).view(len(kv), -1).int()
    return LayerCache(*blocks.chunk(2, -1), table)


@pytest.mark.emulated
@pytest.mark.parametrize("sizes", [(16, 48), (32, 16)])
def test_layers_of_other_widths_may_have_their_own_block_sizes(device, sizes):
    rig, steps = (
        Rig(make_gemma4(device, num_key_value_heads=4, num_attention_heads=4)),
        (47, 48, 49),
    )
    tokens = torch.randint(1000, (2, 96), generator=torch.Generator().manual_seed(0)).to(device)
    exact = rig.exact_model(tokens).logits[:, steps]
    stock = rig.model(tokens, **passing(kv := RoundingCache(None), rig.model)).logits[:, steps]
    caches = {
        str(i): paged(torch.cat([layer.keys, layer.values], -1), size, steps[0])
        for i, (layer, size) in enumerate(zip(kv.layers, sizes, strict=True))
    }
    table, ours = caches["0"].block_table, []
    for past in steps:
        positions = torch.full([2], past, device=device)
        slots = table[:, past // sizes[0]].long() * sizes[0] + past % sizes[0]
        inputs = StepInputs(tokens[:, past].int(), positions, positions.int() + 1, slots, table)
        rig.decoder.bind(caches, inputs)
        ours.append(rig.decoder.step(2, past + 1).logits.clone())
    is_exact = rig.model is rig.exact_model
    assert error_ratio(torch.stack(ours, 1), exact, None if is_exact else stock) <= 1

    with pytest.raises(ValueError, match=f"blocks of {sizes[1]}, but no block table"):
        rig.decoder.bind({**caches, "1": caches["1"]._replace(block_table=None)}, inputs)


@pytest.mark.parametrize(("options", "norms"), [({}, 2), (GEMMA4_EXPERTS, 4)])
def test_scales_and_the_routers_norm_get_no_tasks_of_their_own(options, norms):
    graph = trace_causal_lm(make_gemma4(dtype=torch.bfloat16, **options))
    program = compile_program(graph, 8, False, Tuning())
    tasks = program.sections.tasks
    bodies = [program.variants[x].body for _, x in set(tasks[["op", "body"]].tolist())]
    names = [type(x).__name__ for x in bodies]
    assert names.count("Norm") == 2 * norms + 1 and "Elementwise" not in names
    assert any("guess" in x.operands for x in program.variants) == bool(options)


def test_a_layer_that_shares_kv_streams_it_but_has_no_cache():
    graph = trace_causal_lm(make_gemma4(**GEMMA4_EDGE))
    assert [x.layer for x in graph.attentions] == ["0", "1", "0", "1"]
    assert graph.kv_bytes(100) == 2 * 4 * 2 * (24 * 256 + 100 * 512)


@pytest.mark.parametrize("options", [GEMMA4_EXPERTS, GEMMA4_EDGE])
def test_generate_gives_transformers_tokens(options):
    model = make_gemma4(**options)
    ids = torch.randint(1000, (2, 30), generator=torch.Generator().manual_seed(0))
    settings = {"max_new_tokens": 4, "eos_token_id": None}
    ours = vllm_mpk.compile(model).generate(ids, **settings)
    assert torch.equal(ours, model.generate(ids, **settings))


def test_a_cache_cannot_be_shared_across_windows():
    model = make_gemma4(**GEMMA4_EDGE, head_dim=512)
    model.model.layers[2].self_attn.layer_type = "full_attention"
    with pytest.raises(UnsupportedError, match="another window"):
        trace_causal_lm(model)
