"""Tunings: every choice matches, the search finds gains, and stored files are checked."""

import itertools
import json
import math
import random
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch
from models import make_model, make_other
from rich.console import Console
from rig import Rig
from state_rig import make_hybrid

from vllm_mpk.cli.tune import tune_graph
from vllm_mpk.compiler import compile_program
from vllm_mpk.compiler.tuning import CHOICES, Tuning, untuned
from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.measure.autotune import RejectedError, Trials, search
from vllm_mpk.measure.case import Case
from vllm_mpk.measure.workload import random_model, traced
from vllm_mpk.ops.merge import Merge
from vllm_mpk.ops.sampling import Sampling
from vllm_mpk.runtime.build import kernel_source
from vllm_mpk.runtime.decoder import Decoder
from vllm_mpk.runtime.packing import PackedWeights
from vllm_mpk.runtime.tunings import load_tuning, store_tuning, tuning_path
from vllm_mpk.targets.gpus import KNOWN

TUNE = [sys.executable, "-m", "vllm_mpk", "tune"]
CHANGES = [{name: choice} for name, (_, *others) in CHOICES.items() for choice in others]
KERNEL_CHOICES = {"lookahead_stages", "poll_pause_ns", "ring_stages"}  # The reference ignores them.
TUNED = Tuning(min_span=128, polled=False)
FOR_STREAMS, FOR_CHAINS = Tuning(), Tuning(lookahead_stages=0, min_span=128)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MPK_CACHE_DIR", str(tmp_path))


@pytest.fixture(scope="module")
def graph():
    return trace_causal_lm(make_model(num_hidden_layers=1, dtype=torch.bfloat16))


def random_tuning(seed):
    draw = random.Random(seed)
    return Tuning(**{name: draw.choice(choices) for name, choices in CHOICES.items()})


@pytest.mark.parametrize("change", CHANGES, ids=str)
def test_each_choice_changes_the_program_or_its_kernel(graph, change):
    if "expert_prefetch" in change:
        graph = trace_causal_lm(make_other("mixtral", dtype=torch.bfloat16))
    tuned, plain = (compile_program(graph, 40, True, x) for x in (Tuning(**change), Tuning()))
    assert (tuned.code, kernel_source(tuned, 8)) != (plain.code, kernel_source(plain, 8))


@pytest.mark.parametrize(
    ("device", "change"),
    [
        *(("cpu", change) for change in CHANGES if not change.keys() & KERNEL_CHOICES),
        *(pytest.param("cuda", change, marks=pytest.mark.gpu) for change in CHANGES),
    ],
    ids=str,
)
def test_each_choice_matches(device, change):
    rig = Rig(make_model("qwen3", device), 40, tuning := Tuning(**change))
    assert rig.worst_error([tuning.split_from - 1, 5, 1100]) <= 1


@pytest.mark.parametrize("seed", range(6))
def test_choices_combine_and_burst(device, seed):
    tuning = random_tuning(seed)
    rig = Rig(make_model("qwen2", device), 3 + 7 * seed, tuning)
    pasts = [tuning.split_from - 2, 17]
    assert rig.worst_error(pasts, steps=3) <= 1
    burst = rig.start(pasts, steps=4).decoder.burst([Sampling(budget=4)] * 2, max(pasts) + 1)
    assert burst.counts.tolist() == [4, 4]
    assert torch.equal(burst.tokens[:, -1], burst.last.logits.argmax(-1))


@pytest.mark.parametrize(
    ("name", "expected"),
    [("qwen3-0.6b", FOR_CHAINS), ("qwen3-1.7b", FOR_STREAMS), ("llama-3.2-1b", FOR_STREAMS)],
)
def test_the_defaults_follow_what_bounds_a_layer(name, expected):
    folder = Path(__file__).parents[2] / "benchmarks" / "models" / name
    assert untuned(trace_causal_lm(random_model(str(folder), "meta"))) == expected


def test_the_defaults_follow_the_formats():
    folder = Path(__file__).parents[2] / "benchmarks" / "models" / "qwen3-8b-fp8-channel"
    graph = traced(random_model(str(folder), "meta", num_hidden_layers=2), "fp8")
    assert untuned(graph) == Tuning(tile_rows=16, min_span=512)
    plain = random_model(str(folder.with_name("qwen3-8b")), "meta", num_hidden_layers=2)
    assert untuned(PackedWeights().pack(traced(plain, "auto"))).lookahead_stages == 8


@pytest.mark.parametrize(
    ("name", "tile_rows", "lookaheads"),
    [
        ("qwen3-8b", 8, {"h100": 4, "h200": 0, "a100": 0, "b200": 0}),
        ("qwen3-8b-fp8-channel", 16, {"h100": 4, "h200": 0, "a100": 8, "a10": 0, "b200": 0}),
    ],
)
def test_the_prefetch_follows_the_card_and_the_weights(name, tile_rows, lookaheads):
    folder = Path(__file__).parents[2] / "benchmarks/models" / name
    graph = trace_causal_lm(random_model(str(folder), "meta", num_hidden_layers=2))
    for card, lookahead in lookaheads.items():
        expected = Tuning(lookahead_stages=lookahead, tile_rows=tile_rows)
        assert load_tuning(graph, KNOWN[card]) == expected, card


def test_narrow_experts_get_no_prefetch_from_fast_memory():
    def has_guess(name, gpu):
        folder = Path(__file__).parents[2] / "benchmarks/models" / name
        graph = trace_causal_lm(random_model(str(folder), "meta", num_hidden_layers=1))
        program = compile_program(graph, 4, False, untuned(graph, KNOWN[gpu]))
        return any("guess" in variant.operands for variant in program.variants)

    assert has_guess("qwen3-30b-a3b-fp8-block", "h100") and has_guess("qwen3-30b-a3b", "h200")
    assert not has_guess("qwen3-30b-a3b-fp8-block", "h200")


class TestSearch:
    def test_it_finds_gains_that_need_each_other(self):
        def time(tuning):
            unfused = not tuning.fused_norms
            return 1 - 0.01 * unfused + (-0.05 if unfused else 0.02) * (tuning.min_span == 128)

        attempts = list(search(time, Tuning(), Tuning()))
        assert [attempt.tuning for attempt in attempts if attempt.is_best] == [
            Tuning(fused_norms=False),
            Tuning(fused_norms=False, min_span=128),
        ]
        assert len({attempt.tuning for attempt in attempts}) == len(attempts)

    def test_noise_is_no_gain(self):
        attempts = list(search(lambda _: 0.999, Tuning(), Tuning()))
        assert len(attempts) == len(CHANGES) and not any(attempt.is_best for attempt in attempts)

    def test_a_rejected_candidate_never_wins(self):
        def time(tuning):
            if not tuning.polled:
                raise RejectedError("wrong")
            return 0.9 if tuning.min_span == 128 else 1

        first, *others = search(time, Tuning(), TUNED)
        assert first.tuning == TUNED and not first.is_best
        assert [x.tuning for x in others if x.is_best] == [Tuning(min_span=128)]


class TestTrials:
    @pytest.fixture
    def trials(self, graph):
        times = itertools.cycle([9, 1, 2, 1, 2, 4, 2, 9])  # each 9 was disturbed
        return Trials(graph, [Case.parse("1x700"), Case.parse("2x9")], lambda _: next(times))

    def test_recurrent_state_is_put_back_before_each_step_that_is_compared(self):
        graph = trace_causal_lm(make_hybrid("lfm2", "cpu"))
        trials = Trials(graph, [Case.parse("2x9")], lambda _: 1)
        assert trials.relative_time(Tuning(poll_pause_ns=100)) == 1

    @staticmethod
    def spoil_merges(monkeypatch, tuning, factors):
        """Only the candidate's: the untuned program has another `split_from`."""
        run = Merge.run

        def spoilt(self, tile, rows, tensors):
            run(self, tile, rows, tensors)
            if self.split_from == tuning.split_from:
                own = tensors["output"][tile.part :: tile.parts]
                own[:, self.writes(tile)["output"]] *= next(factors)

        monkeypatch.setattr(Merge, "run", spoilt)

    def test_a_right_candidate_gets_its_mean_time(self, trials):
        assert trials.relative_time(TUNED) == pytest.approx(1)
        assert list(trials.times[TUNED].values()) == [(2, 1), (2, 4)]

    @pytest.mark.parametrize("factor", [0, math.nan])
    def test_wrong_logits_are_rejected(self, trials, monkeypatch, factor):
        self.spoil_merges(monkeypatch, tuning := Tuning(split_from=256), itertools.repeat(factor))
        with pytest.raises(RejectedError, match=r"off by .* at 1 x 700"):
            trials.relative_time(tuning)

    def test_a_small_race_is_rejected(self, trials, monkeypatch):
        seldom = itertools.cycle([1] * 24 + [1.02])
        self.spoil_merges(monkeypatch, tuning := Tuning(split_from=256), seldom)
        with pytest.raises(RejectedError, match="vary from run to run"):
            trials.relative_time(tuning)

    def test_a_choice_that_cannot_round_differently_must_give_the_same_bits(
        self, trials, monkeypatch
    ):
        trials.relative_time(tuning := Tuning(split_from=256))
        self.spoil_merges(monkeypatch, tuning, itertools.repeat(1.02))
        with pytest.raises(RejectedError, match="rounds alike"):
            trials.relative_time(Tuning(split_from=256, ring_stages=9))


class TestStore:
    def test_a_decoder_takes_the_tuning_of_its_own_shapes(self, graph, caplog):
        store_tuning(graph, TUNED)
        assert Decoder(graph).tuning == TUNED
        for other in ({"num_hidden_layers": 2}, {"intermediate_size": 520}, {"vocab_size": 999}):
            model = make_model(**{"num_hidden_layers": 1, **other})
            assert load_tuning(trace_causal_lm(model)) == FOR_CHAINS
        assert "Ignoring" not in caplog.text

    def test_format_1_opens(self, graph):
        """As this format was first written. Later releases must keep this passing."""
        key = {"device": "cpu", "layers": 1, "heads": [4], "kv_heads": [2], "head_sizes": [64]}
        key |= {"depths": [256, 512], "hidden_size": 256, "vocabulary": 1000}
        tuning = {"poll_pause_ns": 100, "min_span": 128, "tile_rows": 32, "split_from": 640}
        tuning |= {"max_splits": 8, "ring_stages": 9, "fused_norms": False, "polled": False}
        path = tuning_path(graph).with_name("fae38e468526a7cd.json")
        path.parent.mkdir()
        path.write_text(json.dumps({"format": 1, "key": key, "tuning": tuning}))
        assert asdict(load_tuning(graph)).items() >= tuning.items()

    @pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
    def test_a_file_that_an_editor_saved_opens(self, graph, encoding):
        store_tuning(graph, TUNED)
        path = tuning_path(graph)
        path.write_text(path.read_text() + "\n", encoding, newline="\r\n")
        assert load_tuning(graph) == TUNED

    @pytest.mark.parametrize(
        ("old", "new", "cause"),
        [
            (b'"format": 1', b'"format": 2', "its format is 2"),
            (b'"cpu"', b'"NVIDIA H200, 132 SMs"', "another model or GPU"),
            (b'"ring_stages": 11', b'"ring_stages": 12', "ring_stages is 12"),
            (b'"polled": false', b'"polled": 0', "polled is 0"),
            (b'"polled"', b'"pulled"', "pulled"),
            (b'"tuning"', b'"other"', "does not hold"),
            (b"}\n}", b"", "Expecting"),
            (b"format", b"\xff", "can't decode"),
        ],
    )
    def test_a_damaged_or_foreign_file_is_ignored_and_kept(self, graph, caplog, old, new, cause):
        store_tuning(graph, TUNED)
        path = tuning_path(graph)
        path.write_bytes(content := path.read_bytes().replace(old, new))
        assert load_tuning(graph) == FOR_CHAINS and path.read_bytes() == content
        assert str(path) in caplog.text and cause in caplog.text


class TestCommand:
    @staticmethod
    def run(graph, seconds, ms):
        """Real trials on the reference executor, with a made-up time for each tuning."""
        trials = Trials(graph, [Case.parse("1x9")], lambda step: ms(step.func.__self__.tuning))
        console = Console(record=True, soft_wrap=True)
        tune_graph(graph, trials, seconds, console)
        return console.export_text()

    def test_the_winner_is_shown_and_stored(self, graph):
        output = self.run(graph, 600, lambda tuning: 2 - (tuning.min_span == 512))
        assert load_tuning(graph) == replace(FOR_CHAINS, min_span=512)
        assert "min_span=512: -50.0%" in output and f"in {tuning_path(graph)}" in output

    @pytest.mark.slow
    def test_a_mixtures_winner_is_stored_for_its_own_experts(self):
        graph, other = (trace_causal_lm(make_other("olmoe", num_experts=n)) for n in (8, 9))
        output = self.run(graph, 600, lambda tuning: 2 - (tuning.lookahead_stages == 8))
        assert "rejected" not in output and load_tuning(other) == FOR_CHAINS
        assert load_tuning(graph) == replace(FOR_CHAINS, lookahead_stages=8)

    def test_the_budget_ends_it_and_a_stored_tuning_must_win_again(self, graph):
        store_tuning(graph, TUNED)
        output = self.run(graph, 0, lambda tuning: 1 + (tuning == TUNED))
        assert output.count("%") == 1 and "would not fit the budget" in output
        assert load_tuning(graph) == FOR_CHAINS

    def test_an_interrupt_keeps_the_best_so_far(self, graph):
        def ms(tuning):
            if tuning.min_span != FOR_CHAINS.min_span:
                raise KeyboardInterrupt
            return 2 - (tuning.poll_pause_ns == 100)

        with pytest.raises(KeyboardInterrupt):
            self.run(graph, 600, ms)
        assert load_tuning(graph) == replace(FOR_CHAINS, poll_pause_ns=100)

    @pytest.mark.slow
    @pytest.mark.parametrize(
        ("arguments", "cause"),
        [("--cases 25x9+8x9", "32 rows"), ("--budget 0", "positive"), ("", "needs a GPU")],
    )
    def test_what_cannot_be_tuned_is_named(self, arguments, cause, monkeypatch):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        done = subprocess.run([*TUNE, "model", *arguments.split()], capture_output=True, text=True)
        assert done.returncode and cause in done.stderr and "Traceback" not in done.stderr

    @pytest.mark.gpu
    def test_it_runs_on_a_gpu(self, tmp_path):
        make_model().config.save_pretrained(tmp_path)
        output = subprocess.check_output([*TUNE, tmp_path, "--budget", "30"], text=True)
        assert "poll_pause_ns=100: " in output and "rejected" not in output
        assert tuning_path(trace_causal_lm(make_model(device="cuda"))).exists()
