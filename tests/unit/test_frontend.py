"""What the front end takes, and that it declines the rest by name."""

from collections import Counter

import pytest
import torch
from models import make_model, make_other
from rig import Rig
from transformers.models.llama import modeling_llama

from vllm_mpk import UnsupportedError
from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.runtime.decoder import Decoder


def compile_model(model):
    return Decoder(trace_causal_lm(model))


def test_the_graph_holds_the_models_own_operators_and_storage():
    model = make_model("qwen3")
    before = dict(model.named_parameters())
    graph = trace_causal_lm(model)
    assert Counter(type(node).__name__ for node in graph.nodes) == {
        "Embed": 1,
        "Angles": 1,
        "Normalize": 2 * 4 + 1,
        "Project": 2 * 7 + 1,
        "Rotate": 2 * 2,
        "Attend": 2,
        "Gated": 2,
        "Add": 2 * 2,
    }
    for name, weight in model.named_parameters():
        assert weight is before[name] and graph.weights[name].data_ptr() == weight.data_ptr()


def test_an_architecture_that_no_code_names_matches():
    assert Rig(make_model("gemma")).worst_error([9, 30]) <= 1


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("llama", {"hidden_act": "relu"}, "unknown operator: aten.relu"),
        ("llama", {"head_dim": 80}, "head size 80"),
        ("llama", {"head_dim": 384}, "head size 384"),
        ("llama", {"intermediate_size": 100}, "100 input features"),
        ("llama", {"dtype": torch.float64}, "float64"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "not causal"),
        ("cohere", {"bos_token_id": 1, "eos_token_id": 2}, "unknown operator"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "cannot be traced"),
    ],
)
def test_the_rest_is_declined_by_name(family, options, cause):
    with pytest.raises(UnsupportedError, match=cause):
        compile_model(make_model(family, **options))


@pytest.mark.parametrize(
    "lookalike",
    [
        lambda x: torch.cat([x[..., 32:], -x[..., :32]], -1),
        lambda x: torch.cat([-x[..., :32], x[..., 32:]], -1),
        lambda x: torch.cat([-x[..., 1::2], x[..., ::2]], -1),
    ],
    ids=["turned the other way", "halves not swapped", "interleaved"],
)
def test_arithmetic_that_only_looks_like_rope_is_declined(lookalike, monkeypatch):
    monkeypatch.setattr(modeling_llama, "rotate_half", lookalike)
    with pytest.raises(UnsupportedError, match="unknown operator"):
        compile_model(make_model("llama"))


@pytest.mark.parametrize(
    "lookalike",
    [
        lambda at: 1 + 0.3 * torch.log(1 + at / 20),
        lambda at: 1 + 0.3 * torch.log(2 + torch.floor(at / 20)),
        lambda at: 1 + 0.3 * torch.log(1 + torch.floor(at / 20.5)),
        lambda at: 1 + 0.3 * torch.log(1 + torch.floor(at[:, :1] / 20)),
    ],
    ids=["no floor", "another sum", "no whole period", "another token's position"],
)
def test_what_only_looks_like_a_scale_by_position_is_declined(lookalike, monkeypatch):
    name = "transformers.models.ministral3.modeling_ministral3.get_llama_4_attn_scale"
    monkeypatch.setattr(name, lambda at, *_: lookalike(at)[:, None, :, None])
    with pytest.raises(UnsupportedError, match="unknown operator"):
        compile_model(make_other("ministral3"))


@pytest.mark.parametrize(
    "tamper",
    [
        lambda y: y.view(1, -1, 2, 128).transpose(2, 3).reshape(y.shape),
        lambda y: torch.cat([y[:, 1:], y[:, :1]], 1),
        lambda y: torch.cat([-y[..., :8], y[..., 8:]], -1),
        lambda y: torch.add(y, y, alpha=2),
        lambda y: (y.view(-1).mul_(2), y)[1],
        lambda y: y * y[:, :1],
        lambda y: y * y.flip(-1),
        lambda y: y + y[..., :128].repeat(1, 1, 2),
        lambda y: y + y.cos(),
    ],
    ids=[
        "columns permuted",
        "tokens permuted",
        "partly negated",
        "scaled add",
        "scaled through a view",
        "times the first token",
        "times its reverse",
        "plus its first half",
        "an unknown function",
    ],
)
def test_no_detail_of_a_model_is_dropped(tamper):
    model = make_model("llama")
    model.model.layers[1].mlp.register_forward_hook(lambda module, args, output: tamper(output))
    with pytest.raises(UnsupportedError, match="unknown operator"):
        compile_model(model)


@pytest.mark.parametrize(
    "update",
    [
        lambda y, weight: (y.view(-1), y.mul_(2))[0].view(y.shape),
        lambda y, weight: (weight.mul_(2), y)[1],
    ],
    ids=["an earlier view is read again", "a weight is updated"],
)
def test_an_update_of_a_shared_tensor_is_declined(update):
    model = make_model("llama", num_hidden_layers=1)
    mlp = model.model.layers[0].mlp
    mlp.register_forward_hook(lambda module, args, y: update(y, model.model.norm.weight))
    with pytest.raises(UnsupportedError, match=r"aten\.mul_\.Tensor of a tensor that is shared"):
        trace_causal_lm(model)
