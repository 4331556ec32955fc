"""Steps of up to 128 tokens, through real vLLM."""

import pytest
from bursts import assert_greedy_for, bursting, generate
from drafters import save_pair
from engines import inspect_models_in_this_process, prompts, running, save
from models import make_model
from speculation import assert_as_stock, assert_partly_accepted, in_rounds, speculating, verified

from vllm_mpk.engines.vllm import releases
from vllm_mpk.runtime.decoder import Decoder
from vllm_mpk.serving import path_timing
from vllm_mpk.targets.gpus import KNOWN

IS_OLD = releases.series() < releases.FIRST_WIDE
pytestmark = [pytest.mark.wide, pytest.mark.skipif(IS_OLD, reason="this vLLM takes no wide steps")]


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return save(make_model("qwen3", num_hidden_layers=1), tmp_path_factory.mktemp("qwen3"))


def ragged(count):
    return prompts(*(2 + row % 5 for row in range(count)))


class TestOneEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, checkpoint):
        with bursting(checkpoint, False, 2, wide=True, max_num_seqs=130) as engine:
            yield engine

    @pytest.mark.slow
    def test_128_requests_match_and_one_more_runs_on_stock(self, engine):
        assert engine.status()["program"]["max_tokens"] == 128
        with engine.counting() as counts:
            requests = generate(engine, ragged(128), max_tokens=2, temperature=0)
        assert counts == {"tokens": 128}
        assert_greedy_for(engine.path, requests[2::5])
        with engine.counting() as counts:
            generate(engine, ragged(129), max_tokens=2)
        assert counts == {"batch_size": 129}

    @pytest.mark.slow
    def test_bursts_go_on_as_a_wide_batch_dwindles(self, engine):
        each = [{"max_tokens": 3 + 2 * (row % 4 == 3)} for row in range(40)]
        before = engine.status()["bursts"].get(2, 0)
        with engine.counting() as counts:
            requests = generate(engine, ragged(40), each, temperature=0)
        assert counts == {"tokens": 100} and engine.status()["bursts"][2] == before + 2
        assert_greedy_for(engine.path, requests)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_ten_requests_with_three_drafts_fare_as_on_stock(tmp_path):
    pair = save_pair("eagle3", tmp_path)
    with speculating(pair.target, pair.config(3), wide=True, max_num_seqs=10) as engine:
        assert engine.status()["program"]["speculation"]["round"]["max_tokens"] == 40
        with engine.counting() as counts:
            verified(engine, ragged(10), max_tokens=2)
        assert counts.keys() == {"tokens"}
        assert_partly_accepted(assert_as_stock(engine, in_rounds, ragged(10), max_tokens=6))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_wide_batches_are_timed_and_routed(checkpoint, tmp_path, monkeypatch):
    """The widest batch is really timed. The times that decide are made up."""
    from vllm_mpk.engines.vllm.worker.timed_steps import TimedSteps

    time_shape = TimedSteps.time_shape

    def made_up(steps, rows, context):
        assert rows < 44 or time_shape(steps, rows, context).megakernel_ms > 0
        return path_timing.Timing(rows, context, megakernel_ms=rows, stock_ms=40.5)

    monkeypatch.setenv("MPK_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Decoder, "is_timed", True)
    monkeypatch.setattr(TimedSteps, "time_shape", made_up)
    monkeypatch.setattr(path_timing, "CONTEXTS", (8,))
    monkeypatch.setattr(path_timing, "BUDGET_SECONDS", 1e6)
    with bursting(checkpoint, False, force=False, wide=True, max_num_seqs=44) as engine:
        for rows, counted in ((40, "tokens"), (41, "slower")):
            with engine.counting() as counts:
                generate(engine, ragged(rows), max_tokens=2)
            assert counts == {counted: rows}


@pytest.mark.exhaustive
def test_a_prompt_of_100_tokens_runs_in_the_kernel(checkpoint):
    mpk = {"wide": True, "prefill": True}
    with running(checkpoint, mpk, max_model_len=256, max_num_seqs=4) as engine:
        requests = engine.generate(prompts(100), 2)
        assert engine.status()["prompt_tokens"] == 100 and engine.error(requests) <= 1


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("flags", "tokens"),
    [
        ("", 128),
        ("--quantization fp8", 64),
        ("--no-mpk-wide", 32),
        pytest.param("--tensor-parallel-size 2", 32, marks=pytest.mark.slow),
    ],
)
def test_check_gives_the_most_tokens_of_a_step(checkpoint, flags, tokens):
    from vllm_mpk.engines.vllm.offline.dry_run import dry_run

    inspect_models_in_this_process()
    arguments = f"{checkpoint} --dtype bfloat16 --max-num-seqs 256 {flags}"
    result = dry_run(arguments.split(), KNOWN["h100"])
    assert result.fallbacks["batch_size"] == f"it has more than {tokens} tokens"
    assert f"and more than {tokens} tokens in all" in result.fallbacks["mixed"]
