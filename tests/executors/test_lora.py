"""LoRA adapters on both executors, against transformers with each row's own adapter."""

from dataclasses import replace

import pytest
import torch
from adapters import AdaptedRig, adapted, seeded_slots
from models import BATCHES, ODD, SPLIT_FROM, make_model, make_other
from rig import Rig

from vllm_mpk import UnsupportedError
from vllm_mpk.compiler import compile_program
from vllm_mpk.compiler.inspection import operator_bodies
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.ir.formats import FP8_BLOCKS, FP8_ROWS
from vllm_mpk.ir.int4 import Int4, Machete
from vllm_mpk.measure.quantizing import quantize
from vllm_mpk.ops.lora import Shrink, Slots
from vllm_mpk.ops.sampling import Sampling
from vllm_mpk.runtime.packing import PackedWeights

# Phi-3 fuses its projections as vLLM does. These are the slices of `fused_model`.
FUSED = {"qkv_proj": [256, 128, 128], "gate_up_proj": [512, 512]}
SIZES = {"hidden_size": 256, "head_dim": 64}


def fused_model(device, **overrides):
    return make_other("phi3", device, **SIZES, **overrides)


def worst_error(rig, pasts, turns=(2, 0, None), steps=1):
    rig.adapters = [turns[row % len(turns)] for row in range(len(pasts))]
    return rig.worst_error(pasts, steps)


@pytest.mark.emulated
def test_each_row_has_its_own_adapter_or_none(device):
    model = fused_model(device)
    rig = AdaptedRig(model, seeded_slots(model, slices=FUSED))
    for pasts in BATCHES if device != "cpu" else BATCHES[:2]:
        assert worst_error(rig, pasts) <= 1
    assert worst_error(rig, [SPLIT_FROM + 9, 5], turns=(None, 1), steps=2) <= 1
    for wrong in ([None, None], [None, 2], [1, 1]):
        rig.decoder.use_adapters(wrong)
        assert rig.error(rig.step()) > 2


def test_a_row_has_the_same_bits_whatever_its_neighbours_have(device):
    model = fused_model(device)
    rig = AdaptedRig(model, slots := seeded_slots(model, slices=FUSED))
    rig.adapters = [1, None, 0, 2, 1]
    together = rig.start([9, 20, 3, 7, 11]).step().logits
    for a, b in (x for slices in slots.values() for x in slices):
        a[::2] = b[::2] = torch.nan  # No row reads the slots of others.
    rig.decoder.use_adapters([1])
    alone = rig.step().logits
    tolerance = 1e-4 if device == "cpu" else 0  # torch's sums depend on the number of rows.
    torch.testing.assert_close(alone[:2], together[:2], rtol=0, atol=tolerance)
    assert alone.isfinite().all()


def test_a_burst_keeps_each_rows_adapter_and_follows_a_changed_slot(device):
    model = fused_model(device)
    rig = AdaptedRig(model, slots := seeded_slots(model, slices=FUSED))
    rig.adapters, pasts = [0, None, 2], [9, 14, 30]
    for _ in range(2):
        burst = rig.start(pasts, steps=4).decoder.burst([Sampling(budget=3)] * 3, 31)
        for tokens, past, drawn in zip(rig.tokens, pasts, burst.tokens, strict=True):
            tokens[past + 1 :] = drawn
        rig.run_references()
        rig.advance(2)
        assert rig.error(burst.last) <= 1
        for pair in (x for slices in slots.values() for x in slices):
            for factor in pair:
                factor.copy_(factor.roll(1, 0))


@pytest.mark.parametrize(("rank", "count", "sms"), [(8, 1, 2), (16, 9, 3), (64, 3, 40)])
@pytest.mark.exhaustive
def test_any_rank_and_number_of_slots_match_at_sizes_that_no_block_divides(
    device, rank, count, sms
):
    model = make_model("qwen2", device, num_hidden_layers=1, **ODD)
    rig = AdaptedRig(model, seeded_slots(model, count, rank), sms=sms)
    for pasts in BATCHES[2:] if device != "cpu" else BATCHES[2:3]:
        assert worst_error(rig, pasts, turns=(*reversed(range(count)), None)) <= 1


OTHER_FORMATS = FP8_BLOCKS, Machete.of(64, True), Int4.of(32, True), None


@pytest.mark.parametrize(
    "format",
    [FP8_ROWS, *(pytest.param(x, marks=pytest.mark.exhaustive) for x in OTHER_FORMATS)],
    ids=lambda x: x.name if x else "packed",
)
def test_any_format_of_base_weights_matches(device, format):
    model = fused_model(device, dtype=None if format else torch.bfloat16, num_hidden_layers=1)
    slots = seeded_slots(model, slices=FUSED)
    if format:
        rig = AdaptedRig(quantize(model, lambda path: None if "head" in path else format), slots)
    else:
        rig = AdaptedRig(model, slots, PackedWeights().pack)
    for pasts in BATCHES[1::3] if device != "cpu" else BATCHES[1:2]:
        assert worst_error(rig, pasts[: rig.decoder.max_rows]) <= 1


@pytest.mark.parametrize(
    ("family", "targets", "tuning"),
    [
        ("gemma2", ("_proj",), None),
        ("granite", ("q_proj", "down_proj"), None),
        ("glm4", ("_proj",), Tuning(fused_norms=False, polled=False)),  # One A serves gate and up.
    ],
)
@pytest.mark.exhaustive
def test_scales_norms_and_counted_events_keep_their_meaning(device, family, targets, tuning):
    model = make_other(family, device, num_hidden_layers=1)
    rig = AdaptedRig(model, seeded_slots(model, targets=targets), tuning=tuning)
    assert worst_error(rig, BATCHES[1]) <= 1


@pytest.mark.exhaustive
def test_a_row_without_an_adapter_has_the_bits_of_the_plain_program(device):
    model = fused_model(device)
    rig = AdaptedRig(model, seeded_slots(model, slices=FUSED))
    rig.adapters = [0, None]
    ours, plain = (x.start([9, 20]).step().logits[1] for x in (rig, Rig(model)))
    torch.testing.assert_close(ours, plain, rtol=0, atol=1e-4 if device == "cpu" else 0)


def test_a_shrink_has_sms_of_its_own_beside_its_projection():
    model = fused_model("cpu", num_hidden_layers=1)
    graph = adapted(trace_causal_lm(model), seeded_slots(model, slices=FUSED))
    program = compile_program(graph, 32, False, Tuning())
    tasks, bodies = program.sections.tasks, operator_bodies(program)
    sms = program.sections.queue_starts.searchsorted(range(len(tasks)), "right") - 1
    shrinks = [op for op, body in enumerate(bodies) if isinstance(body, Shrink)]
    assert len(shrinks) == 4
    for op in shrinks:
        readers = range(op + 1, op + 1 + (3 if op == shrinks[0] else 1))
        own, theirs = (
            {sm for sm, x in zip(sms, tasks["op"], strict=True) if x in ops}
            for ops in ([op], readers)
        )
        assert own and theirs and own.isdisjoint(theirs)
        assert (tasks["wait_event"][tasks["op"] == op + 1] >= program.count("counted_events")).all()


def test_other_forms_are_declined_by_name():
    def declined(model, cause, change=lambda slots: slots, format=None, **options):
        slots = {name: list(map(change, x)) for name, x in seeded_slots(model, **options).items()}
        graph = trace_causal_lm(quantize(model, lambda path: format))
        with pytest.raises(UnsupportedError, match=cause):
            compile_program(adapted(graph, slots), 4, False, Tuning())

    model = make_model("llama", num_hidden_layers=1, mlp_bias=True)
    declined(model, "rank is 1, not a multiple of 8", rank=1)
    declined(model, "dtype is torch.float16", lambda x: Slots(x.a.half(), x.b.half()))
    declined(model, "do not fit model.layers.0.self_attn.q_proj", slices={"q_proj": [64, 64]})
    declined(model, "gate_proj.weight is gated, and has a bias")
    model = make_model("llama", num_hidden_layers=1)
    declined(model, "up_proj.weight is gated, .* on only part of it", targets=("up_proj",))
    with pytest.raises(UnsupportedError, match="with speculation"):
        adapted(replace(trace_causal_lm(model), max_queries=2), seeded_slots(model))
    declined(model, "from output 64 on", format=FP8_BLOCKS, slices={"q_proj": [64, 192]})


def test_a_slot_that_does_not_exist_is_an_error():
    model = make_model(num_hidden_layers=1)
    for decoder, slot in (
        (AdaptedRig(model, seeded_slots(model)).decoder, 3),
        (Rig(model).decoder, 0),
    ):
        with pytest.raises(ValueError, match="adapter slots"):
            decoder.use_adapters([None, slot])
