"""benchmarks/arrivals.py, with a tiny model on the CPU. Only its times need a GPU."""

import sys

import pytest
import results
import torch
from engines import save
from harness.memory import waves
from models import make_model

from vllm_mpk.engines.vllm import releases

if releases.series() < (0, 36):
    pytest.skip("the benchmark needs a latency target", allow_module_level=True)

import arrivals

pytestmark = pytest.mark.cpu


def test_compared_arms_start_together_and_fit_the_card(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["arrivals.py", "qwen3-8b"])
    args, _ = arrivals.parse()
    plan = arrivals.Plan(args)
    for free, sizes in {139 << 30: [4], 105 << 30: [2, 2], 78 << 30: [2, 2]}.items():
        planned = waves(arrivals.compared_arms(args, False), lambda _: plan.least_bytes, free)
        assert [len(wave) for wave in planned] == sizes
        assert [arm.name for arm in planned[0][:2]] == ["Stock", "Plugin"]
        positions = plan.kv_positions(free / sizes[0])
        assert positions > 80 * 1280 and sizes[0] * (positions * 147_456 + 21.8e9) < free


@pytest.mark.slow
def test_an_arm_is_held_loaded_and_recorded_though_another_fails(tmp_path, monkeypatch, capfd):
    model = save(make_model(dtype=torch.bfloat16, vocab_size=1024), tmp_path / "tiny")
    flags = "--arms target tuned --batched-tokens 0 --target 500 --rates 2 1 --seconds 1"
    flags += " --input-len 20 --output-len 3 --drain-seconds 100 --memory-gb 20"
    monkeypatch.setattr(sys, "argv", ["arrivals.py", model, *flags.split()])
    monkeypatch.setattr(arrivals, "WARM_UP", {"requests": 1, "output_len": 2})
    monkeypatch.setenv("MPK_RESULTS", str(tmp_path / "results.json"))
    with pytest.raises(SystemExit, match=r"above: Stock, 0 tokens a step$"):
        arrivals.main()

    assert capfd.readouterr().out.count("s more, alone") == 1
    (run,) = results.load(tmp_path / "results.json")
    assert (run.variant, run.counters["tokens"]) == ("Plugin, target 500 ms", 4 * 2)
    assert [(row["rate"], row["requests"]) for row in run.rows] == [(1, 2), (2, 2)]
    for row in run.rows:
        assert row["median_tpot_ms"] > 0 and row["megakernel_share"] == 1
        assert 20 <= row["peak_positions"] <= 2 * 23
