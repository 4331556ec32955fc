import os
from importlib.util import find_spec

import heap  # isort: skip (it speeds up the imports below)
import pytest
import torch

from vllm_mpk.engines.vllm.environment import use_cpu_if_no_gpu

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # test_commands.py covers separate processes
if find_spec("vllm"):
    use_cpu_if_no_gpu()


def pytest_configure():
    # This imports Triton, which must see the variables above.
    from harness.side_by_side import share_the_gpu

    share_the_gpu()


def pytest_collection_finish():
    heap.freeze()


def pytest_runtest_setup(item):
    has_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    if item.get_closest_marker("gpu") and not has_hopper:
        pytest.skip("needs an sm_90 GPU")


def pytest_runtest_teardown():
    torch.cuda.empty_cache()  # engines check how much is free


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on the reference executor in float32, and on the megakernel in bf16."""
    return request.param
