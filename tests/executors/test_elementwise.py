"""Arithmetic that no neighbour folds in runs as a task of its own, on both executors."""

from collections import Counter

import pytest
import torch
from models import make_model, make_other
from rig import SMALL_STEPS, Rig, rig_of
from torch.nn import functional

from vllm_mpk import UnsupportedError
from vllm_mpk.compiler import compile_program
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.measure.timeline import operator_bodies
from vllm_mpk.ops.elementwise import MAX_INPUTS
from vllm_mpk.runtime import build

MLP, LAYER = "model.layers.0.mlp", "model.layers.0"
# Each case is a module, and what a hook makes of its output `y`. `v` gives vectors of a width.
HOOKS = {
    "steering the residual stream": (LAYER, lambda y, v: y + 3 * v(256)),
    "a vector with leading axes": (MLP, lambda y, v: y - v(1, 1, 256)),
    "a float32 vector": (MLP, lambda y, v: (y * v(256, dtype=torch.float32)).to(y.dtype)),
    "a scalar tensor": (MLP, lambda y, v: y * v()),
    "a slice of a vector": (MLP, lambda y, v: y + v(512)[128:384]),
    "constants": (MLP, lambda y, v: (1 - y) / 2 + 0.5),
    "a negation": (MLP, lambda y, v: -y),
    "two soft caps": (MLP, lambda y, v: (2 * y).tanh().tanh()),
    "activations": (MLP, lambda y, v: functional.silu(y) + functional.gelu(y) * y.sigmoid()),
    "a gate on itself": (MLP, lambda y, v: functional.gelu(y, approximate="tanh") * y),
    "a division": (MLP, lambda y, v: y / (1 + y * y)),
    "a number for each token": (MLP, lambda y, v: y * y[..., 8:9].sigmoid()),
    "queries before RoPE": (f"{LAYER}.self_attn.q_proj", lambda y, v: y + v(256)),
    "a vector for each head": (
        f"{LAYER}.self_attn.v_proj",
        lambda y, v: (y.unflatten(-1, (2, 64)) * v(64)).flatten(-2),
    ),
    "the embedding": ("model.embed_tokens", lambda y, v: (y * v(dtype=torch.float32)).tanh()),
    "the logits": ("lm_head", lambda y, v: y + v(1000)),
    "the most operands": (LAYER, lambda y, v: sum((v(256, n=n) for n in range(MAX_INPUTS - 1)), y)),
}


class Vectors:
    """Gives seeded tensors that belong to no module, as a hook's closure holds them."""

    def __init__(self, model):
        self.made, self.device, self.dtype = {}, model.device, model.dtype

    def __call__(self, *shape, dtype=None, n=0):
        if (key := (shape, dtype, n)) not in self.made:
            values = torch.randn(shape, generator=torch.Generator().manual_seed(n)) / 2 + 0.3
            self.made[key] = values.to(self.device, dtype or self.dtype)
        return self.made[key]


def hooked(model, *cases):
    vectors = Vectors(model)
    for name, change in cases:
        module = model.get_submodule(name)
        module.register_forward_hook(lambda _, x, y, change=change: change(y, vectors))
    model(torch.zeros(1, 2, dtype=torch.long, device=model.device))  # This makes the vectors.
    return model, vectors


def count_bodies(program):
    return Counter(type(body).__name__ for body in operator_bodies(program))


@pytest.mark.parametrize("case", HOOKS.values(), ids=HOOKS)
def test_a_hook_matches(case, device):
    rig = Rig(hooked(make_model("llama", device), case)[0])
    assert count_bodies(rig.decoder.executors[0].program)["Elementwise"]
    assert rig.worst_error([9, 30, 2]) <= 1


@pytest.mark.parametrize("polled", [True, False])
def test_a_full_batch_with_odd_sizes_matches(polled, device):
    model = make_model("llama", device, hidden_act="gelu", intermediate_size=200, vocab_size=1001)
    model, _ = hooked(model, ("lm_head", lambda y, v: y + v(1001)))
    assert Rig(model, tuning=Tuning(polled=polled)).worst_error(range(1, 33), steps=1) <= 1


def test_a_captured_vector_is_read_in_place(device):
    model, vectors = hooked(make_model("llama", device), HOOKS["steering the residual stream"])
    rig = Rig(model).start([9])
    before = rig.step().logits
    vectors(256).neg_()
    assert not torch.equal(rig.step().logits, before)
    assert rig.worst_error([9]) <= 1


def test_a_mixture_and_its_shared_expert_may_be_hooked():
    model = make_other("qwen2_moe", num_hidden_layers=1)
    cases = [(f"{MLP}.shared_expert", lambda y, v: y + v(256)), HOOKS["constants"]]
    assert Rig(hooked(model, *cases)[0]).worst_error([9, 30]) <= 1


@pytest.mark.emulated
def test_a_rank_pushes_an_elementwise_piece_to_its_peers(device):
    model, _ = hooked(make_model("llama", device), (f"{MLP}.down_proj", lambda y, v: y * v(256)))
    rig = rig_of(model, ranks=2, **SMALL_STEPS)
    program = rig.decoder.ranks.decoders[0].executors[0].program
    assert any(x.pushes and type(x).__name__ == "Elementwise" for x in operator_bodies(program))
    assert rig.worst_error([9, 30]) <= 1


def test_steering_every_layer_costs_one_operator_a_layer():
    def bodies(model):
        return count_bodies(compile_program(trace_causal_lm(model), 8, True, Tuning()))

    model = make_model("qwen3", num_hidden_layers=4)
    plain = bodies(model)
    hooked(model, *((f"model.layers.{n}", lambda y, v, n=n: y + v(256, n=n)) for n in range(4)))
    assert bodies(model) == plain + Counter(Elementwise=4)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda y, v: sum((v(256, n=n) for n in range(MAX_INPUTS)), y), "has 16 tensors"),
        (lambda y, v: y * v(256, dtype=torch.bool), "outside the model.*has dtype torch.bool"),
        (lambda y, v: y + v(512)[::2], "unknown operator"),
    ],
)
def test_the_rest_is_declined_by_name(change, cause):
    with pytest.raises(UnsupportedError, match=cause):
        Rig(hooked(make_model("llama"), (LAYER, change))[0])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_kind_of_formula_compiles_without_spills(dtype):
    """Each hook is on a module of its own, so that each gets a body of its own."""
    model = make_model("llama", dtype=dtype, num_hidden_layers=len(HOOKS))
    cases = [(name.replace(".0", f".{n}"), x) for n, (name, x) in enumerate(HOOKS.values())]
    program = compile_program(trace_causal_lm(hooked(model, *cases)[0]), 132, True, Tuning())
    _, report = build.compile_to_fit(build.kernel_source(program, 32))
    assert "0 bytes stack frame, 0 bytes spill stores" in report and "warning" not in report
