import pytest

from vllm_mpk.serving.path_choice import Batch, burst_on_one_path, stock_reason, wanted_burst
from vllm_mpk.serving.path_timing import PathTimings, Timing

# For two rows, stock wins once they have more than 100 tokens each.
CROSSING = PathTimings([Timing(2, 50, 1.0, 2.0), Timing(2, 150, 3.0, 2.0)])


def batch(**changes):
    return Batch(**{"requests": 2, "decoding": 2, "tokens": 2, "total_length": 80, **changes})


@pytest.mark.parametrize(
    ("token_seconds", "expected"), [(5.3e-3, 1), (1.5e-3, 2), (0.5e-3, 4), (1e-5, 16), (None, 1)]
)
def test_a_burst_is_just_long_enough_to_hide_the_host(token_seconds, expected):
    assert wanted_burst(1.3e-3, token_seconds, overlapped=True) == expected


def test_sync_scheduling_takes_longer_bursts():
    assert wanted_burst(1.3e-3, 0.5e-3, overlapped=False) == 11


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({}, None),
        ({"decoding": 0}, "prefill"),
        ({"decoding": 1}, "mixed"),
        ({"tokens": 3}, "mixed"),
        ({"requests": 33, "decoding": 33, "tokens": 33}, "batch_size"),
        ({"tokens": 32, "drafts": 30}, None),
        ({"tokens": 33, "drafts": 31}, "batch_size"),
        ({"decoding": 1, "tokens": 8, "drafts": 6}, "mixed"),
        ({"has_lora": True}, "lora"),
        ({"has_layerwise_connector": True}, "kv_connector"),
        ({"total_length": 200}, None),
        ({"total_length": 202}, "slower"),
    ],
)
def test_what_runs_on_stock(changes, reason):
    assert stock_reason(batch(**changes), CROSSING) == reason


def test_steps_with_adapters_have_their_own_timings():
    timings = PathTimings([Timing(2, 50, 2.0, 1.0)], CROSSING, adapted_rows=16)
    assert stock_reason(batch(), timings) == "slower"
    assert stock_reason(batch(has_lora=True), timings) is None
    assert stock_reason(batch(has_lora=True, total_length=202), timings) == "slower"
    assert burst_on_one_path(batch(has_lora=True, total_length=190), timings, 16) == 6
    assert (
        stock_reason(batch(has_lora=True, requests=17, decoding=17, tokens=17), timings) == "lora"
    )


@pytest.mark.parametrize("wanted", [1, 2, 7, 16])
def test_a_tokens_path_does_not_depend_on_the_bursts_length(wanted):
    length = 150
    while not stock_reason(shape := batch(total_length=length), CROSSING):
        length += 2 * burst_on_one_path(shape, CROSSING, wanted)
    assert length == 202
