import pytest
from h200_times import ROUTING

from vllm_mpk.serving.path_choice import Batch
from vllm_mpk.serving.path_timing import Timing
from vllm_mpk.serving.prefill_routing import PrefillRouting, prefill_shapes


def timings(ms):
    shapes = prefill_shapes(128, 5000)
    return [Timing(tokens, context, *ms(tokens, context)) for tokens, context in shapes]


def batch(*requests, **changes):
    """Each request is its tokens and its length. One with a single token is decoding."""
    fields = {
        "requests": len(requests),
        "decoding": sum(tokens == 1 for tokens, _ in requests),
        "tokens": sum(tokens for tokens, _ in requests),
        "total_length": sum(length for _, length in requests),
        "pairs": sum(tokens * length for tokens, length in requests if tokens > 1),
    }
    return Batch(**fields | changes)


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (batch((20, 20)), None),
        (batch((128, 500)), None),
        (batch((129, 129)), "prefill"),
        (batch((128, 2176)), "prefill"),
        (batch((20, 20_000)), None),
        (batch(*[(1, 1150)] * 20, (108, 300)), None),
        (batch(*[(1, 1150)] * 20, (44, 1024)), None),
        (batch(*[(1, 8000)] * 20, (44, 44)), "mixed"),
        (batch(*[(2, 4000)] * 40), "prefill"),
        (batch((1, 5), (1, 5), decoding=1), "mixed"),
        (batch((20, 20), has_lora=True), "prefill"),
        (batch((20, 20), unfit_prompt="media"), "media"),
    ],
)
def test_what_runs_on_stock(step, reason):
    assert ROUTING.stock_reason(step) == reason


def test_the_price_of_a_crowded_step_is_near_its_time():
    for tokens, context, ms, _ in ROUTING.crowded:
        priced = ROUTING.kernel_ms(tokens, 2, context, (tokens - 2) * context)
        assert priced == pytest.approx(ms, rel=0.04)


def test_a_step_that_the_pacer_wants_on_the_kernel_must_still_fit_it():
    steps = batch((128, 2176)), batch((129, 129)), batch((9, 9), unfit_prompt="media")
    assert [ROUTING.stock_reason(x, is_wanted=True) for x in steps] == [None, "prefill", "media"]


def test_the_kernel_takes_only_sizes_between_two_at_which_it_won():
    routing = PrefillRouting(128, timings(lambda tokens, _: (3 if tokens == 65 else 1, 2)))
    taken = [n for n in range(2, 129) if not routing.stock_reason(batch((n, 200)))]
    assert taken == [*range(2, 65), 128]


def test_what_was_not_timed_is_left_to_stock():
    routing = PrefillRouting(128, [x for x in timings(lambda *_: (1, 2)) if x.rows <= 32])
    steps = batch((32, 5000)), batch((32, 5001)), batch((33, 40)), batch((1, 9), (9, 9))
    assert [routing.stock_reason(x) for x in steps] == [None, "prefill", "prefill", "mixed"]


def test_without_timings_every_step_that_fits_is_taken():
    assert PrefillRouting(32).stock_reason(batch((1, 10**6), (31, 10**6))) is None
