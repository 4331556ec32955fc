"""A restart takes its programs from disk, and never those of another graph."""

import os
import pickle
from dataclasses import replace

import pytest
import torch
from harness.sharding import trace_shard
from models import make_model

from vllm_mpk.compiler import compile_programs
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.ir.graph import Rank
from vllm_mpk.measure.specimens import SPECIMENS
from vllm_mpk.runtime import program_cache
from vllm_mpk.runtime.cache import write_sealed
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


@pytest.mark.parametrize("specimen", SPECIMENS, ids=lambda x: x.name)
def test_every_kind_of_program_comes_back(compiles, specimen):
    graph = replace(specimen.graph("meta"), max_rows=32, max_context=64, takes_wide_steps=True)
    assert compiles(graph, sms=2) and not compiles(graph, sms=2)


def test_a_ranks_programs_come_back(compiles):
    graph = trace_shard(make_model("qwen3", num_hidden_layers=1), Rank(1, 2))
    assert compiles(graph) and not compiles(graph)


class Calling:
    def __init__(self, *call):
        self._call = call

    def __reduce__(self):
        return self._call


@pytest.mark.parametrize("content", ["a library's call", "our own call", "no program"])
def test_a_file_can_run_no_code(compiles, content, tmp_path, caplog):
    assert compiles(graph := graph_of())
    (path,), made = tmp_path.glob("programs/*"), tmp_path / "made"
    contents = {
        "a library's call": Calling(os.mkdir, (str(made),)),
        "our own call": Calling(compile_programs, ()),
        "no program": [Tuning()],
    }
    write_sealed(path, pickle.dumps(contents[content]))
    assert compiles(graph) and not made.exists() and not compiles(graph)
    assert ("something else" if content == "no program" else "no part of a program") in caplog.text
