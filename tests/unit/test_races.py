"""Routing by measured times, on a simulated engine that overlaps two steps as vLLM's does."""

import random
from collections import Counter, deque

import pytest

from vllm_mpk.engines.vllm.settings import Settings
from vllm_mpk.serving.path_choice import Batch, Report, choose_route
from vllm_mpk.serving.path_timing import Races


def cost(fixed, per_row, per_position):
    return lambda batch: fixed + per_row * batch.rows + per_position * batch.positions


STOCK = cost(6.3, 0.02, 5e-5)
KERNELS = {
    "always faster": cost(2.4, 0.03, 5e-5),
    "always slower": cost(7.5, 0.03, 6e-5),
    "slower on long contexts": cost(5.0, 0.03, 7e-5),
    "slower on large batches": cost(5.0, 0.2, 5e-5),
}


def decoding(rows, context, steps):
    return [Batch(rows, rows, context + i, rows * (context + i)) for i in range(steps)]


def traffic(seed, steps):
    """Requests come and go. Each arrival makes a mixed step."""
    draw, contexts = random.Random(seed), [100]
    for _ in range(steps):
        contexts = [context + 1 for context in contexts if draw.random() > 1 / 300] or [100]
        if arrived := len(contexts) < 16 and draw.random() < 1 / 40:
            contexts.append(int(2 ** draw.uniform(7, 15)))
        yield Batch(len(contexts), len(contexts) - arrived, max(contexts), sum(contexts))


def simulate(batches, kernel, disturb=lambda step, time: time):
    """The time taken over that of the best choice at every step, and the steps by reason."""
    races, in_flight, reasons = Races(), deque(), Counter()
    now = taken = best = 0
    for step, batch in enumerate(batches):
        in_flight.append(choose_route(batch, Report(), races.times(batch), Settings(), True))
        if len(in_flight) < 2:
            continue
        route = in_flight.popleft()
        time = (STOCK if route.fallback else kernel)(route.batch)
        races.observe(route, 1, now := now + disturb(step, time))
        reasons[route.fallback] += 1
        if route.had_choice:
            taken, best = taken + time, best + min(STOCK(route.batch), kernel(route.batch))
    return taken / best, reasons


def jitter(seed):
    draw = random.Random(seed)
    return lambda _, time: time * draw.gauss(1, 0.01) + 20 * (draw.random() < 0.02)


@pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)
@pytest.mark.parametrize(
    ("rows", "context"), [(1, 128), (1, 32768), (8, 4096), (16, 128), (16, 16384)]
)
def test_a_steady_batch_is_within_two_percent_of_the_faster_path(kernel, rows, context):
    slowdown, _ = simulate(decoding(rows, context, 1024), kernel, jitter(rows))
    assert slowdown < 1.02


@pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)
def test_changing_traffic_is_within_two_percent_of_the_faster_path(kernel):
    slowdown, _ = simulate(traffic(0, 20_000), kernel, jitter(0))
    assert slowdown < 1.02


def test_a_clear_win_needs_one_trial():
    batches = decoding(1, 39, 2000) + decoding(8, 39, 500) + decoding(16, 1000, 500)
    _, reasons = simulate(batches, KERNELS["always faster"])
    assert reasons.keys() == {None, "trial"} and reasons["trial"] <= 8


def test_a_loss_to_a_busy_host_is_soon_undone():
    _, reasons = simulate(
        decoding(1, 39, 400), KERNELS["always faster"], lambda step, time: time + 10 * (step < 8)
    )
    assert 0 < reasons["slower"] <= 40
