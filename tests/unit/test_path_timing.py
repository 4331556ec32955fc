"""The table of both paths' times: what it says, how long it takes, and its file."""

import json
import random

import pytest

from vllm_mpk.serving import path_timing
from vllm_mpk.serving.path_timing import (
    PathTimings,
    Timing,
    load_timings,
    measure,
    shapes_to_time,
    store_timings,
)

KEY = {"model": "a"}
WIN, LOSS = (PathTimings([Timing(1, 256, ours, 2.0)]) for ours in (1.0, 3.0))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MPK_CACHE_DIR", str(tmp_path))
    return tmp_path


def simulated(rows, context):
    """The megakernel has less fixed cost, but more for each padded row and each cached token."""
    padded = next(size for size in (1, 2, 4, 8, 16, 24, 32) if size >= rows)
    tokens = rows * context
    return Timing(rows, context, 5 + 0.06 * padded + 5.0e-5 * tokens, 6.4 + 4.6e-5 * tokens)


def assert_within_two_percent(shapes, timing, fewest_rows):
    timings, seeded, on_stock = (
        measure(shapes, timing, lambda value: value, 1e6),
        random.Random(0),
        0,
    )
    for _ in range(2000):
        rows = seeded.randint(fewest_rows, max(shapes)[0])
        exact = timing(rows, int(min(2 ** seeded.uniform(3, 15), 400_000 / rows)))
        stock_wins = timings.stock_wins(rows, rows * exact.context)
        chosen = exact.stock_ms if stock_wins else exact.megakernel_ms
        assert chosen <= 1.02 * min(exact.stock_ms, exact.megakernel_ms)
        on_stock += stock_wins
    assert 200 < on_stock < 1800


def test_every_shape_is_within_two_percent_of_the_faster_path():
    assert_within_two_percent(shapes_to_time(256, 40_000, 400_000), simulated, 1)


@pytest.mark.parametrize("queries", [1, 4])
def test_wide_steps_are_within_two_percent_of_the_faster_path(queries):
    """Our GEMM's time rises at each multiple of 32 tokens, and stock's at each of 8."""

    def timing(rows, context):
        ours, stock = (-(-rows * queries // granule) * granule for granule in (32, 8))
        kv = rows * context
        return Timing(rows, context, 5 + 0.02 * ours + 5e-5 * kv, 6.4 + 0.008 * stock + 4.6e-5 * kv)

    shapes = shapes_to_time(256, 40_000, 400_000, max_tokens=128, queries=queries)
    assert max(rows for rows, _ in shapes) * queries == 128
    assert_within_two_percent(shapes, timing, 32 // queries + 1)


def test_wherever_the_budget_ends_no_shape_is_slower_than_stock():
    """The megakernel loses with 17 to 32 rows, and with long contexts."""

    def timing(rows, context):
        kv, is_hurt = rows * context, 16 < rows <= 32
        return Timing(rows, context, 5 + 2 * is_hurt + 6e-5 * kv, 6.4 + 4.6e-5 * kv)

    shapes, seeded = shapes_to_time(256, 130_000, 900_000, max_tokens=128), random.Random(0)
    for reached in range(1, len(shapes) + 1):
        timed = (timing(*shape) for shape in shapes[:reached])
        timings = PathTimings(timed, sizes=(rows for rows, _ in shapes))
        for _ in range(200):
            exact = timing(round(2 ** seeded.uniform(0, 7)), int(2 ** seeded.uniform(3, 17)))
            if not timings.stock_wins(exact.rows, exact.rows * exact.context):
                assert exact.megakernel_ms <= 1.02 * exact.stock_ms
        assert not timings.stock_wins(1, 100)
        assert timings.stock_wins(8, 8 * 8000) == (reached < shapes.index((8, 4096)) + 1)


def test_all_shapes_of_an_8b_model_fit_the_budget():
    """These are an H200's times, with a fifth more for the host's setting up."""
    shapes = shapes_to_time(1024, 40_000, 800_000, max_tokens=128)
    steps = 2 * (path_timing.WARM_UP_STEPS + path_timing.TIMED_STEPS) + 1
    total_ms = sum(steps * (5 + 0.025 * rows + 4e-5 * rows * context) for rows, context in shapes)
    assert 1.2e-3 * total_ms < 0.8 * path_timing.BUDGET_SECONDS


def test_only_shapes_that_can_occur_are_timed():
    shapes = shapes_to_time(max_rows=6, max_context=3000, capacity=9000)
    assert len(shapes) == len(set(shapes)) and {rows for rows, _ in shapes} == {1, 2, 4, 6}
    assert {(1, 3000), (6, 1500)} < set(shapes)
    assert all(context <= 3000 and rows * context <= 9000 for rows, context in shapes)


@pytest.mark.parametrize("step_ms", [1, 25, 120])
def test_timing_ends_within_its_budget(step_ms, monkeypatch):
    clock = [0.0]

    def time_shape(rows, context):
        clock[0] += 15e-3 * (step_ms + 5e-5 * rows * context)
        return Timing(rows, context, 1, 2)

    monkeypatch.setattr(path_timing.time, "monotonic", lambda: clock[0])
    shapes = shapes_to_time(256, 10**5, 10**6)
    timed = {timing[:2] for timing in measure(shapes, time_shape, lambda x: x, 15).timings}
    assert clock[0] <= 15 and {(1, 256), (32, 256), (8, 256)} < timed
    assert (timed == set(shapes)) == (step_ms == 1)


def test_a_slow_first_shape_does_not_end_the_timing(monkeypatch):
    clock = [0.0]

    def time_shape(rows, context):
        clock[0] += 0.1 if clock[0] else 6
        return Timing(rows, context, 1, 2)

    monkeypatch.setattr(path_timing.time, "monotonic", lambda: clock[0])
    shapes = shapes_to_time(256, 10**5, 10**6)
    assert len(measure(shapes, time_shape, lambda x: x, 15).timings) == len(shapes)


def test_timings_that_were_cut_short_are_used_but_not_kept(caplog):
    assert store_timings(KEY, WIN, shape_count=28) is WIN
    assert load_timings(KEY) is None and "too slow to keep" in caplog.text


def test_the_first_server_to_store_its_timings_decides_for_all():
    assert load_timings(KEY) is None
    assert store_timings(KEY, WIN, 1).timings == store_timings(KEY, LOSS, 1).timings == WIN.timings
    assert load_timings(KEY).timings == WIN.timings
    assert load_timings({"model": "b"}) is None


@pytest.mark.parametrize(
    "damage",
    [b"", b"\xff", b"[]", b'{"format": 1, "timings": [{"rows": 1}]}', b'{"format": 2}'],
)
def test_a_damaged_file_is_timed_again(damage, cache, caplog):
    store_timings(KEY, WIN, 1)
    (path,) = cache.glob("timings/*")
    assert json.loads(path.read_text())["format"] == 1
    path.write_bytes(damage)
    assert load_timings(KEY) is None and str(path) in caplog.text
    assert store_timings(KEY, LOSS, 1).timings == load_timings(KEY).timings == LOSS.timings


def test_a_cache_that_cannot_be_written_still_serves(cache, caplog):
    (cache / "timings").touch()
    assert store_timings(KEY, WIN, 1) is WIN and "A restart will time" in caplog.text
