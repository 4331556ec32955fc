"""The figures against vLLM's own, and the verdict on simulated rounds."""

from collections import Counter
from dataclasses import asdict, replace

import numpy as np
import pytest
from vllm.benchmarks.lib.endpoint_request_func import RequestFuncOutput
from vllm.benchmarks.serve import calculate_metrics

from vllm_mpk.ab.experiment import Round, Turn
from vllm_mpk.ab.load import Reply, poisson_arrivals
from vllm_mpk.ab.plan import QUICK, fitted
from vllm_mpk.ab.prompts import Prompt
from vllm_mpk.ab.report import gate, level
from vllm_mpk.ab.stats import figures, median_tpot, speedup

PROMPT = Prompt([1, 2, 3])


def test_the_figures_are_those_of_vllm_bench_serve():
    random = np.random.default_rng(0)
    replies, outputs = [Reply(PROMPT, error="failed")], [RequestFuncOutput(success=False)]
    for chunks in range(1, 30):
        ttft, *itl = gaps = random.uniform(0.01, 0.2, chunks)
        tokens = 1 + int(random.integers(1, 5, chunks - 1).sum())  # They come in bursts.
        replies.append(Reply(PROMPT, list(gaps.cumsum()), prompt_tokens=3, tokens=tokens))
        times = {"ttft": ttft, "itl": itl, "latency": gaps.sum()}
        outputs.append(RequestFuncOutput(success=True, prompt_len=3, output_tokens=tokens, **times))
    theirs = asdict(calculate_metrics([], outputs, 7.0, None, [99], {})[0])
    ours = figures(replies, 7.0)
    for name in ("ttft_ms", "tpot_ms", "itl_ms", "e2el_ms"):
        expected = {kind: theirs[f"{kind}_{name}"] for kind in ("mean", "median")}
        expected["p99"] = theirs[f"percentiles_{name}"][0][1]
        assert ours.pop(name) == pytest.approx(expected)
    theirs.update(input_tokens=theirs["total_input"], output_tokens=theirs["total_output"])
    assert ours == pytest.approx({name: theirs[name] for name in ours})


def test_tpot_counts_the_tokens_of_one_choice():
    three = Prompt("a", settings={"n": 3})
    assert median_tpot([Reply(three, [1.0, 3.0], tokens=3 * 11)]) == pytest.approx(0.2)


def simulated(truth, noise, rounds):
    ratios = truth * np.random.default_rng(1).lognormal(0, noise, (1000, rounds))
    return [speedup(list(run)) for run in ratios]


@pytest.mark.parametrize("rounds", [2, 4, 8])
def test_the_interval_covers_the_truth_95_times_in_100(rounds):
    covered = sum(gain.low < 1.2 < gain.high for gain in simulated(1.2, 0.05, rounds))
    assert 930 < covered < 970


@pytest.mark.parametrize(
    ("truth", "noise", "rounds", "verdict", "least"),
    [
        (1, 0.2, 4, "no difference", 930),  # This is a busy CPU.
        (1, 0.01, 8, "no difference", 985),
        (1.003, 0.0005, 8, "no difference", 1000),  # This is significant, but of no account.
        (1.02, 0.003, 8, "faster", 995),
        (1.25, 0.05, 4, "faster", 990),
        (0.9, 0.02, 8, "slower", 995),
    ],
)
def test_verdicts_in_a_thousand_runs(truth, noise, rounds, verdict, least):
    assert Counter(gain.verdict for gain in simulated(truth, noise, rounds))[verdict] >= least


def test_rounds_are_paired_so_that_drift_cancels():
    def turn(tpot, text):
        return Turn([Reply(PROMPT, [0.5, 0.5 + 10 * tpot], {0: text}, tokens=11)], 1.0, None)

    rounds = [
        Round(1, drift % 2, [turn(0.006 * drift, "a b c"), turn(0.004 * drift, "a b d")])
        for drift in (1, 2, 5, 10)
    ]
    entry = level("concurrency", rounds, redact=str)
    assert entry["speedup"] == pytest.approx(
        {"ratio": 1.5, "low": 1.5, "high": 1.5, "verdict": "faster"}
    )
    sample = {"prompt": "3 random tokens", "shared": "a b ", "endings": ["c", "d"]}
    assert entry["agreement"]["samples"][0] == sample


def test_arrivals_have_their_rate_and_exponential_gaps():
    arrivals = poisson_arrivals(4000, rate=50, seed=0)
    gaps = np.diff([*arrivals, 4000 / 50])
    assert arrivals[0] == 0 and gaps.min() > 0 and gaps.max() < 15 / 50
    assert np.mean(gaps > 1 / 50) == pytest.approx(np.exp(-1), abs=0.03)
    assert arrivals != poisson_arrivals(4000, rate=50, seed=1)


def test_outputs_without_text_are_not_counted_as_the_same():
    turn = Turn([Reply(PROMPT, [1, 2], {0: text}, tokens=2) for text in ("", "a")], 1.0, None)
    agreement = level("concurrency", [Round(1, 0, [turn, turn])], redact=str)["agreement"]
    assert (agreement["identical"], agreement["compared"]) == (1, 1)


def test_the_gate_needs_the_whole_interval_at_every_concurrency():
    levels = [{"concurrency": 1, "speedup": {"ratio": 1.3, "low": 1.2}}]
    plan = {"axis": "concurrency", "concurrency": [1]}
    report = {"plan": plan, "levels": levels, "problems": []}
    assert gate(report, 1.2)["passed"] and not gate(report, 1.25)["passed"]
    assert not gate({**report, "plan": {**plan, "concurrency": [1, 4]}}, 1.2)["passed"]


def test_quick_fills_its_time_on_a_slow_server_and_is_unchanged_on_a_fast_one():
    slow = fitted(QUICK, 100, first_token=2.0, later_token=1.0)
    assert 70 < (slow.rounds + 1) * (2.0 + slow.output_len - 1) < 100
    assert replace(slow, output_len=QUICK.output_len) == fitted(QUICK, 100, 0.1, 0.024) == QUICK
