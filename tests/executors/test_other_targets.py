"""The other targets' code, on Hopper and on the emulator, and the self-test that tries it."""

import functools

import pytest
import torch
from emulator import EmulatedExecutor, EmulatedKernel
from models import make_model, make_other
from rig import Rig

from vllm_mpk import UnsupportedError
from vllm_mpk.cli import selftest
from vllm_mpk.compiler import compile_program
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.ir.formats import FP8, FP8_ROWS, to_fp8
from vllm_mpk.measure.quantizing import quantize
from vllm_mpk.measure.selftest import Trial
from vllm_mpk.measure.specimens import SPECIMENS
from vllm_mpk.runtime.build import kernel_source
from vllm_mpk.targets import SM80
from vllm_mpk.targets.gpus import PRETEND

on_the_kernel = pytest.mark.parametrize(
    "device",
    [
        pytest.param("cuda", marks=pytest.mark.gpu),
        pytest.param("cpu:0", marks=[pytest.mark.cpu, pytest.mark.slow], id="emulator"),
    ],
    indirect=True,
)
# Of each four words, the first is narrowed, and the second is widened in both ways.
CONVERSIONS = """
#include "ptx/fp8.cuh"
extern "C" void convert(const mpk::Launch& launch) {
  for (mpk::u32 i = 0; i < launch.step.rows; ++i) {
    mpk::u32* own = launch.counters + 4 * i;
    const uint2 pairs = mpk::ptx::fp8_to_float16_pairs(own[1]);
    own[0] = mpk::ptx::narrow_to_fp8(__uint_as_float(own[0]));
    own[1] = __float_as_uint(mpk::ptx::widen_fp8(own[1]));
    own[2] = pairs.x, own[3] = pairs.y;
  }
}
"""


@functools.cache
def step_as(card, device):
    """Both experts take all 20 rows, so they and the projections have two m-blocks."""
    experts = {"num_experts": 2, "num_experts_per_tok": 2, "num_hidden_layers": 1}
    model = make_other("qwen3_moe", device, hidden_size=1056, **experts)
    quantize(model, lambda path: FP8_ROWS if "o_proj" in path else None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(PRETEND, card)
        rig = Rig(model, sms=3, tuning=Tuning(), kv_scales=torch.full((1, 2, 2), 0.02).to(device))
    outputs = rig.start([70, 3] * 10).step()
    assert rig.error(outputs) <= 1
    return outputs.logits, rig.cache.view(torch.uint8), rig.decoder.executors[0].program.target


@on_the_kernel
@pytest.mark.emulated
@pytest.mark.parametrize("card", ["a10", "rtx-5090"])
def test_another_targets_code_gives_hoppers_bits(device, card):
    *ours, target = step_as(card, device)
    *hoppers, _ = step_as("h100", device)
    assert target.max_ring_stages() == 3 and all(map(torch.equal, ours, hoppers))


@pytest.mark.cpu
@pytest.mark.slow
def test_fp8_converts_as_in_torch_without_instructions_for_it():
    """Every bfloat16 is tried, with both of its neighbours. Those include all ties."""
    floats = (torch.arange(1 << 16)[:, None] << 16).add(torch.tensor([-1, 0, 1])).flatten().int()
    codes = (torch.arange(len(floats))[:, None] * torch.tensor([1, 3, 5, 7])).to(torch.uint8)
    data = torch.stack([floats, *[codes.view(torch.int32)[:, 0]] * 3], 1)

    graph = trace_causal_lm(make_model(dtype=torch.bfloat16, num_hidden_layers=1))
    executor = EmulatedExecutor(compile_program(graph, 1, False, Tuning(), SM80))
    executor._launch["counters"], executor._launch["step"]["rows"] = data.data_ptr(), len(data)
    source = kernel_source(executor.program, 8) + CONVERSIONS
    EmulatedKernel(source, "convert", executor).launch(1, 1)

    same = functools.partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=True)
    values = codes.view(FP8).float()
    same(data[:, 0].to(torch.uint8).view(FP8).float(), to_fp8(floats.view(torch.float32)).float())
    same(data[:, 1].view(torch.float32), values[:, 0])
    same(data[:, 2:].view(torch.float16).float(), values)


@on_the_kernel
@pytest.mark.emulated
def test_the_self_test_passes_the_kernel_and_fails_a_wrong_or_unsteady_one(device, monkeypatch):
    trial, device = Trial(SPECIMENS[-1]), torch.empty(0, device=device).device
    decoder = trial.compile(device, sms=2)
    assert trial.run(decoder, 1).has_passed

    (head,) = (x for name, x in decoder.graph.weights.items() if "embed_tokens" in name)
    burst = decoder.burst
    monkeypatch.setattr(decoder, "burst", lambda *args: (head.mul_(1.01), burst(*args))[1])
    unsteady = trial.run(decoder, 1)
    assert unsteady.varying == 1 and unsteady.error < 0.05 and not unsteady.has_passed

    monkeypatch.undo()
    head[:16].neg_()
    wrong = trial.run(decoder, 1)
    assert wrong.error > 0.05 and not wrong.varying and not wrong.has_passed


@pytest.mark.gpu
def test_the_self_tests_report_has_the_card_and_each_result(monkeypatch, capsys):
    monkeypatch.setattr(selftest, "SPECIMENS", SPECIMENS[-1:])
    assert selftest.selftest() == 0
    report = capsys.readouterr().out
    assert torch.cuda.get_device_name() in report and "% of the floor" in report
    assert "| short convolution | passed |" in report and "The self-test passed" in report


def test_the_self_test_reports_a_kernel_that_cannot_be_built(monkeypatch, capsys):
    def refuse(trial, device):
        raise UnsupportedError("the megakernel uses local memory:\nptxas info")

    monkeypatch.setattr(Trial, "compile", refuse)
    monkeypatch.setattr(selftest, "SPECIMENS", SPECIMENS[-1:])
    assert not selftest.run_trials(torch.device("cpu"))
    assert "| FAILED: the megakernel uses local memory: |" in capsys.readouterr().out
