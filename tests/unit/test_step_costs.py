"""The model of a step's time, and the chunks that it chooses, from given times."""

import random

import pytest
from h200_times import ROUTING, STOCK

from vllm_mpk.serving.chunk_sizer import FORGETTING, OUTLIERS, WINDOW, ChunkSizer
from vllm_mpk.serving.step_costs import MIN_CHUNK, Load, StepCosts, measure_costs

COSTS = StepCosts((16, 128, 256, 512), (6.0, 6.5, 10.0, 20.0), position_ms=1e-4, pair_ms=1e-6)


@pytest.mark.parametrize(
    ("load", "ms"),
    [
        (Load(1), 6),
        (Load(192), 8.25),
        (Load(512), 20),
        (Load(1024), 40),
        (Load(8, positions=10_000).with_chunk(start=10_000, tokens=248), 10 + 1 + 2.48),
    ],
)
def test_a_steps_time_is_interpolated_and_grows_with_context(load, ms):
    assert COSTS.ms(load) == pytest.approx(ms)


def test_measuring_finds_the_costs_and_stops_well_past_the_target():
    costs = measure_costs(12, 8192, 4000, lambda start, n: 4 + n / 32 + 2e-6 * start * n, 1e-4)
    assert costs.sizes[0] == MIN_CHUNK and costs.sizes[-2:] == (512, 768)
    assert costs.ms(Load().with_chunk(1000, 100)) == pytest.approx(4 + 100 / 32 + 0.2)


def test_measuring_for_a_target_out_of_reach_still_finds_what_is_nearly_free():
    costs = measure_costs(1, 8192, 4000, lambda start, n: COSTS.ms(Load(n)), 0)
    assert ChunkSizer(1, costs).fitting(Load(), 0, 1000, MIN_CHUNK) == 131


@pytest.mark.parametrize(("max_tokens", "context"), [(100, 4000), (4000, 100), (5, 5), (9, 1)])
def test_measuring_keeps_to_the_engines_limits_and_smooths_noise(max_tokens, context):
    def chunk_ms(start, tokens):
        assert 0 < tokens <= max_tokens and start >= 0 and start + tokens <= context
        return 5 - (start + tokens) / 1000

    costs = measure_costs(12, max_tokens, context, chunk_ms, position_ms=-1e-6)
    assert costs.sizes[-1] == min(max_tokens, context) and len(set(costs.times_ms)) == 1
    assert costs.position_ms == costs.pair_ms == 0


def test_a_chunk_is_the_longest_that_fits():
    draw = random.Random(0)
    for _ in range(200):
        target, start, wanted = draw.uniform(5, 30), draw.randrange(9000), draw.randrange(1, 900)
        load = Load(draw.randrange(64), draw.randrange(20_000))
        fits = [n for n in range(wanted + 1) if COSTS.ms(load.with_chunk(start, n)) <= target]
        assert ChunkSizer(target, COSTS).fitting(load, start, wanted, 0) == max(fits, default=0)


def test_a_target_out_of_reach_gets_the_tokens_that_are_nearly_free():
    assert ChunkSizer(1, COSTS).fitting(Load(), 0, 1000, MIN_CHUNK) == 131  # This takes 6.6 ms.


def test_the_correction_ignores_a_few_stalls_and_follows_a_lasting_change():
    sizer, load = ChunkSizer(12, COSTS), Load(256)
    for _ in range(OUTLIERS):
        sizer.observe(load, 1000)
    assert sizer.on_stock.factor == 1
    for ms in (20, 5):
        for _ in range(WINDOW):
            sizer.observe(load, ms)
        assert sizer.on_stock.factor == ms / 10


def chunk(sizer, kernel=ROUTING, **options):
    return sizer.fitting(Load(20, 23_000), 500, 1000, MIN_CHUNK, kernel, **options)


@pytest.mark.parametrize(("target", "on_kernel"), [(3, True), (12, True), (19, False)])
def test_stock_gets_chunks_only_where_the_target_has_room_for_its_jitter(target, on_kernel):
    sizer = ChunkSizer(target, STOCK)
    load = Load(20, 23_000).with_chunk(500, tokens := chunk(sizer))
    assert sizer.prefers_kernel(load, ROUTING) == on_kernel == (tokens <= 108)
    assert target < 12 or tokens == (108 if on_kernel else 492)


def test_without_the_kernel_a_chunk_does_not_shrink_where_that_buys_no_time():
    sizer = ChunkSizer(12, STOCK)
    for _ in range(WINDOW):
        sizer.observe(Load(200), 27)
    assert chunk(sizer, kernel=None) > 300


def test_each_path_has_its_own_correction_and_stocks_stalls_are_forgotten():
    sizer, load = ChunkSizer(19, STOCK), Load(20, 23_000).with_chunk(500, 108)
    for _ in range(OUTLIERS + 1):
        sizer.observe(Load(512), 60)
    assert chunk(sizer) == 108 and sizer.on_kernel.factor == 1
    for _ in range(WINDOW * FORGETTING):
        sizer.observe(load, 9, ROUTING)
    assert chunk(sizer) == 492 and 1 < sizer.on_kernel.factor < 1.2
