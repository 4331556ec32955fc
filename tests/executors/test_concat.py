"""Different activations are joined side by side, on both executors."""

import pytest
import torch
from models import make_model
from rig import Rig
from torch import nn

from vllm_mpk import UnsupportedError
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.measure.timeline import operator_bodies

# Each gives 392 columns, from an MLP's input `x` and its output `y`.
JOINS = {
    "slices of two widths": lambda x, y: torch.cat([x[..., 8:144], y], -1),
    "arithmetic": lambda x, y: torch.cat([x.sigmoid(), y[..., :8], (x * y)[..., 128:]], -1),
    "a stack": lambda x, y: torch.stack([x, y], -2).flatten(-2)[..., :392],
}


class Joining(nn.Module):
    """Projects what `join` makes of an MLP's input and output."""

    def __init__(self, mlp, join):
        super().__init__()
        self.mlp, self.join = mlp, join
        values = torch.randn(256, 392, generator=torch.Generator().manual_seed(0)) / 20
        self.weight = nn.Parameter(values.bfloat16().to(mlp.up_proj.weight), requires_grad=False)

    def forward(self, x):
        return nn.functional.linear(self.join(x, self.mlp(x)), self.weight)


def joining(join, device="cpu"):
    model = make_model("llama", device, num_hidden_layers=1)
    model.model.layers[0].mlp = Joining(model.model.layers[0].mlp, join)
    return model


@pytest.mark.parametrize("join", JOINS.values(), ids=JOINS)
def test_a_join_matches(join, device):
    rig = Rig(joining(join, device))
    bodies = operator_bodies(rig.decoder.executors[0].program)
    assert [type(x).__name__ for x in bodies].count("Concat") == 1
    assert rig.worst_error([9, 30, 2]) <= 1


@pytest.mark.emulated
@pytest.mark.parametrize("polled", [True, False])
def test_a_full_batch_on_few_sms_matches(polled, device):
    """Each task then takes several rows, and each thread several vectors."""
    model = joining(lambda x, y: torch.cat([x, y[..., 8:]] * 5, -1)[..., -392:], device)
    rig = Rig(model, sms=3, tuning=Tuning(polled=polled))
    assert rig.worst_error(range(1, 33)) <= 1


@pytest.mark.parametrize(
    ("join", "cause"),
    [
        (lambda x, y: torch.cat([x[..., 4:140], y], -1), "whole runs of 8 columns"),
        (lambda x, y: torch.cat([*x[..., :136].split(8, -1), y], -1), "has 18 tensors"),
        (lambda x, y: torch.cat([x[..., :136].cos(), y], -1), r"cat of cos\(Normalize\)"),
        (lambda x, y: torch.stack([x, y], -1).flatten(-2)[..., :392], "unknown operator"),
    ],
)
def test_the_rest_is_declined_by_name(join, cause):
    with pytest.raises(UnsupportedError, match=cause):
        Rig(joining(join))
