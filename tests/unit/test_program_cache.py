"""A restart takes its programs from disk, and never those of another graph."""

from dataclasses import replace

import pytest
import torch
from models import make_model

from vllm_mpk.compiler import compile_programs
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.runtime import program_cache
from vllm_mpk.targets import SM80, SM90


def graph_of(**options):
    return trace_causal_lm(make_model("qwen3", **{"num_hidden_layers": 1, **options}))


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """Returns whether the compiler had to run. Either way, the programs must be its own."""
    monkeypatch.setenv("MPK_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(program_cache, "FEWEST_NODES", 0)

    def compiles(graph, sms=4, tuning=None, target=SM90):
        calls, arguments = [], (graph, sms, tuning or Tuning(), target)
        fresh = compile_programs(*arguments)
        found = program_cache.stored_or_compiled(lambda *x: calls.append(x) or fresh, *arguments)
        assert found == fresh
        return bool(calls)

    return compiles


def test_another_trace_with_other_weights_finds_the_programs(compiles):
    assert compiles(graph_of())
    again = graph_of()
    for weight in again.weights.values():
        weight.zero_()
    assert not compiles(again)


def test_whatever_changes_a_program_changes_its_key(compiles, monkeypatch):
    assert compiles(graph := graph_of())
    for options in ({"rms_norm_eps": 0.5}, {"dtype": torch.bfloat16}, {"intermediate_size": 256}):
        assert compiles(graph_of(**options))
    assert compiles(replace(graph, max_rows=8)) and compiles(graph.for_prefill(8))
    assert compiles(graph, sms=5) and compiles(graph, target=SM80)
    assert compiles(graph, tuning=Tuning(polled=False)) and not compiles(graph)
    monkeypatch.setattr(program_cache, "_sources", lambda: b"another release")
    assert compiles(graph)


def test_a_damaged_file_or_an_unwritable_folder_costs_only_time(compiles, tmp_path, caplog):
    assert compiles(graph := graph_of())
    (path,) = tmp_path.glob("programs/*")
    path.write_bytes(path.read_bytes()[:-40])
    assert compiles(graph) and not compiles(graph)
    path.unlink()
    path.parent.rmdir()
    path.parent.touch()
    assert compiles(graph) and "A restart will compile" in caplog.text
