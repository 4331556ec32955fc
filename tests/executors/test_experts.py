"""Mixtures of experts against transformers, on both executors."""

import copy
import random
from dataclasses import replace

import pytest
import torch
from models import (
    GEMMA4_EXPERTS,
    MIXTURES,
    SPLIT_FROM,
    is_clear,
    make_gemma4,
    make_other,
    recording_routers,
    top_k_of,
)
from rig import Rig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeTopKRouter

from vllm_mpk import UnsupportedError
from vllm_mpk.compiler import compile_program
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.ir.specs import GateOrder
from vllm_mpk.ops.experts import MAX_EXPERTS, MAX_TOP_K, Experts
from vllm_mpk.ops.sampling import Sampling
from vllm_mpk.runtime.build import kernel_source
from vllm_mpk.runtime.cuda import CudaExecutor

EXPERTS, TOP_K = 70, 2  # of the steered model: over two warps' lanes, and no power of two


def assert_matches(model, pasts=(39, 0, 130, *range(20, 49)), **options):
    """On the megakernel, the first rows must also keep their bits in a smaller batch."""
    rig = Rig(model, **options)
    with recording_routers(model) as recorded:
        rig.start(pasts)
    layers = len(recorded) // len(pasts)
    by_row = [recorded[row * layers : (row + 1) * layers] for row in range(len(pasts))]
    top_k = top_k_of(model.config)
    clear = [all(is_clear(x[-1], top_k, model.dtype) for x in row) for row in by_row]
    print(f"{clear.count(False)} of {len(clear)} rows are left out as near ties")
    outputs = rig.step()
    assert sum(clear) >= len(clear) / 4 and rig.error(outputs, clear) <= 1
    for rows in (1, 8, 13) if isinstance(rig.decoder.executors[0], CudaExecutor) else ():
        assert torch.equal(rig.decoder.step(rows, max(pasts) + 1).logits, outputs.logits[:rows])


@pytest.mark.parametrize("name", MIXTURES)
def test_a_mixture_matches(device, name):
    assert_matches(make_other(name, device), (SPLIT_FROM + 9, 0, *range(20, 50)))


@pytest.mark.emulated
def test_gemma_4s_experts_match(device):
    heads = {"head_dim": 64, "global_head_dim": 64, "attention_k_eq_v": False}
    assert_matches(make_gemma4(device, **GEMMA4_EXPERTS, **heads), (0, *range(20, 32)))


def test_experts_of_several_chunks_and_odd_sizes_match(device):
    sizes = {"hidden_size": 1096, "moe_intermediate_size": 1064, "num_hidden_layers": 1}
    assert_matches(make_other("qwen2_moe", device, num_experts=3, **sizes), sms=5)


@pytest.mark.emulated
def test_the_most_experts_and_choices_match(device):
    sizes = {"num_experts": MAX_EXPERTS, "num_experts_per_tok": MAX_TOP_K, "intermediate_size": 8}
    rig = steered(
        [torch.randperm(MAX_EXPERTS, generator=seeded(row))[:MAX_TOP_K] for row in range(9)],
        device,
        hidden_size=MAX_EXPERTS,  # Each expert is steered by a column.
        num_attention_heads=MAX_EXPERTS // 64,
        **sizes,
    )
    assert rig.error(rig.step()) <= 1


def test_float16_with_counted_dependencies_matches(device):
    assert_matches(make_other("qwen2_moe", device, torch.float16), tuning=Tuning(polled=False))


@pytest.mark.parametrize("renormalized", [False, True])
def test_sigmoid_scores_match(device, renormalized, monkeypatch):
    def forward(router, x):
        logits = torch.nn.functional.linear(x, router.weight)
        weights, ids = logits.float().sigmoid().topk(router.top_k)
        if renormalized:
            weights = weights / weights.sum(-1, keepdim=True)
        return logits, weights.to(x.dtype), ids

    monkeypatch.setattr(Qwen3MoeTopKRouter, "forward", forward)
    assert_matches(make_other("qwen3_moe", device, num_hidden_layers=1))


@pytest.mark.parametrize("seed", range(8))
def test_random_mixtures_match_in_random_orders(seed):
    draw = random.Random(seed)
    experts = draw.randint(1, 40)
    model = make_other(
        draw.choice(["qwen2_moe", "qwen3_moe"]),
        num_experts=experts,
        num_experts_per_tok=draw.randint(1, min(experts, MAX_TOP_K)),
        norm_topk_prob=draw.random() < 0.5,
        hidden_size=8 * draw.randint(2, 40),
        moe_intermediate_size=8 * draw.randint(1, 9),
        mlp_only_layers=draw.sample(range(2), draw.randint(0, 1)),
    )
    tuning = Tuning(polled=draw.random() < 0.7, fused_norms=draw.random() < 0.7)
    pasts = [draw.choice([3, 40, SPLIT_FROM + 9]) for _ in range(draw.randint(1, 4))]
    assert Rig(model, draw.randint(1, 16), tuning).worst_error(pasts) <= 1


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def steered(choices, device, **sizes):
    """One layer, in which row i's router logits are its token's first columns, and favour
    `choices[i]` by wide margins."""
    sizes = {"num_experts": EXPERTS, "num_experts_per_tok": TOP_K, **sizes}
    model = make_other("olmoe", device, num_hidden_layers=1, **sizes)
    layer, experts = model.model.layers[0], sizes["num_experts"]
    layer.self_attn.o_proj.weight[:experts] = 0
    layer.post_attention_layernorm.weight[:experts] = 1
    layer.mlp.gate.weight.copy_(torch.eye(experts, model.config.hidden_size))
    for token, chosen in enumerate(choices):
        logits = model.model.embed_tokens.weight[token, :experts].fill_(-0.5)
        logits[chosen] = 2 - torch.arange(len(chosen)).to(logits) / 16
    rig = Rig(model).start([5 + row for row in range(len(choices))])
    for row, tokens in enumerate(rig.tokens):
        tokens[-1] = row
    rig.run_references()
    rig.advance(0)
    return rig


def poison(rig, experts):
    for weight in rig.model.model.layers[0].mlp.experts.parameters():
        weight[experts] = torch.nan


@pytest.mark.parametrize("rows", [1, 8, 16, 17, 32])
def test_rows_on_the_same_experts_share_one_read(device, rows):
    rig = steered([[69, 3]] * rows, device)
    assert rig.error(rig.step()) <= 1
    assert rig.decoder.experts_read() == 2


@pytest.mark.parametrize("rows", [5, 16, 32])
def test_rows_on_different_experts_match(device, rows):
    rig = steered([[69 - row, row] for row in range(rows)], device)
    assert rig.error(rig.step()) <= 1
    assert rig.decoder.experts_read() == 2 * rows


@pytest.mark.emulated
def test_a_busy_expert_between_quiet_ones_matches(device):
    rig = steered([[35, 2 * row + 2] for row in range(32)], device)
    assert rig.error(rig.step()) <= 1


def test_nan_reaches_only_the_rows_that_chose_its_expert(device):
    rig = steered([[1, 40], [40, 64], [2, 3]], device)
    clean = rig.step().logits
    poison(rig, [x for x in range(EXPERTS) if x not in (1, 2, 3, 40, 64)])
    assert torch.equal(rig.step().logits, clean)
    poison(rig, [64])
    logits = rig.step().logits
    assert torch.equal(logits[::2], clean[::2]) and logits[1].isnan().all()


@pytest.mark.parametrize(
    ("tied", "value"), [([5, 37, 38, 69], 1.0), ([31, 32, 33], -0.25), ([4, 9, 50], 0.0)]
)
def test_an_exact_tie_goes_to_the_lower_experts(device, tied, value):
    rig = steered([[]], device)
    rig.model.model.embed_tokens.weight[0, tied] = value
    poison(rig, [x for x in range(EXPERTS) if x not in tied[:TOP_K]])
    assert rig.step().logits.isfinite().all()


def test_a_padding_row_reads_no_expert(device):
    rig = steered([[1, 2], [3, 4], [5, 6]], device)
    clean = rig.step().logits
    rig.inputs.slots[1] = -1
    assert torch.equal(rig.step().logits[::2], clean[::2])
    assert rig.decoder.experts_read() == 6 + 4
    rig.inputs.slots[:] = -1
    assert rig.step().logits.isfinite().all() and rig.decoder.experts_read() == 6 + 4


def test_a_rows_bits_do_not_depend_on_how_many_experts_the_others_chose(device):
    rig = steered([[69 - row, row] for row in range(8)], device)
    clean = rig.step().logits
    for rows in range(7, 0, -1):
        rig.inputs.slots[rows] = -1
        assert torch.equal(rig.step().logits[:rows], clean[:rows])


def test_the_guess_is_the_router_on_the_layers_input(monkeypatch):
    rig, guesses, run = Rig(make_other("mixtral", num_hidden_layers=1)), [], Experts.run

    def recording(body, tile, rows, tensors):
        if body.gated:
            guesses.append(tensors["guess"].clone())
        run(body, tile, rows, tensors)

    monkeypatch.setattr(Experts, "run", recording)
    rig.start([9, 30]).step()
    model, (layer,) = rig.model.model, rig.model.model.layers
    normed = layer.post_attention_layernorm(model.embed_tokens(rig.inputs.token_ids))
    torch.testing.assert_close(guesses[0], normed @ layer.mlp.gate.weight.T)


@pytest.mark.emulated
def test_a_burst_routes_each_iteration_afresh(device):
    rig = Rig(make_other("qwen3_moe", device)).start([9, 30, 17], steps=4)
    tokens, counts, *_ = rig.decoder.burst([Sampling(4), Sampling(1), Sampling(4)], 31)
    assert counts.tolist() == [4, 1, 4]
    for iteration in range(4):
        best = rig.step().logits.argmax(-1)
        assert torch.equal(best[::2], tokens[::2, iteration])
        if iteration < 3:
            rig.advance()
            rig.inputs.token_ids[:] = best


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3_moe", "qwen2_moe"])
def test_a_repeated_step_of_a_mixture_is_bit_identical(name):
    rig = Rig(make_other(name, "cuda")).start(range(20, 52))
    first = rig.step().logits
    for rows in [1, 7, 16, 32] * 250:
        assert torch.equal(rig.decoder.step(rows, 52).logits, first[:rows])


@pytest.mark.parametrize("block", [96, 32])
def test_each_weight_order_is_read_in_place_by_one_kernel(device, block, monkeypatch):
    rig = Rig(make_other("qwen3_moe", device)).start([9, 30, 17])
    expected, model = rig.step().logits, copy.deepcopy(rig.model)
    for name, weight in model.named_parameters():
        if name.endswith("gate_up_proj"):
            gates, ups = (half.split(block, 1) for half in weight.chunk(2, 1))
            weight.copy_(torch.cat([x for pair in zip(ups, gates, strict=True) for x in pair], 1))
    order = GateOrder(up_first=True, block=block % 96)
    monkeypatch.setattr("vllm_mpk.frontend.transformers.GateOrder", lambda block: order)
    usual, rig.decoder = rig.decoder, Rig(model).decoder
    assert torch.equal(rig.start([9, 30, 17]).step().logits, expected)
    assert len({kernel_source(x.executors[0].program, 8) for x in (usual, rig.decoder)}) == 1
    owned = {x.untyped_storage().data_ptr() for x in (*model.parameters(), *model.buffers())}
    assert {x.untyped_storage().data_ptr() for x in rig.decoder.graph.weights.values()} == owned


class TestProgram:
    @staticmethod
    def of(name, sms=12, tuning=None, **options):
        graph = trace_causal_lm(make_other(name, **options))
        return compile_program(graph, sms, False, tuning or Tuning())

    @staticmethod
    def queue(program, sm):
        tasks = program.sections.tasks[slice(*program.sections.queue_starts[sm : sm + 2])]
        return [program.variants[index] for index in tasks["body"]]

    def test_every_sm_takes_experts_after_the_shared_one(self):
        program = self.of("qwen2_moe", num_hidden_layers=1)
        for sm in range(12):
            bodies = [x.body for x in self.queue(program, sm)]
            gated, _ = (i for i, body in enumerate(bodies) if hasattr(body, "router"))
            assert bodies[gated - 1].k == 160

    def test_logits_that_only_the_queue_orders_are_a_race(self):
        """The dispatcher runs ahead of its SM's tasks."""
        program = self.of("mixtral", sms=1, tuning=Tuning(polled=False))
        sections = type(program.sections)(*(x.copy() for x in program.sections))
        task = next(i for i, x in enumerate(self.queue(program, 0)) if hasattr(x.body, "router"))
        sections.tasks[["wait_event", "wait_count"]][task] = 2**32 - 1, 0
        with pytest.raises(ValueError, match="may read its logits before its event"):
            replace(program, code=sections.to_bytes())

    @pytest.mark.parametrize(
        ("options", "cause"),
        [
            ({"num_experts": MAX_EXPERTS + 1}, "513 experts"),
            ({"num_experts_per_tok": MAX_TOP_K + 1}, "picks 13"),
            ({"moe_intermediate_size": 12}, "not multiples of 8"),
            ({"hidden_act": "gelu"}, "the activation GELU"),
        ],
    )
    def test_the_rest_is_declined_by_name(self, options, cause):
        with pytest.raises(UnsupportedError, match=cause):
            self.of("qwen3_moe", num_hidden_layers=1, **options)

    def test_weights_that_lie_by_input_are_declined(self):
        model = make_other("gpt_oss")
        weight = model.model.layers[1].mlp.experts.down_proj
        weight.data = weight.contiguous()
        with pytest.raises(UnsupportedError, match="down_proj holds transposed weights"):
            trace_causal_lm(model)

    def test_a_gate_that_only_has_a_clamped_ones_settings_is_declined(self, monkeypatch):
        model = make_other("gpt_oss")
        experts = type(model.model.layers[0].mlp.experts)
        monkeypatch.setattr(experts, "_apply_gate", lambda _, x: x[..., ::2] * x[..., 1::2])
        with pytest.raises(UnsupportedError, match="a modified SwiGLU"):
            trace_causal_lm(model)

    @pytest.mark.parametrize(
        "route",
        [
            lambda x: x.softmax(0).topk(4),
            lambda x: x.softmax(-1).topk(4, largest=False),
            lambda x: x.softmax(-1)[:, :8].topk(4),
            lambda x: x.topk(4),
            lambda x: (x.softmax(-1).topk(4)[0], x.sigmoid().topk(4)[1]),
            lambda x: (lambda w, ids: (w / w.sum(0, True), ids))(*x.softmax(-1).topk(4)),
            lambda x: (lambda w, ids: (w / w[:, :2].sum(1, True), ids))(*x.softmax(-1).topk(4)),
            lambda x: (lambda w, ids: (w * 2, ids))(*x.softmax(-1).topk(4)),
        ],
    )
    def test_what_only_resembles_a_router_is_declined(self, route, monkeypatch):
        def forward(router, x):
            return None, *route(torch.nn.functional.linear(x, router.weight))

        monkeypatch.setattr(Qwen3MoeTopKRouter, "forward", forward)
        with pytest.raises(UnsupportedError, match="unknown operator"):
            self.of("qwen3_moe", num_hidden_layers=1)
