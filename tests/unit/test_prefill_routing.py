import pytest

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
        "pairs": sum(tokens * length for tokens, length in requests),
    }
    return Batch(**fields | changes)


# A lone prompt loses past 2,000 positions, and beside others past 1,000.
ROUTING = PrefillRouting(128, timings(lambda _, x: (x, 2000)), timings(lambda _, x: (x, 1000)))


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (batch((20, 20)), None),
        (batch((128, 1990)), None),
        (batch((129, 129)), "prefill"),
        (batch((20, 2010)), "prefill"),
        (batch((1, 900), (20, 900)), None),
        (batch((1, 2500), (20, 20)), "mixed"),
        (batch((1, 5), (20, 1100)), "mixed"),
        (batch((1, 5), (1, 5), decoding=1), "mixed"),
        (batch((20, 20), has_lora=True), "prefill"),
        (batch((20, 20), unfit_prompt="media"), "media"),
    ],
)
def test_what_runs_on_stock(step, reason):
    assert ROUTING.stock_reason(step) == reason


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
