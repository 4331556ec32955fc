"""benchmarks/stress.py's kinds of launch, on the emulator and in small shapes."""

import importlib
from pathlib import Path

import pytest
import torch
from emulator import EmulatedExecutor, emulating

pytestmark = [pytest.mark.slow, pytest.mark.cpu]
SMALL = {"hidden_size": 128, "intermediate_size": 128, "vocab_size": 256, "head_dim": 64}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1}
SMALL |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


@pytest.fixture
def stress(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    script = importlib.import_module("stress")
    monkeypatch.setattr(script, "SIZES", script.SIZES | SMALL)
    monkeypatch.setattr("harness.stressed.BURSTS", (2,))
    monkeypatch.setattr("vllm_mpk.runtime.decoder.REFERENCE_SMS", 2)
    with emulating():
        yield script


@pytest.mark.parametrize("options", ["--mixed --wide", "--drafts 3 --experts"])
def test_smaller_batches_repeat_the_bits_of_the_largest_as_counters_wrap(
    stress, options, monkeypatch, capsys
):
    # The emulator has delays of its own, and builds a program's kernels from their source.
    monkeypatch.setattr(stress, "build_source", lambda source, target: None)
    monkeypatch.setattr(stress, "CudaExecutor", lambda program, *_: EmulatedExecutor(program))
    monkeypatch.setattr(stress, "JITTERS", {4: 1.0})
    monkeypatch.setattr(stress, "ITERATIONS_TO_WRAP", 1)
    stress.main([*options.split(), "--steps=4"], "cpu")
    assert "all bit-identical" in capsys.readouterr().out


def test_one_wrong_bit_fails_the_run(stress, monkeypatch):
    def run(launches, executor, launch, right=stress.Launches.run):
        results = right(launches, executor, launch).clone()
        results.view(torch.int16)[0, 0] ^= executor.iterations > 1
        return results

    monkeypatch.setattr(stress.Launches, "run", run)
    with pytest.raises(SystemExit, match="2 launches gave other results"):
        stress.main(["--mixed", "--no-delays", "--steps=2"], "cpu")
