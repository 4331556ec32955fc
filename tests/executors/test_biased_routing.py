"""Routing by biased scores and groups, against transformers' own router."""

import copy
from types import MethodType

import pytest
import torch
from cubins import decoder_on_demand
from models import make_biased_mixture
from rig import Rig

from vllm_mpk import UnsupportedError
from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.ir.specs import MoESpec
from vllm_mpk.ops.experts import choose_experts


def as_an_adapter_routes(router, x):
    spec = MoESpec(
        name="the router",
        top_k=router.top_k,
        scoring="sigmoid",
        renormalize=router.norm_topk_prob,
        score_bias=router.e_score_correction_bias,
        groups=router.num_group,
        top_groups=router.topk_group,
    )
    logits = torch.nn.functional.linear(x.flatten(0, -2), router.weight)
    return logits, *choose_experts(logits, spec)


def rig_with(device, experts, top_k, groups, top_groups, renormalize=True):
    sizes = {"num_experts": experts, "num_experts_per_tok": top_k, "moe_intermediate_size": 8}
    routing = {"n_group": groups, "topk_group": top_groups, "norm_topk_prob": renormalize}
    model = make_biased_mixture(device, routed_scaling_factor=1.0, **sizes, **routing)
    traced = copy.deepcopy(model)
    router = traced.model.layers[0].mlp.gate
    router.weight.data = router.weight.to(model.dtype)
    router.forward = MethodType(as_an_adapter_routes, router)
    return Rig(model, decoder=decoder_on_demand(trace_causal_lm(traced)))


@pytest.mark.parametrize(
    "routing", [(70, 3, 7, 2), (256, 8, 8, 4), (64, 2, 32, 3), (5, 2, 1, 1, False)], ids=str
)
def test_biased_and_grouped_routing_matches(device, routing):
    """In 16 bits, a row near a tie may take another expert."""
    rig = rig_with(device, *routing).start(range(3, 3 + (4 if device == "cpu" else 24)))
    outputs = rig.step()
    matches = torch.tensor([rig.error(outputs, [row]) <= 1 for row in range(len(rig.pasts))])
    print(f"{matches.sum()} of {len(matches)} rows match")
    assert matches.float().mean() >= (1 if rig.is_exact else 0.8)


@pytest.mark.parametrize("routing", [(9, 2, 2, 1), (8, 3, 4, 1), (66, 2, 33, 2)], ids=str)
def test_other_groups_are_declined_by_name(routing):
    with pytest.raises(UnsupportedError, match=f"from {routing[3]} of {routing[2]} groups"):
        rig_with("cpu", *routing)
