"""Real engines with LoRA adapters, and their logits against transformers with merged weights."""

import copy
from typing import NamedTuple

import pytest
import torch
from engines import FEW, logits_of, prompts, save
from harness.adapters import PROJECTIONS, SCALE, write_adapter
from models import error_ratio
from vllm.lora.request import LoRARequest

from vllm_mpk.engines.vllm import releases

LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 16, "max_model_len": 64, **FEW}
ON = {"lora": True}
takes_adapters = pytest.mark.skipif(not releases.takes_adapters(), reason="on stock")


class Adapter(NamedTuple):
    request: LoRARequest | None
    merged: str  # This checkpoint has the adapter's products added to its weights.


def adapter_for(model, folder, number, rank=16, targets=PROJECTIONS):
    folder /= f"adapter-{number}"
    factors = write_adapter(model, folder, rank, seed=number, gain=0.5, targets=targets)
    merged = copy.deepcopy(model).float().requires_grad_(False)
    for name, a in factors.items():
        if name.endswith("lora_A.weight"):
            layer = name.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
            b = factors[name.replace("lora_A", "lora_B")]
            merged.get_submodule(layer).weight.add_(SCALE * b.float() @ a.float())
    return Adapter(LoRARequest(folder.name, number, str(folder)), save(merged, folder / "merged"))


def decode(engine, adapters, tokens=4, lengths=None):
    engine.llm.reset_prefix_cache()
    token_lists = prompts(*lengths or range(5, 5 + len(adapters)))
    with engine.counting() as counts:
        requests = engine.generate(token_lists, tokens, lora_request=[x.request for x in adapters])
    return requests, counts


def exact_logits(engine, request, adapter):
    engine.path = adapter.merged
    return next(engine.exact_logits([request]))


def error(engine, request, adapter, truth=None):
    """The result is at most 1 if the request's logits are those of `truth`, or of its adapter."""
    stock = None
    if engine.llm.model_config.dtype != torch.float32:
        # One token from a prompt is a prefill, so stock makes it.
        made = request.outputs[0].token_ids
        prefixes = [[*request.prompt_token_ids, *made[:end]] for end in range(len(made))]
        engine.llm.reset_prefix_cache()
        engine.enable(False)
        again = engine.generate(prefixes, 1, lora_request=(truth or adapter).request)
        engine.enable(True)
        stock = torch.cat([logits_of(x) for x in again])
    return error_ratio(logits_of(request), exact_logits(engine, request, truth or adapter), stock)


def assert_matches(engine, adapters, counts=None):
    requests, counted = decode(engine, adapters)
    assert counted == (counts or {"tokens": 3 * len(adapters)})
    assert max(error(engine, *pair) for pair in zip(requests, adapters, strict=True)) <= 1
    return requests
