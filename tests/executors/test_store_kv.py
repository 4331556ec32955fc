"""A store leaves the same bits in a KV cache as attention does, on both executors."""

import pytest
import torch
from cubins import decoder_on_demand
from rig import inputs_for
from storing import DRAFTS, HEADS, Layer

from vllm_mpk.frontend.trace import trace
from vllm_mpk.ir.graph import Rank
from vllm_mpk.ops.sampling import Sampling
from vllm_mpk.runtime.decoder import LayerCache

PASTS = [14, 0, 30, 5]


@pytest.mark.parametrize(
    ("head_size", "is_plain", "is_fp8"),
    [
        pytest.param(128, False, False, marks=pytest.mark.emulated),
        pytest.param(96, False, True, marks=pytest.mark.emulated),
        (64, True, False),
    ],
)
def test_a_store_writes_what_attention_writes(device, head_size, is_plain, is_fp8):
    torch.manual_seed(0)
    model = Layer(head_size, is_plain).to(
        device, torch.float32 if device == "cpu" else torch.bfloat16
    )
    graph = trace(model, model.forward, {}, Rank())
    if is_fp8:
        scales = tuple(torch.rand(2, HEADS).to(device) / 50 + 0.01)
        graph = graph.with_fp8_kv({"target": scales, "drafter": scales})

    # The drafter's blocks are the target's in reverse, and the last request is padding.
    table = torch.arange(12, dtype=torch.int, device=device).view(4, 3)
    shape, dtype = (2, 12, HEADS, 16, 2 * head_size), graph.kv_dtype("drafter")
    target, drafter = torch.zeros(shape, dtype=dtype, device=device)
    tokens = list(torch.randint(256, (4, DRAFTS + 1)))
    inputs = inputs_for(tokens, PASTS, table, 16)
    inputs.slots[-DRAFTS - 1 :] = -1
    caches = {
        "target": LayerCache(*target.chunk(2, -1), table),
        "drafter": LayerCache(*drafter.chunk(2, -1), 11 - table),
    }
    decoder = decoder_on_demand(graph)
    decoder.bind(caches, inputs)
    decoder.speculate([Sampling()] * 4, 1, 64, acceptance=[1.0] * DRAFTS)

    ours, attended = (
        x.float().transpose(1, 2).reshape(4, 48, -1) for x in (drafter.float().flip(0), target)
    )
    for request, past in enumerate(PASTS[:-1]):
        end = past + DRAFTS + 1  # The drafter's own pass writes from here on.
        assert torch.equal(ours[request, :end], attended[request, :end])
        assert ours[request, past:end].any(1).all()
    assert not ours[-1].any()
