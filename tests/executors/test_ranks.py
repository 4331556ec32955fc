"""Tensor-parallel ranks side by side, against transformers, on both executors."""

import copy
import operator
import random
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from models import MIXTURES, SPLIT_FROM, is_clear, make_model, make_other, recording_routers
from rig import SMALL_STEPS, Rig, rig_of

from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.ops.receive import receive
from vllm_mpk.ops.sampling import Sampling
from vllm_mpk.runtime.decoder import Decoder

WIDE = {"num_attention_heads": 8, "num_key_value_heads": 4}  # so 8 ranks share KV heads
each_count = pytest.mark.parametrize("ranks", [2, 4, 8])


@each_count
def test_logits_match_and_all_ranks_have_the_same_bits(device, ranks):
    rig = rig_of(make_model("qwen3", device, **WIDE), ranks)
    batches = ([39], [SPLIT_FROM + 9, 0, 17], range(10, 23), range(32))
    for pasts in batches if device == "cuda" else batches[:2]:
        assert rig.worst_error(pasts) <= 1


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "vocab_size": 997}),
        ("gemma2", {}),
        ("granite", {"vocab_size": 1003, "tie_word_embeddings": True}),
        ("llama", {"dtype": torch.float16}),
    ],
)
def test_biases_scales_caps_and_padding_match(device, name, options):
    model = (make_model if name == "llama" else make_other)(name, device, **options)
    assert rig_of(model, 2, **SMALL_STEPS).worst_error([30, 5]) <= 1


@pytest.mark.parametrize(("name", "ranks"), [("qwen3_moe", 4), ("qwen2_moe", 2), ("mixtral", 8)])
def test_a_mixture_matches(device, name, ranks):
    model, pasts = make_other(name, device, **WIDE), range(20, 52 if device == "cuda" else 24)
    rig = rig_of(model, ranks, max_context=64)
    with recording_routers(model) as recorded:
        rig.start(pasts)
    last = torch.stack([logits[-1] for logits in recorded]).unflatten(0, (len(pasts), -1))
    clear = is_clear(last, model.config.num_experts_per_tok, model.dtype).all(1)
    print(f"{(~clear).sum()} of {len(clear)} rows are left out as near ties")
    assert clear.sum() >= len(clear) / 4 and rig.error(rig.step(), clear) <= 1


@each_count
@pytest.mark.parametrize("seed", [0, *(pytest.param(x, marks=pytest.mark.slow) for x in (1, 2, 3))])
def test_random_shapes_match_in_random_orders(ranks, seed):
    draw = random.Random(100 * ranks + seed)
    family = draw.choice(["llama", "qwen3", *list(MIXTURES)[:2]])
    shapes = {
        "hidden_size": 8 * draw.randint(2, 40),
        "intermediate_size": 8 * ranks * draw.randint(1, 5),
        "num_attention_heads": 8,
        "num_key_value_heads": draw.choice([1, 2, 8]),
        "vocab_size": draw.randint(3, 300),
        "num_hidden_layers": 2,
    }
    if family in MIXTURES:
        sizes = {"moe_intermediate_size": 8 * ranks, "shared_expert_intermediate_size": 16 * ranks}
        shapes |= MIXTURES[family] | sizes
    tuning = Tuning(
        polled=draw.random() < 0.7, fused_norms=draw.random() < 0.7, tile_rows=draw.choice([8, 32])
    )
    rig = rig_of(make_model(family, **shapes), ranks, draw.randint(1, 9), tuning=tuning, seed=seed)
    pasts = [draw.choice([3, 40, SPLIT_FROM + 9]) for _ in range(draw.randint(1, 3))]
    assert rig.worst_error(pasts) <= 1


@each_count
def test_a_burst_samples_over_all_ranks_vocabularies(device, ranks):
    model, pasts = make_model("qwen3", device, **WIDE), [9, 30, 17]
    samplings = [Sampling(4), Sampling(2, temperature=1.0, seed=1), Sampling(4, 0.8, top_k=40)]
    rig = rig_of(model, ranks).start(pasts, steps=4)
    tokens = rig.decoder.burst(samplings, 31)
    assert list(map(len, tokens)) == [4, 2, 4]
    assert len({token * ranks // 1024 for row in tokens for token in row}) > 1
    if device == "cpu":
        alone = Rig(model).start(pasts, steps=4).decoder.burst(samplings, 31).tokens
        assert tokens == [x[: len(y)].tolist() for x, y in zip(alone, tokens, strict=True)]
    for iteration, token in enumerate(tokens[0]):
        assert rig.step().logits[0].argmax() == token
        if iteration < 3:
            rig.advance()
            rig.inputs.token_ids[0] = token


@pytest.mark.emulated
def test_nan_from_one_rank_reaches_all_and_stalls_none(device):
    rig = rig_of(make_model("qwen3", device, torch.bfloat16), 2, **SMALL_STEPS).start([5])
    weights = rig.decoder.ranks.decoders[1].graph.weights
    for name in ("model.embed_tokens.weight", "model.layers.0.mlp.down_proj.weight"):
        weights[name].view(torch.int16).fill_(-1)  # the bits that mean unwritten
    rig.inputs.token_ids[0] = 999
    assert rig.step().logits.isnan().all()


def test_a_middle_pipeline_stage_takes_in_and_hands_on(device):
    model = make_model("qwen3", device)
    stage, width = copy.deepcopy(model), model.config.hidden_size
    stage.model.embed_tokens.forward = lambda ids: operator.add(
        *(receive(ids[0], name, width, model.dtype)[None] for name in ("odd", "even"))
    )
    graph = trace_causal_lm(stage)
    decoder = Decoder(
        replace(graph, logits=graph.residual, residual=graph.hidden.node.input, **SMALL_STEPS)
    )
    odd, even = torch.zeros(2, 3, width, dtype=model.dtype, device=device)
    decoder.bind = partial(decoder.bind, received={"odd": odd, "even": even})
    rig = Rig(model, decoder=decoder).start([30, 5, 0])
    embedded = model.model.embed_tokens(rig.inputs.token_ids)
    odd[:, 1::2], even[:, ::2] = embedded[:, 1::2], embedded[:, ::2]
    outputs = rig.step()
    assert not outputs.logits.numel() and rig.error(outputs, fields=["hidden"]) <= 1
    assert (
        rig.error(outputs._replace(hidden=model.model.norm(outputs.residual)), fields=["hidden"])
        <= 1
    )


@pytest.mark.gpu
@each_count
def test_skewed_ranks_and_counters_that_wrap_change_no_bit(ranks):
    stress = [sys.executable, Path(__file__).parents[2] / "benchmarks/stress.py"]
    output = subprocess.check_output([*stress, "--steps=3000", f"--ranks={ranks}"], text=True)
    assert "3,000 steps, all bit-identical" in output
