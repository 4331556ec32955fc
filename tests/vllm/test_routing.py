"""A step's path is a fixed function of its shape, from times that are taken before serving."""

import pytest
from bursts import assert_greedy_for, bursting, generate, seen
from engines import ON_GPU, prompts, running, save
from models import make_model, make_other

from vllm_mpk import UnsupportedError
from vllm_mpk.runtime.decoder import Decoder
from vllm_mpk.serving import path_timing

LAST_WIN = 30  # Stock wins for a lone request that is longer than this, and for any two.


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return save(make_model("qwen3"), tmp_path_factory.mktemp("qwen3"))


@pytest.fixture
def timed(tmp_path, monkeypatch):
    """The real steps run, and made-up times replace theirs. Lists the real times."""
    from vllm_mpk.engines.vllm.worker.timed_steps import TimedSteps

    time_shape, real = TimedSteps.time_shape, []

    def made_up(steps, rows, context):
        real.append(time_shape(steps, rows, context))
        return path_timing.Timing(rows, context, context if rows == 1 else 99, LAST_WIN + 0.5)

    monkeypatch.setenv("MPK_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(Decoder, "is_timed", True)
    monkeypatch.setattr(path_timing, "CONTEXTS", (8, 40))
    monkeypatch.setattr(path_timing, "BUDGET_SECONDS", 1e6)
    monkeypatch.setattr(TimedSteps, "time_shape", made_up)
    return real


def assert_routed(engine):
    """Returns what a client sees of a lone request, which crosses from one path to the other."""
    with engine.counting() as counts:
        lone = generate(engine, prompts(5), max_tokens=40, temperature=0)
    assert counts == {"tokens": LAST_WIN - 5, "slower": 44 - LAST_WIN}
    with engine.counting() as counts:
        pair = generate(engine, prompts(5, 5), max_tokens=4, temperature=0)
    assert counts == {"slower": 6}
    assert_greedy_for(engine.path, lone + pair)
    return seen(lone + generate(engine, prompts(5), max_tokens=40, seed=1))


@pytest.mark.every_release
@pytest.mark.parametrize(
    "overlapped", [pytest.param(False, marks=pytest.mark.slow), True], ids=["sync", "async"]
)
def test_a_lone_request_repeats_and_a_restart_decides_alike(checkpoint, overlapped, timed):
    with bursting(checkpoint, overlapped, force=False, max_num_seqs=2) as engine:
        routing = engine.status()["program"]["routing"]
        first = assert_routed(engine)
        assert first == assert_routed(engine) and max(engine.status()["bursts"]) == 7
    assert not routing["cached"] and len(routing["timings"]) == len(timed) == 4
    assert all(min(timing.megakernel_ms, timing.stock_ms) > 0 for timing in timed)
    with bursting(checkpoint, overlapped, force=False, max_num_seqs=2) as engine:
        again = engine.status()["program"]["routing"]
        assert first == assert_routed(engine)
    assert again["cached"] and again["timings"] == routing["timings"] and len(timed) == 4


def test_timing_leaves_no_trace_and_the_first_request_is_like_any_other(checkpoint, timed):
    with running(checkpoint, {"force": False}, max_num_seqs=1) as engine:
        status = engine.status()
        assert timed and not (status["tokens"] or status["launches"] or status["stock_steps"])
        assert status["tasks"] == {"static": 0, "dynamic": 0}
        generate(engine, prompts(5), max_tokens=4, seed=1)
        status = engine.status()
        assert status["tokens"] == 3 and sum(status["bursts"].values()) == status["launches"]


def test_a_forced_engine_times_nothing(checkpoint, timed):
    with running(checkpoint) as engine:
        assert "routing" not in engine.status()["program"] and not timed


@pytest.mark.skipif(ON_GPU, reason="in bf16, near ties between experts would decide it")
def test_a_mixtures_steps_are_routed_too(tmp_path, timed):
    path = save(make_other("qwen3_moe"), tmp_path / "model")
    with bursting(path, True, force=False, max_num_seqs=2) as engine:
        assert_routed(engine)


def test_batch_invariant_mode_is_declined(checkpoint, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with pytest.raises(UnsupportedError, match="batch invariance"), running(checkpoint):
        pass
