"""Properties of compiled programs, on seeded random shapes and in random legal orders."""

import random

import numpy as np
import pytest
import torch
from models import FAMILIES, OTHERS, SMALL, SPLIT_FROM, make_model
from programs import kinds_of, without_wait
from rig import Rig

from vllm_mpk import _C, compiler
from vllm_mpk.compiler import compile_program
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.ops.sampling import Sampling
from vllm_mpk.runtime.reference import ReferenceExecutor

SHAPE = {*SMALL, "layer_types", "no_rope_layers"}


def random_case(seed):
    draw = random.Random(seed)
    kv_heads, group = draw.randint(1, 3), draw.choice([1, 2, 3, 9])
    family = draw.choice(FAMILIES if seed < 20 else [x for x in OTHERS if " " not in x])
    model = make_model(
        family,
        **{k: v for k, v in OTHERS.get(family, {}).items() if k not in SHAPE},
        num_hidden_layers=draw.randint(1, 3),
        hidden_size=8 * kv_heads * group * draw.randint(1, 4),
        intermediate_size=8 * draw.randint(1, 40),
        num_attention_heads=kv_heads * group,
        num_key_value_heads=kv_heads,
        head_dim=draw.choice([64, 128]),
        vocab_size=draw.randint(20, 300),
        tie_word_embeddings=draw.random() < 0.5,
    )
    longest = draw.choice([40, 2 * SPLIT_FROM])
    pasts = [draw.randint(0, longest) for _ in range(draw.randint(1, 6))]
    return Rig(model, sms=draw.randint(1, 24)), pasts


def fails_in_some_order(rig, program, pasts, orders=60):
    rig.decoder.executors = [ReferenceExecutor(program)] * 2
    rig.start(pasts)
    bursts = (rig.decoder.burst([Sampling()] * len(pasts), 1) for _ in range(orders))
    return any(
        rig.error(last) > 1 or not torch.equal(tokens[:, 0], last.logits.argmax(-1))
        for tokens, _, last, _ in bursts
    )


@pytest.fixture
def unverified(monkeypatch):
    """The reference executor must find a race by itself too."""
    monkeypatch.setattr("vllm_mpk.compiler.program.check_hazards", lambda *args: None)


@pytest.fixture(scope="module")
def graph():
    return trace_causal_lm(make_model("qwen3", num_hidden_layers=4))


@pytest.mark.parametrize("seed", range(32))
def test_random_shapes_match_in_random_orders(seed):
    rig, pasts = random_case(seed)
    assert rig.worst_error(pasts, steps=4) <= 1


@pytest.mark.usefixtures("unverified")
@pytest.mark.parametrize("seed", range(4))
def test_removing_any_operators_wait_fails(seed):
    rig, _ = random_case(seed)
    program = rig.decoder.executors[1].program
    tasks = program.sections.tasks
    # A first part always has work.
    needed = (tasks["wait_event"] != _C.NONE) & (tasks["tile"]["part"] == 0)
    for operator in np.unique(tasks["op"][needed]):
        index = np.flatnonzero(needed & (tasks["op"] == operator))[0]
        assert fails_in_some_order(rig, without_wait(program, index), [7, 20])


@pytest.mark.usefixtures("unverified")
def test_removing_one_producer_from_any_event_fails(monkeypatch):
    rig = Rig(make_model("qwen3", num_hidden_layers=1, hidden_size=512), sms=4)
    find_events = compiler.find_events
    program = rig.decoder.executors[0].program
    # Sampling's events are left to the test above: a token seldom depends on any one producer.
    for nth in range(program.count("events") - program.count("counted_events")):

        def forgetful(*args, nth=nth):
            found = find_events(*args)
            del found.producers[sorted(found.polled)[nth]][0]
            return found

        monkeypatch.setattr(compiler, "find_events", forgetful)
        program = compile_program(rig.decoder.graph, 4, False, Tuning())
        assert fails_in_some_order(rig, program, [7, 20])


def test_orders_differ_from_step_to_step(graph):
    executor = ReferenceExecutor(compile_program(graph, 8, False, Tuning()))
    orders = [[task.tobytes() for task in executor.legal_order()] for _ in range(2)]
    assert orders[0] != orders[1] and sorted(orders[0]) == sorted(orders[1])
    assert len(orders[0]) == executor.program.count("tasks")


def test_a_layer_has_five_dependencies_and_attention_waits_only_for_its_heads(graph):
    program = compile_program(graph, 16, False, Tuning())
    tasks = program.sections.tasks
    kinds = kinds_of(program, tasks)
    # q, k and v are one dependency with an event for each KV head. The first is the embedding's.
    awaited = set(
        tasks["wait_event"][~np.isin(kinds, ["PartialArgmax", "ResetSentinels", "Sample"])]
    ) - {_C.NONE}
    assert len(awaited) == 1 + 4 * (2 + 4)
    assert tasks["wait_count"][kinds == "Attention"].max() <= 16 // 2 + 1


def test_only_the_polled_buffers_grow_with_depth(graph):
    deeper = trace_causal_lm(make_model("qwen3", num_hidden_layers=5))
    sizes = [
        compile_program(g, 16, True, Tuning()).count("workspace_bytes") for g in (graph, deeper)
    ]
    qkv, attention, gated, residuals, remainders = 512, 256, 512, 2 * 256, 2 * 256
    columns = qkv + attention + gated + residuals + remainders
    assert sizes[1] - sizes[0] == columns * 4 * _C.MAX_ROWS


@pytest.mark.parametrize("split", [False, True])
def test_an_event_goes_uncounted_only_if_its_waiters_poll(graph, split):
    program = compile_program(graph, 16, split, Tuning())
    tasks = program.sections.tasks[program.sections.tasks["wait_event"] != _C.NONE]
    counted = tasks["wait_event"] < program.count("counted_events")
    assert set(kinds_of(program, tasks[~counted])) == {"Linear", "Attention", "Norm"}
    assert set(kinds_of(program, tasks[counted])) - {"Merge"} == {
        "PartialArgmax",
        "Sample",
        "ResetSentinels",
    }


def test_the_reset_waits_for_every_sm():
    program = compile_program(trace_causal_lm(make_model(vocab_size=24)), 16, False, Tuning())
    *_, tasks, starts, signals = program.sections
    kinds = kinds_of(program, tasks)
    (event,) = set(tasks["wait_event"][kinds == "ResetSentinels"])
    for queue in np.split(np.arange(len(tasks)), starts[1:-1]):
        last = tasks[queue[~np.isin(kinds[queue], ["ResetSentinels", "Sample"])][-1]]
        assert event in signals[last["first_signal"] :][: last["signal_count"]]


def test_compilation_is_deterministic(graph):
    assert compile_program(graph, 16, True, Tuning()) == compile_program(graph, 16, True, Tuning())
