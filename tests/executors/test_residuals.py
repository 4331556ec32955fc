"""Rounding errors of the residual stream must not add up over the layers."""

import pytest
import torch
from models import make_model, make_other, rms
from rig import SMALL_STEPS, Rig, rig_of

from vllm_mpk import compiler

DEEP = {"num_hidden_layers": 8, "hidden_size": 128, "intermediate_size": 128, "vocab_size": 256}
ADDED_BY = {  # Each model adds to the stream in another operator.
    "Linear": lambda *on: Rig(large_stream(make_model("llama", *on, **DEEP)), sms=2),
    "Norm": lambda *on: Rig(large_stream(make_other("olmo2", *on, **DEEP)), sms=2),
    "Experts": lambda *on: Rig(
        large_stream(make_other("mixtral", *on, num_local_experts=2, **DEEP)), sms=2
    ),
    "AllReduce": lambda *on: rig_of(
        large_stream(make_model("llama", *on, **DEEP)), 2, **SMALL_STEPS
    ),
}


def large_stream(model):
    """Each block then adds so little that its own errors vanish beside the stream's."""
    model.get_input_embeddings().weight.sign_().mul_(48)
    return model


def error_in_roundings(rig):
    """The stream is rounded once for the final norm, and that norm's output once more."""
    hidden = rig.start([3, 9, 5]).step().hidden
    exact = torch.stack([run.hidden[past] for run, past in zip(rig.exact, rig.pasts, strict=True)])
    return (rms(hidden - exact) / rms(exact.to(hidden.dtype) - exact)).mean().item()


@pytest.mark.parametrize("operator", ADDED_BY)
def test_sixteen_blocks_cost_no_more_precision_than_one(device, operator):
    assert error_in_roundings(ADDED_BY[operator](device, torch.bfloat16)) < 2


def test_without_the_remainders_they_would(monkeypatch):
    monkeypatch.setattr(compiler, "carry_remainders", lambda operators: operators)
    assert error_in_roundings(ADDED_BY["Linear"]("cpu", torch.bfloat16)) > 3
