"""Steps of up to 128 rows, which run the wide programs."""

import functools
from dataclasses import replace

import pytest
import torch
from cubins import decoder_on_demand
from models import (
    GEMMA4_EXPERTS,
    ODD,
    is_clear,
    make_gemma4,
    make_model,
    make_other,
    recording_routers,
    top_k_of,
    with_uneven_blocks,
)
from rig import Rig
from speculator import Speculator, spoiled
from verifier import Verifier

from vllm_mpk import _C
from vllm_mpk.compiler import compile_programs
from vllm_mpk.compiler.passes.splitting import WIDE_SPANS
from vllm_mpk.compiler.passes.widening import WIDE_FROM
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.ir.formats import FP8_BLOCKS, FP8_ROWS
from vllm_mpk.ir.int4 import Int4
from vllm_mpk.measure.quantizing import quantize
from vllm_mpk.ops.sampling import Adjustment, AdjustmentTables, Sampling
from vllm_mpk.ops.wide_linear import WideLinear
from vllm_mpk.targets import SM90

pytestmark = pytest.mark.wide

SMS = 6  # With so few, small models have tall blocks and split K, as large ones do on a GPU.


def wide_rig(model, sms=SMS, **options):
    graph = replace(trace_causal_lm(model), takes_wide_steps=True, **options)
    return Rig(model, decoder=decoder_on_demand(graph, sms))


def pasts_of(rows):
    return [row * 7 % 23 for row in range(rows)]


@functools.cache
def shared_rig(device):
    return wide_rig(make_model("qwen3", device, num_hidden_layers=1), adjusts_logits=True)


@pytest.mark.emulated
def test_every_row_matches_with_the_same_bits_in_any_wide_batch(device):
    rig = shared_rig(device).start(pasts_of(_C.MAX_WIDE_ROWS))
    whole = rig.step()
    assert rig.error(whole) <= 1
    for rows in (WIDE_FROM, 33, 64, 65, 97):
        logits = rig.decoder.step(rows, 24).logits
        assert rig.decoder.executor(rows, 24).program.is_wide
        torch.testing.assert_close(logits, whole.logits[:rows], rtol=0, atol=2e-4 * rig.is_exact)


@pytest.mark.emulated
def test_odd_sizes_with_biases_match_in_tall_deep_and_split_blocks(device):
    options = {"num_hidden_layers": 1, "attention_bias": True, "mlp_bias": True}
    rig = wide_rig(make_model("llama", device, **options, **ODD), sms=20)
    program = rig.decoder.executors[-1].program
    gemms = [x.body for x in program.variants if isinstance(x.body, WideLinear)]
    assert {x.block_rows > 64 for x in gemms} == {False, True} and max(x.splits for x in gemms) > 1
    assert rig.worst_error(pasts_of(35), steps=1) <= 1


@pytest.mark.emulated
def test_fp8_weights_match_in_up_to_64_rows(device):
    """The projections take both formats in turn, and the head stays plain."""

    def format_of(path):
        if "lm_head" not in path:
            return FP8_BLOCKS if ("layers.0" in path) == ("mlp" in path) else FP8_ROWS

    sizes = {"hidden_size": 328, "intermediate_size": 648, "mlp_bias": True}
    model = with_uneven_blocks(make_model("llama", device, **sizes))
    for layer in model.model.layers:  # The output projection then has tiny activations.
        layer.self_attn.v_proj.weight /= 4096
        layer.self_attn.o_proj.weight *= 4096
    rig = wide_rig(quantize(model, format_of))
    assert rig.decoder.max_rows == 64
    assert rig.worst_error(pasts_of(41), steps=1) <= 1
    assert rig.worst_error(pasts_of(20), steps=1) <= 1
    with pytest.raises(ValueError, match="65 rows are outside"):
        rig.decoder.step(65, 24)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "gemma2",
        pytest.param("granite", marks=pytest.mark.exhaustive),
        pytest.param("olmo2", marks=pytest.mark.exhaustive),
        "float16",
    ],
)
def test_other_epilogues_and_norms_match(device, name):
    if name == "float16":
        model = make_model("qwen3", device, torch.float16, intermediate_size=256)
        quantize(model, lambda path: FP8_ROWS if "mlp" in path else None)
    else:
        model = make_other(name, device)
    assert wide_rig(model).worst_error(pasts_of(34), steps=1) <= 1


def assert_mixture_matches(model, rows):
    """Rows near a tie are left out. A row's bits depend on no other row's choices."""
    rig = wide_rig(model)
    with recording_routers(model) as recorded:
        rig.start(pasts_of(rows))
    layers, top_k = len(recorded) // rows, top_k_of(model.config)
    is_each_clear = [is_clear(x[-1], top_k, model.dtype) for x in recorded]
    clear = [all(is_each_clear[row * layers : (row + 1) * layers]) for row in range(rows)]
    outputs = rig.step()
    assert sum(clear) >= rows / 4 and rig.error(outputs, clear) <= 1

    rig.inputs.slots[1:-1] = -1
    before, logits = rig.decoder.experts_read(), rig.step().logits
    assert layers * top_k <= rig.decoder.experts_read() - before <= 2 * layers * top_k
    assert logits.isfinite().all()
    ends = [0, -1]
    torch.testing.assert_close(logits[ends], outputs.logits[ends], rtol=0, atol=2e-4 * rig.is_exact)


@pytest.mark.emulated
def test_experts_of_odd_sizes_match_with_more_than_32_rows_each(device):
    sizes = {"hidden_size": 264, "moe_intermediate_size": 168, "num_hidden_layers": 1}
    assert_mixture_matches(make_other("qwen2_moe", device, num_experts=3, **sizes), 70)


@pytest.mark.emulated
def test_fp8_experts_match(device):
    sizes = {"hidden_size": 400, "moe_intermediate_size": 256, "num_hidden_layers": 1}
    model = with_uneven_blocks(make_other("qwen3_moe", device, num_experts=40, **sizes))
    formats = {"gate_up_proj": FP8_ROWS, "down_proj": FP8_BLOCKS}
    assert_mixture_matches(quantize(model, lambda path: formats.get(path.split(".")[-1])), 36)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt_oss", "olmoe", "gemma4"])
@pytest.mark.exhaustive
def test_other_mixtures_match(device, name):
    heads = {"head_dim": 64, "global_head_dim": 64, "attention_k_eq_v": False}
    is_gemma = name == "gemma4"
    model = make_gemma4(device, **GEMMA4_EXPERTS, **heads) if is_gemma else make_other(name, device)
    assert_mixture_matches(model, 34)


@pytest.mark.emulated
def test_ragged_rows_match_in_every_block_of_32(device):
    pasts = pasts_of(70)
    pasts[3], pasts[40], pasts[69] = WIDE_SPANS.split_from + 90, 300, WIDE_SPANS.split_from
    rig = shared_rig(device)
    assert rig.worst_error(pasts) <= 1
    assert rig.decoder.executor(70, max(pasts)) is rig.decoder.executors[-1]


@pytest.mark.emulated
@pytest.mark.exhaustive
@pytest.mark.parametrize(("heads", "window", "has_fp8_kv"), [(7, None, True), (8, 40, False)])
def test_the_feeders_batches_of_heads_match_around_a_slices_end(device, heads, window, has_fp8_kv):
    """The feeder takes four heads at a time, and the loader leaves out a last slice's padding."""
    sizes = {"num_attention_heads": heads, "num_key_value_heads": 1, "head_dim": 128}
    model = make_other("mistral", device, num_hidden_layers=1, sliding_window=window, **sizes)
    graph, scales = replace(trace_causal_lm(model), takes_wide_steps=True), None
    if has_fp8_kv:
        scales = torch.full((1, 2, 1), 8 / 448, device=model.device)
        graph = graph.with_fp8_kv({graph.attentions[0].layer: tuple(scales[0])})
    rig = Rig(model, decoder=decoder_on_demand(graph, SMS), kv_scales=scales)
    assert rig.worst_error([0, 1, 15, 16, 17, 31, 32, 33, 47, 48, 49, 63, 64, 65, 81, 97, 290]) <= 1


@pytest.mark.emulated
def test_a_burst_advances_stops_and_adjusts_each_row(device):
    rig, rows, biased = shared_rig(device), 70, (1, 33, 69)
    tables = AdjustmentTables.empty(1, 1000, 1, rig.device)
    tables.bias_tokens[0], tables.biases[0] = 123, 1e4
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rig.decoder, "bind", functools.partial(rig.decoder.bind, tables=tables))
        rig.start(pasts_of(rows), steps=3)
    samplings = [Sampling(budget=1 + row % 3) for row in range(rows)]
    for row in biased:
        samplings[row] = Sampling(budget=3, adjustment=Adjustment(0, biases=1))
    burst = rig.decoder.burst(samplings, 24)
    assert burst.counts.tolist() == [x.budget for x in samplings]

    for nth in range(3):
        best = rig.step().logits.argmax(-1)
        best[list(biased)] = 123
        is_live = burst.counts > nth
        assert torch.equal(burst.tokens[is_live, nth], best[is_live])
        if nth < 2:
            rig.advance()
            rig.inputs.token_ids.copy_(best)


@pytest.mark.emulated
def test_requests_with_drafts_match_across_blocks_of_32(device):
    rig = shared_rig(device)
    verifier = Verifier(rig, 6, replace(rig.decoder.graph, adjusts_logits=False), SMS)
    verifier.start([9 * i for i in range(15)], [5, 6, 3, 6, 5] * 3)
    assert verifier.error(verifier.step().logits) <= 1


@pytest.mark.emulated
def test_prompts_fill_a_wide_step(device):
    rig = shared_rig(device)
    graph = rig.decoder.graph.for_prefill(_C.MAX_WIDE_ROWS)
    steps = Verifier(rig, graph.max_queries, graph, SMS).start([40, 0, 7], [1, 101, 26])
    assert steps.error(steps.step().hidden) <= 1


@pytest.mark.emulated
@pytest.mark.parametrize(
    "kind",
    ["autoregressive", pytest.param("ngram", marks=[pytest.mark.slow, pytest.mark.exhaustive])],
)
def test_rounds_accept_each_requests_own_drafts(device, kind):
    """Three rows a request do not divide 32. The first drafts come from earlier wide rounds."""
    requests, greedy = 13, [Sampling(budget=100)] * 13
    speculator = Speculator(device, kind, 2, sms=SMS, takes_wide_steps=True)
    speculator.start(pasts_of(requests), 16).run([[-1, -1]] * requests, greedy, rounds=3)
    truth = speculator.made
    speculator.start(pasts_of(requests), 16)
    result = speculator.run([spoiled(x[:2], i % 3) for i, x in enumerate(truth)], greedy)
    assert result.accepted.flatten().tolist() == [i % 3 for i in range(requests)]
    assert speculator.made == [x[: i % 3 + 1] for i, x in enumerate(truth)]
    if speculator.rig.is_exact:
        plain = speculator.start(pasts_of(requests), 16).plain(greedy)
        assert [x[:3] for x in truth] == [x[:3] for x in plain]


@pytest.mark.parametrize("lacking", ["format", "wgmma", "rows"])
def test_what_has_no_wide_form_keeps_the_limit_of_32(lacking):
    model = make_model("qwen3", dtype=torch.bfloat16, num_hidden_layers=1)
    if lacking == "format":
        quantize(model, lambda path: Int4.of(128, True) if "down_proj" in path else None)
    graph = replace(trace_causal_lm(model), takes_wide_steps=True, max_context=64)
    graph = replace(graph, max_rows=WIDE_FROM - 1) if lacking == "rows" else graph
    target = replace(SM90, wide_rows=0) if lacking == "wgmma" else SM90
    (program,) = compile_programs(graph, SMS, Tuning(), target)
    assert not program.is_wide and program.max_rows == min(graph.max_rows, _C.MAX_ROWS)
