"""The kernel's waits on a GPU: each is bounded, and no delay changes a result."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from models import make_model
from rig import Rig
from trapping import run_apart

from vllm_mpk import UnsupportedError

DROPS = {
    "signal": 'executor.memory["counters"].view(torch.int32)[0] -= 1',
    # Word 4 starts the first operator's second binding, the embedding's output.
    "data": 'executor.memory["bindings"].view(torch.int64)[4] = elsewhere.data_ptr()',
}
DROPPED_DEPENDENCY = """
import torch
from models import make_model
from rig import Rig

rig = Rig(make_model(device="cuda")).start([5])
executor = rig.decoder.executors[0]
elsewhere = executor.workspace.clone()
{drop}
try:
    rig.step().logits.cpu()
except RuntimeError:
    print(rig.decoder.fault())
"""


@pytest.mark.gpu
@pytest.mark.traps
@pytest.mark.parametrize("drop", DROPS.values(), ids=DROPS)
def test_a_dropped_dependency_ends_in_a_named_time_out(drop):
    done = run_apart(DROPPED_DEPENDENCY.format(drop=drop))
    assert "The megakernel timed out: SM" in done.stdout, done.stderr
    assert "waited for event" in done.stdout


@pytest.mark.gpu
def test_more_blocks_than_can_be_resident_are_refused():
    sms = torch.cuda.get_device_properties(0).multi_processor_count
    with pytest.raises(UnsupportedError, match=f"{sms + 1} blocks cannot all be resident"):
        Rig(make_model(device="cuda"), sms + 1).start([5]).step()


@pytest.mark.gpu
def test_a_competing_stream_only_delays_a_step():
    rig = Rig(make_model(device="cuda")).start([5, 700])
    expected, matrix = rig.step().logits, torch.ones(8192, 8192, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(20):
            matrix @ matrix
    assert all(torch.equal(rig.step().logits, expected) for _ in range(50))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "flags", [[], ["--fp8"], ["--narrow"], ["--mixed"]], ids=["bf16", "FP8", "narrow", "mixed"]
)
def test_delayed_blocks_and_counters_that_wrap_change_no_bit(flags):
    stress = [sys.executable, Path(__file__).parents[2] / "benchmarks/stress.py", "--steps", "3000"]
    assert "3,000 steps, all bit-identical" in subprocess.check_output(stress + flags, text=True)
