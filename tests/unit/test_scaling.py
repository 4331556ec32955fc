"""The work and the memory of compiling grow only as the layers do. Nothing here is timed."""

import gc
import random
import sys
import tracemalloc
from pathlib import Path

import pytest
from harness.sharding import trace_shard
from models import make_model, make_other

import vllm_mpk
from vllm_mpk.compiler import compile_program, task_sets
from vllm_mpk.compiler.program import check_together
from vllm_mpk.compiler.task_sets import EMPTY, TaskSets
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.ir.graph import Rank

PACKAGE = str(Path(vllm_mpk.__file__).parent)
DEPTHS = 3, 6, 12
LINEAR = (
    1.07  # Layers do not line up with the blocks of a task set, so their costs differ a little.
)


def lines_run(function, *args):
    """Counts the lines of the package that a call runs, and each pass through a loop."""
    lines = 0

    def count(frame, event, arg):
        nonlocal lines
        lines += event == "line"
        return count

    previous = sys.gettrace()
    sys.settrace(lambda frame, *_: count if frame.f_code.co_filename.startswith(PACKAGE) else None)
    try:
        function(*args)
    finally:
        sys.settrace(previous)
    return lines


def peak_bytes(function, *args):
    gc.collect()  # This empties Python's free lists, whose objects would go uncounted.
    tracemalloc.start()
    try:
        function(*args)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def growth(costs):
    """Each depth is twice the last. This is 1 if the costs are linear, and 2 if quadratic."""
    shallow, middle, deep = costs
    return (deep - middle) / (middle - shallow) / 2


@pytest.fixture(scope="module")
def dense():
    return [trace_causal_lm(make_model("llama", num_hidden_layers=n)) for n in DEPTHS]


@pytest.fixture(scope="module")
def sharded_experts():
    models = (make_other("mixtral", num_hidden_layers=n, intermediate_size=64) for n in DEPTHS)
    return [trace_shard(model, Rank(0, 2), alone=True) for model in models]


@pytest.mark.parametrize("polled", [True, False])
@pytest.mark.parametrize("kind", ["dense", "sharded_experts"])
def test_compiling_and_verifying_take_linear_work(request, monkeypatch, kind, polled):
    monkeypatch.setattr(task_sets, "BLOCK_TASKS", 16)  # These small programs then span many blocks.

    def compile_and_join(graph):
        check_together([compile_program(graph, 8, True, Tuning(polled=polled))])

    graphs = request.getfixturevalue(kind)
    assert growth([lines_run(compile_and_join, graph) for graph in graphs]) < LINEAR


def test_compiling_and_verifying_take_linear_memory(dense):
    compile_program(dense[0], 132, True, Tuning())  # The first call fills caches.
    peaks = [peak_bytes(compile_program, graph, 132, True, Tuning()) for graph in dense]
    assert growth(peaks) < LINEAR


def test_reading_a_trace_with_in_place_updates_takes_linear_work():
    def work(layers):
        model = make_model("llama", num_hidden_layers=layers)
        for layer in model.model.layers:
            layer.mlp.register_forward_hook(lambda module, inputs, output: output.mul_(2))
        return lines_run(trace_causal_lm, model)

    assert growth([work(layers) for layers in (1, 2, 4)]) == 1


@pytest.mark.parametrize("block_tasks", [1, 7, 2048])
def test_task_sets_agree_with_pythons_sets(monkeypatch, block_tasks):
    monkeypatch.setattr(task_sets, "BLOCK_TASKS", block_tasks)
    draw, sets = random.Random(block_tasks), TaskSets()
    pairs = [(EMPTY, set())]
    for _ in range(400):
        (a, plain_a), (b, plain_b), (c, plain_c) = draw.choices(pairs[-30:], k=3)
        task, fresh = draw.randrange(60), draw.sample(range(60), draw.randrange(9))
        assert sets.is_subset(a, b) == (plain_a <= plain_b)
        for ours, plain in (
            (sets.of(fresh), set(fresh)),
            (sets.add(a, task), plain_a | {task}),
            (sets.union(a, b), plain_a | plain_b),
            (sets.union_all([a, b, c]), plain_a | plain_b | plain_c),
            (sets.difference(a, b), plain_a - plain_b),
        ):
            assert list(sets.members(ours)) == sorted(plain, reverse=True)
            assert ours == sets.of(plain)
            pairs.append((ours, plain))


@pytest.mark.parametrize("switch", [gc.enable, gc.disable])
def test_compiling_leaves_the_collector_as_it_was_and_little_for_it_to_free(dense, switch):
    gc.collect()
    switch()
    try:
        program = compile_program(dense[-1], 16, True, Tuning())
        assert gc.isenabled() == (switch is gc.enable)
        assert gc.collect() < program.count("tasks")
    finally:
        gc.enable()
