"""A round's program keeps its forward passes apart, and the verifier rejects one that does not."""

import numpy as np
import pytest
from models import make_model
from programs import edited, kinds_of, without_wait
from speculating import make_drafter, trace_round
from state_rig import make_hybrid

from vllm_mpk.compiler import compile_program
from vllm_mpk.compiler.inspection import operator_bodies
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.ops.attention import Attention
from vllm_mpk.ops.delta_net import DeltaNet


@pytest.fixture(scope="module")
def program():
    graph = trace_round(make_model("qwen3"), make_drafter("cpu"), "autoregressive", 2)
    return compile_program(graph, 4, False, Tuning())


def operators_of(program, kind):
    return [op for op, body in enumerate(operator_bodies(program)) if type(body).__name__ == kind]


def test_each_forward_pass_has_its_own_tokens_and_angles(program):
    for kind in ("Embedding", "Rotary"):
        assert [program.forwards[op] for op in operators_of(program, kind)] == [0, 1, 2]


@pytest.mark.parametrize("kind", ["Accept", "Draft"])
def test_a_boundary_must_wait_for_its_pass(program, kind):
    task = np.flatnonzero(kinds_of(program, program.sections.tasks) == kind)[0]
    with pytest.raises(
        ValueError, match=r"race: (the next forward pass may start|task .* may read)"
    ):
        without_wait(program, task)


def test_a_task_may_not_cross_a_boundary(program):
    def embed_before_accepting(sections):
        task = np.flatnonzero(kinds_of(program, sections.tasks) == "Accept")[0]
        sections.tasks[[task, task + 1]] = sections.tasks[[task + 1, task]]

    with pytest.raises(ValueError, match="would find another forward pass's rows"):
        edited(program, embed_before_accepting)


def test_only_other_forward_passes_may_share_a_kv_cache(program):
    slot = Attention(heads=1, group_size=1, head_size=64, scale=1.0).operands.index("key_cache")
    first, second, *drafters = operators_of(program, "Attention")
    assert len(set(program.sections.operators["operands"]["external"][drafters, slot])) == 1

    def share(sections):
        operands = sections.operators["operands"]
        operands[second, slot] = operands[first, slot]

    with pytest.raises(ValueError, match="two operators share a KV cache"):
        edited(program, share)


def test_an_iteration_may_advance_each_state_only_once(program, monkeypatch):
    graph = trace_round(make_hybrid("qwen3_5_text", "cpu"), make_drafter("cpu"), "ngram", 2)
    hybrid, slot = compile_program(graph, 4, False, Tuning()), DeltaNet.operands.index("state")
    first, second = operators_of(hybrid, "DeltaNet")

    def share(sections):
        operands = sections.operators["operands"]
        operands[second, slot] = operands[first, slot]

    with pytest.raises(ValueError, match="two operators share a KV cache or a state"):
        edited(hybrid, share)
    monkeypatch.setattr(
        Attention, "keeps_state", True
    )  # The drafter attends in each of its passes.
    with pytest.raises(ValueError, match="a drafter's forward pass would advance recurrent state"):
        edited(program, lambda sections: None)
