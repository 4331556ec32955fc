import pytest

from vllm_mpk.engines.vllm.settings import Settings
from vllm_mpk.serving.path_choice import Batch, Report, Times, choose_route


def burst(batch=None, report=None, cap=None, overlapped=True, times=(), force=False):
    usual = {"enabled": True, "can_sample": True, "token_seconds": 0.5e-3, "host_seconds": 1.3e-3}
    batch = Batch(**{"rows": 2, "decode_rows": 2, "longest": 50, "positions": 80, **(batch or {})})
    report, settings = Report(**{**usual, **(report or {})}), Settings(max_burst=cap, force=force)
    route = choose_route(batch, report, Times(*times), settings, overlapped)
    return route.fallback or route.burst


@pytest.mark.parametrize(("token_ms", "expected"), [(5.3, 1), (1.5, 2), (0.5, 4), (0.01, 16)])
def test_a_burst_is_just_long_enough_to_hide_the_host(token_ms, expected):
    assert burst(report={"token_seconds": token_ms / 1e3}) == expected


def test_sync_scheduling_takes_longer_bursts():
    assert burst(overlapped=False) == 11


def test_what_shortens_a_burst():
    assert burst(cap=3) == burst({"room": 3}) == 3
    assert (
        burst(cap=1) == burst({"could_admit": True}) == burst(report={"token_seconds": None}) == 1
    )


def test_the_reference_executor_bursts_at_a_given_cap():
    assert burst(report={"is_reference": True, "token_seconds": 1.0}, cap=7) == 7


@pytest.mark.parametrize(
    ("times", "expected"),
    [((0, 0), 4), ((2, 3), 4), ((2, 3, True), 4), ((2, 1, True), "trial"), ((2, 1), "slower")],
)
def test_the_faster_path_is_taken_unless_forced(times, expected):
    assert burst(times=times) == expected
    assert burst(times=times, force=True) == burst(report={"is_reference": True}, times=times) == 4


def test_what_leaves_sampling_to_the_engine():
    assert burst({"is_samplable": False}) == burst(report={"can_sample": False}) == 0
    assert burst(report={"enabled": False}) == 0


@pytest.mark.parametrize(
    ("batch", "reason"),
    [
        ({"decode_rows": 0}, "prefill"),
        ({"decode_rows": 1}, "mixed"),
        ({"rows": 33, "decode_rows": 33}, "batch_size"),
        ({"has_lora": True}, "lora"),
        ({"has_layerwise_connector": True}, "kv_connector"),
    ],
)
def test_what_runs_on_stock(batch, reason):
    assert burst(batch) == reason
