"""Programs that could deadlock or race are rejected, and none can crash the verifier."""

import dataclasses
import random
import subprocess
from pathlib import Path

import numpy as np
import pytest
from models import make_model
from programs import edited, kinds_of, without_wait

from vllm_mpk import _C
from vllm_mpk.compiler import compile_program
from vllm_mpk.compiler.inspection import operator_bodies
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.ir.formats import FP8_BLOCKS
from vllm_mpk.ir.fp4 import NVFP4
from vllm_mpk.ir.int4 import Machete
from vllm_mpk.measure.quantizing import quantize
from vllm_mpk.ops.linear import Linear

TESTS = Path(__file__).parent
FUZZ_ROUNDS = 20000


@pytest.fixture(scope="module")
def graph():
    return trace_causal_lm(make_model("qwen3"))


@pytest.fixture(scope="module")
def program(graph):
    return compile_program(graph, 8, True, Tuning())


def swap_first_tasks(sections):
    sections.tasks[[0, 1]] = sections.tasks[[1, 0]]


def raise_a_count(sections):
    sections.tasks["wait_count"][1] += 1


def lower_a_count(sections):
    sections.tasks["wait_count"][2] -= 1


def drop_a_signal(sections):
    sections.tasks["signal_count"][0] = 0


def wait_for_no_event(sections):
    sections.tasks["wait_event"][1] = sections.header["events"][0]


def reverse_the_signals(sections):
    task = sections.tasks[sections.tasks["signal_count"].argmax()]
    signals = sections.signals[task["first_signal"] :][: task["signal_count"]]
    signals[:] = signals[::-1].copy()


def leave_a_pool(sections):
    sections.tasks["pool"][np.flatnonzero(sections.tasks["pool"] == 0)[0]] = _C.NONE


def repeat_a_part(sections):
    sections.tasks["tile"]["part"][sections.tasks["pool"] == 0] = 0


def claim_from_no_pool(sections):
    sections.tasks["pool"][0] = sections.header["pools"][0]


def overrun_the_workspace(sections):
    sections.buffers["offset"][0] = sections.header["workspace_bytes"][0]


@pytest.mark.parametrize(
    ("edit", "flaw"),
    [
        (swap_first_tasks, "deadlock: task 0 on SM 0 waits forever"),
        (raise_a_count, "could deadlock"),
        (lower_a_count, "could deadlock"),
        (drop_a_signal, "could deadlock"),
        (wait_for_no_event, "names no event"),
        (reverse_the_signals, "out of order"),
        (leave_a_pool, "each part of one tile once"),
        (repeat_a_part, "each part of one tile once"),
        (claim_from_no_pool, "names no pool"),
        (overrun_the_workspace, "outside the workspace"),
    ],
)
def test_the_verifier_names_the_flaw(graph, edit, flaw):
    with pytest.raises(ValueError, match=flaw):
        edited(compile_program(graph, 4, False, Tuning()), edit)


def test_the_verifier_rejects_every_truncation(graph):
    code = compile_program(graph, 2, False, Tuning()).code
    for size in range(len(code)):
        with pytest.raises(ValueError, match="truncated"):
            _C.verify(code[:size])


def first_of(program, kind):
    return np.flatnonzero(kinds_of(program, program.sections.tasks) == kind)[0]


def output_of(program, kind, nth=0):
    tasks = program.sections.tasks
    task = np.unique(tasks[kinds_of(program, tasks) == kind][["op", "body"]])[nth]
    slot = program.variants[task["body"]].body.operands.index("output")
    return program.sections.operators["operands"]["buffer"][task["op"], slot]


def count_only_the_end(program, sections):
    """Event numbers are turned round, so that the merge's waits are no longer counted."""
    events, shift = program.count("events"), program.count("end_event")
    waits = sections.tasks["wait_event"]
    waits[waits != _C.NONE] = (waits[waits != _C.NONE] + events - shift) % events
    sections.signals[:] = (sections.signals + events - shift) % events
    for task in sections.tasks:
        sections.signals[task["first_signal"] :][: task["signal_count"]].sort()
    sections.header["end_event"], sections.header["counted_events"] = 0, 1


def reset_at_once(program, sections):
    task = first_of(program, "ResetSentinels")
    sections.tasks["wait_event"][task], sections.tasks["wait_count"][task] = _C.NONE, 0


def reset_too_little(program, sections):
    sections.tasks["tile"]["end"][first_of(program, "ResetSentinels")] -= 8


def leave_a_polled_buffer_out(program, sections):
    sections.buffers["offset"][1] = program.count("workspace_bytes")
    sections.header["workspace_bytes"] *= 2


def reuse_a_polled_buffer(program, sections):
    offsets = sections.buffers["offset"]
    offsets[output_of(program, "Merge", 1)] = offsets[output_of(program, "Merge", 0)]


def reuse_the_logits(program, sections):
    offsets = sections.buffers["offset"]
    offsets[output_of(program, "PartialArgmax")] = offsets[program.logits.buffer]


def reuse_a_result(program, sections):
    offsets = sections.buffers["offset"]
    offsets[output_of(program, "PartialArgmax")] = offsets[program.hidden.buffer]


def end_the_iteration_early(program, sections):
    sections.header["end_event"] -= 1


def overlap_two_tiles(program, sections):
    sections.tasks["tile"]["end"][first_of(program, "Linear")] += 8


def leave_a_gap(program, sections):
    sections.tasks["tile"]["begin"][first_of(program, "Linear")] += 4


def reach_outside(program, sections):
    sections.tasks["tile"]["end"][first_of(program, "Embedding")] += 8


def skip_some_rows(program, sections):
    sections.tasks["tile"]["part"][first_of(program, "Merge")] ^= 1


def run_another_body(program, sections):
    sections.tasks["body"][first_of(program, "Linear")] = 0


def swap_two_pools(program, sections):
    tasks = sections.tasks
    first, *_, last = np.flatnonzero(
        (tasks["pool"] != _C.NONE) & (tasks["tile"]["begin"] == 0) & (tasks["tile"]["part"] == 1)
    )
    tasks["pool"][[first, last]] = tasks["pool"][[last, first]]


def drop_the_pools(program, sections):
    sections.tasks["pool"] = _C.NONE


def read_deeper(program, sections):
    sections.tasks["arguments"]["size"][first_of(program, "Linear")] *= 2


def take_a_norm_from_a_buffer(program, sections):
    operands = sections.operators["operands"][sections.tasks["op"][first_of(program, "Linear")]]
    slots = Linear(8, 8, 8).operands
    operands[slots.index("norm")] = operands[slots.index("output")]


def share_a_kv_cache(program, sections):
    externals = sections.operators["operands"]["external"]
    externals[externals == program.externals.index("1:keys")] = program.externals.index("0:keys")


@pytest.mark.parametrize(
    ("edit", "flaw"),
    [
        (swap_two_pools, "no pool of its own"),
        (drop_the_pools, "no pool of its own"),
        (read_deeper, "does not declare"),
        (take_a_norm_from_a_buffer, "does not declare"),
        (share_a_kv_cache, "share a KV cache"),
        (count_only_the_end, "may read its partials before"),
        (reset_at_once, "may overwrite memory before task"),
        (reset_too_little, "buffer 0 is never written"),
        (leave_a_polled_buffer_out, "may read its input before"),
        (reuse_a_polled_buffer, "race: task .* may read"),
        (reuse_the_logits, "may overwrite memory before"),
        (reuse_a_result, "may overwrite memory before the caller"),
        (end_the_iteration_early, "the next iteration may start before task"),
        (overlap_two_tiles, "written twice"),
        (leave_a_gap, "never written"),
        (reach_outside, "outside its output"),
        (skip_some_rows, "lacks or repeats a part"),
        (run_another_body, "does not have its body's operands"),
    ],
)
def test_the_verifier_names_the_race(program, edit, flaw):
    with pytest.raises(ValueError, match=flaw):
        edited(program, lambda sections: edit(program, sections))


@pytest.mark.parametrize("polled", [True, False])
def test_no_operator_can_do_without_its_wait(graph, polled):
    """Unless it is one task, behind another on its SM that waits for the same."""
    program = compile_program(graph, 8, True, Tuning(polled=polled))
    tasks = program.sections.tasks
    waiting = (tasks["wait_event"] != _C.NONE) & (kinds_of(program, tasks) != "Norm")
    for operator in np.unique(tasks["op"][waiting]):
        with pytest.raises(ValueError, match="race"):
            for task in np.flatnonzero(waiting & (tasks["op"] == operator)):
                without_wait(program, task)


def test_memory_is_reused_behind_polls_only_if_all_rows_were_awaited(program, monkeypatch):
    first, second = (output_of(program, "Attention", layer) for layer in (0, 1))
    assert first != second and len(set(program.sections.buffers["offset"][[first, second]])) == 1
    monkeypatch.setattr(Linear, "awaits_all_rows", ())
    with pytest.raises(ValueError, match="may overwrite memory"):
        dataclasses.replace(program)


def test_a_mutated_program_raises_nothing_but_its_flaw(program):
    draw, flaws = random.Random(0), []
    for _ in range(600):
        words = np.frombuffer(program.code, np.uint32).copy()
        at = draw.randrange(len(words))
        word = int(words[at])
        words[at] = draw.choice([0, word + 1, word - 1, draw.randrange(64), _C.NONE]) % 2**32
        try:
            dataclasses.replace(program, code=words.tobytes())
        except ValueError as error:
            flaws.append(str(error))
    assert len(flaws) > 200 and all(flaw.startswith("invalid program: ") for flaw in flaws)


@pytest.mark.slow
def test_the_decoder_survives_fuzzing_under_sanitizers(program, tmp_path):
    (seed := tmp_path / "program").write_bytes(program.code)
    flags = ["-std=c++17", "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    sources = [f"-I{TESTS.parents[1] / 'csrc'}", TESTS / "fuzz.cpp", "-D_GLIBCXX_ASSERTIONS"]
    subprocess.run(["c++", *flags, *sources, "-o", tmp_path / "fuzz"], check=True)
    fuzz = [tmp_path / "fuzz", seed, "1", str(FUZZ_ROUNDS)]
    rejected = subprocess.check_output(fuzz, env={})  # nothing may be preloaded before ASan
    assert FUZZ_ROUNDS / 2 < int(rejected) < FUZZ_ROUNDS


@pytest.mark.parametrize(
    ("format", "operand"),
    [
        (FP8_BLOCKS, "weight"),
        (FP8_BLOCKS, "up_scales"),
        (NVFP4, "up_weight"),
        (Machete.of(128, True), "up_zeros"),
    ],
)
def test_a_task_cannot_reach_past_its_weights_or_their_scales(format, operand):
    model = quantize(
        make_model(num_hidden_layers=1), lambda path: format if "mlp" in path else None
    )
    program = compile_program(trace_causal_lm(model), 8, False, Tuning())

    def drop_a_row(sections):
        gated = [getattr(body, "gated", False) for body in operator_bodies(program)]
        slot = operator_bodies(program)[gated.index(True)].operands.index(operand)
        sections.operators["operands"]["size"][gated, slot] -= 1

    with pytest.raises(ValueError, match="outside its weights or their scales"):
        edited(program, drop_a_row)
