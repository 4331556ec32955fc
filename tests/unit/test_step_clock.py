"""The clock of steps, on a timeline that a test scripts."""

import random
from types import SimpleNamespace

import pytest

from vllm_mpk.serving.step_clock import BUCKETS, PATHS, StepClock


@pytest.fixture
def engine():
    engine = SimpleNamespace(now=100.0)
    engine.clock = StepClock(lambda: engine.now)

    def launch(path, seconds):
        engine.now += seconds
        return engine.clock.launched(path, engine.now - seconds)

    def wait(on_ready, seconds):
        engine.now += seconds
        on_ready()

    engine.launch, engine.wait = launch, wait
    return engine


def test_a_slow_launch_is_not_charged_to_the_step_that_it_overlaps(engine):
    decode = engine.launch("megakernel", 0.001)
    prefill = engine.launch("prefill", 0.030)
    engine.wait(decode, 0.002)
    engine.wait(prefill, 0.010)
    engine.now += 60  # The engine is idle.
    engine.wait(engine.launch("stock", 0.001), 9)
    status = engine.clock.status()
    expected = {"megakernel": 0.003, "prefill": 0.040, "stock": 9.001}
    assert status["step_seconds"] == pytest.approx(expected)
    for path, seconds in expected.items():
        bucket = status["step_buckets"][path].index(1)
        assert BUCKETS[bucket - 1] < seconds <= BUCKETS[bucket]


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_the_times_add_up_to_the_time_for_which_a_step_was_in_flight(engine, depth):
    draw, started, in_flight = random.Random(depth), engine.now, []
    for _ in range(200):
        in_flight.append(engine.launch(draw.choice(PATHS), draw.random()))
        if len(in_flight) == depth:
            engine.wait(in_flight.pop(0), draw.random())
    for on_ready in in_flight:
        engine.wait(on_ready, draw.random())
    status = engine.clock.status()
    assert sum(status["steps"].values()) == 200
    assert sum(status["step_seconds"].values()) == pytest.approx(engine.now - started)
