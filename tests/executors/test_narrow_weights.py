"""4-bit weights on both executors, against float32 arithmetic on the dequantised weights."""

import pytest
import torch
from models import BATCHES, ODD, make_model
from rig import Rig

from vllm_mpk.ir.fp4 import MXFP4, NVFP4
from vllm_mpk.ir.int4 import Int4, Machete
from vllm_mpk.measure.quantizing import matrices, quantize

# Machete takes these. Its K ends within a k-block, and within a warp's part of one.
MACHETE_SIZES = {"hidden_size": 1152, "intermediate_size": 1408, "vocab_size": 1024}


def each(*formats):
    return pytest.mark.parametrize("format", formats, ids=lambda x: getattr(x, "name", None))


def slow(format):
    return pytest.param(format, marks=pytest.mark.slow)


def with_uneven_groups(model):
    """Gives each 16 inputs of each output their own size and mean, so a misread scale shows."""
    generator = torch.Generator(model.device).manual_seed(1)
    for _, module, name in matrices(model):
        weight = getattr(module, name)
        *outputs, inputs = weight.shape
        draws = torch.rand(2, *outputs, -(-inputs // 16), generator=generator, device=model.device)
        sizes, means = draws.repeat_interleave(16, -1)[..., :inputs]
        weight += (means - 0.5) * weight.std()
        weight *= 1.5 * sizes**2 + 0.2
    return model


def batches(device):
    return BATCHES if device != "cpu" else BATCHES[1:2]


@each(Int4.of(32, True), slow(Int4.of(64, False)), slow(Int4.of(128, True)), slow(MXFP4), NVFP4)
def test_sizes_that_no_tile_divides_match(device, format):
    model = with_uneven_groups(make_model("llama", device, mlp_bias=True, **ODD))
    rig = Rig(quantize(model, lambda path: format))
    for pasts in batches(device):
        assert rig.worst_error(pasts, steps=1) <= 1


@each(Machete.of(128, False), slow(Machete.of(64, True)), slow(Machete.of(None, True)))
def test_machetes_layout_matches(device, format):
    model = with_uneven_groups(make_model("llama", device, mlp_bias=True, **MACHETE_SIZES))
    rig = Rig(quantize(model, lambda path: format))
    for pasts in batches(device):
        assert rig.worst_error(pasts, steps=1) <= 1
