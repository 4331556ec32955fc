"""`generate` follows a model that changes after `compile`, or names what it cannot follow."""

from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from models import make_model
from torch import nn
from transformers.models.llama import modeling_llama

import vllm_mpk
from vllm_mpk import UnsupportedError
from vllm_mpk.engines.pytorch.watch import Watch

IDS = torch.tensor([[5, 17, 90, 33, 201, 64, 8]])
FACTOR = 1.0  # A hook below reads it.


def small(family="llama", **options):
    return make_model(family, num_hidden_layers=1, **options)


def tokens(generator, **options):
    return generator.generate(IDS, max_new_tokens=4, eos_token_id=None, **options).tolist()


def mlp_of(model):
    return model.model.layers[0].mlp


class Lora(nn.Module):
    """Like PEFT's layer, it keeps its switch and its scale in plain attributes."""

    def __init__(self, base):
        super().__init__()
        torch.manual_seed(0)
        self.base, self.active, self.scaling = base, [], {"default": 8.0}
        self.a = nn.Linear(base.in_features, 32, bias=False)
        self.b = nn.Linear(32, base.out_features, bias=False)

    def forward(self, x):
        y = self.base(x)
        for name in self.active:
            y = y + self.b(self.a(x)) * self.scaling[name]
        return y


# Each case prepares a model for `compile`, yields, and then changes it.
CHANGES = {}


def change(case):
    CHANGES[case.__name__] = case


@change
def a_steering_hook(model, undo):
    yield
    vector = torch.linspace(-4, 4, 256)
    mlp_of(model).register_forward_hook(lambda module, args, y: y + vector)


@change
def a_steering_vector_in_place(model, undo):
    vector = torch.zeros(256)
    mlp_of(model).register_forward_hook(lambda module, args, y: y + vector)
    yield
    vector.data.copy_(torch.linspace(-4, 4, 256))


@change
def a_removed_hook(model, undo):
    hook = mlp_of(model).register_forward_pre_hook(lambda module, args: args[0] * 4)
    yield
    hook.remove()


@change
def a_global_hook(model, undo):
    yield
    target = mlp_of(model)
    undo.enter_context(
        nn.modules.module.register_module_forward_hook(
            lambda module, args, y: y * -3 if module is target else None
        )
    )


@change
def an_adapter_switched_on(model, undo):
    lora = mlp_of(model).down_proj = Lora(mlp_of(model).down_proj)
    yield
    lora.active.append("default")


@change
def a_new_submodule(model, undo):
    yield
    mlp_of(model).act_fn = nn.GELU("tanh")
    mlp_of(model).up_proj = nn.Sequential(mlp_of(model).up_proj, nn.Tanh())


@change
def a_transposed_view(model, undo):
    yield
    weight = model.model.layers[0].self_attn.o_proj.weight
    weight.data = weight.data.t()


@change
def a_weight_changed_under_its_copy(model, undo):
    weight = model.model.layers[0].self_attn.o_proj.weight
    weight.data = weight.data.t()
    yield
    weight.data.neg_()


@change
def a_config_value(model, undo):
    yield
    model.config.sliding_window = 2


@change
def training_mode(model, undo):
    mlp_of(model).register_forward_hook(lambda module, args, y: y * -3 if module.training else y)
    yield
    model.train()


@pytest.mark.parametrize("case", CHANGES.values(), ids=CHANGES)
def test_a_change_after_compile_is_followed(case):
    model = small("mistral")
    with ExitStack() as undo:
        next(steps := case(model, undo))
        decoder = vllm_mpk.compile(model)
        before = tokens(decoder)
        next(steps, None)
        assert tokens(decoder) == tokens(model) != before


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["a transposed view", "a steering hook"])
def test_the_megakernel_follows_too(case):
    model, exact = small(device="cuda"), small(device="cuda", dtype=torch.float32)
    decoder = vllm_mpk.compile(model)
    for each in (model, exact):
        if case == "a transposed view":
            weight = each.model.layers[0].self_attn.o_proj.weight
            weight.data = weight.data.t()
        else:
            vector = torch.linspace(-4, 4, 256).bfloat16().to("cuda", each.dtype)
            mlp_of(each).register_forward_hook(lambda module, args, y, v=vector: y + v)
    ids = decoder.generate(IDS.cuda(), max_new_tokens=18, eos_token_id=None)
    logits = exact(ids).logits[0, IDS.shape[1] - 1 : -1]
    chosen = logits.gather(1, ids[0, IDS.shape[1] :, None])[:, 0]
    assert ((logits.amax(1) - chosen) / logits.std(1)).max() <= 0.15


def test_the_program_is_kept_while_the_graph_is_the_same():
    model = small()
    decoder = vllm_mpk.compile(model)
    before, tasks = tokens(decoder), decoder.explain().tasks_run
    model.lm_head.weight = nn.Parameter(-model.lm_head.weight)
    model.note = "It changes no operator."
    assert tokens(decoder) == tokens(model) != before
    assert decoder.explain().tasks_run == 2 * tasks
    model.half()
    assert decoder.explain().tasks_run == 0
    assert decoder.generate(IDS, max_new_tokens=1).shape == (1, 8)


def test_a_change_that_cannot_be_compiled_is_named_and_can_be_undone():
    model = small()
    decoder = vllm_mpk.compile(model)
    with (
        mlp_of(model).register_forward_hook(lambda module, args, y: y.cumsum(-1)),
        pytest.raises(UnsupportedError, match=r"0\.mlp\._forward_hooks has changed.*cumsum"),
    ):
        tokens(decoder)
    assert tokens(decoder) == tokens(model)


def test_a_hook_that_only_records_sees_the_prompts_and_nothing_else():
    model, seen = small(), []
    mlp_of(model).register_forward_hook(lambda module, args, y: seen.append(y))
    ours = tokens(vllm_mpk.compile(model))
    assert [(type(y), y.shape[1]) for y in seen] == [(torch.Tensor, IDS.shape[1] - 1)]
    assert ours == tokens(model)


def after_five_calls():
    calls = 0

    def hook(module, args, y):
        nonlocal calls
        calls += 1
        return y * 2 if calls > 5 else y

    return hook


def fading():
    state = {"factor": 2.0}

    def hook(module, args, y):
        state["factor"] *= 0.9
        return y * state["factor"]

    return hook


def on_decode_steps_only():
    return lambda module, args, y: y * 2 if y.shape[1] == 1 else y


@pytest.mark.parametrize(
    ("make_hook", "cause"),
    [
        (after_five_calls, "counts in calls"),
        (fading, r"changes state\.factor"),
        (on_decode_steps_only, "its input's shape"),
    ],
)
def test_a_hook_that_differs_from_step_to_step_is_refused(make_hook, cause):
    model = small()
    mlp_of(model).register_forward_hook(make_hook())
    with pytest.raises(UnsupportedError, match=cause):
        vllm_mpk.compile(model)


def test_a_callback_may_change_the_model_only_for_a_nested_call():
    model, nested = small(), []
    lora = mlp_of(model).down_proj = Lora(mlp_of(model).down_proj)
    decoder = vllm_mpk.compile(model)

    def with_the_adapter(ids, scores):
        if not nested:
            lora.active = ["default"]
            nested.extend([tokens(decoder), tokens(model)])
            lora.active = []
        return scores

    assert tokens(decoder, logits_processor=[with_the_adapter]) == tokens(model)
    assert nested[0] == nested[1] != tokens(model)

    def switch_on(ids, scores):
        lora.active = ["default"]
        return scores

    with pytest.raises(UnsupportedError, match=r"down_proj\.active was changed in the middle"):
        tokens(decoder, logits_processor=[switch_on])


class Steering:
    shared = 1.0

    def __init__(self):
        self.settings, self.dataset = SimpleNamespace(factor=1.0), [1, 2]

    def __call__(self, module, args, y):
        return self.scaled(y)

    def scaled(self, y):
        return y * self.settings.factor * self.shared


@dataclass(slots=True)
class Slotted:
    factor: float = 1.0


def test_the_watch_names_each_kind_of_change_and_no_other(monkeypatch):
    model, steering, slotted = small(), Steering(), Slotted()
    closed_over, scalar, variable = 1.0, torch.ones(()), ContextVar("factor")
    mlp, norm = mlp_of(model), model.model.norm
    lora = mlp.down_proj = Lora(mlp.down_proj).eval()
    first = mlp.register_forward_hook(steering)
    mlp.register_forward_hook(
        lambda _, x, y: y * FACTOR * closed_over * scalar.item() * slotted.factor * variable.get(1)
    )

    def rebind():
        nonlocal closed_over
        closed_over = 2.0

    changes = {
        "closed_over": rebind,
        "FACTOR": lambda: monkeypatch.setitem(globals(), "FACTOR", 2.0),
        "scalar": lambda: scalar.data.fill_(2),
        "variable": lambda: variable.set(2),
        "slotted.factor": lambda: setattr(slotted, "factor", 2.0),
        ".settings.factor": lambda: setattr(steering.settings, "factor", 2.0),
        "Steering.shared": lambda: monkeypatch.setattr(Steering, "shared", 2.0),
        "down_proj.scaling.default": lambda: lora.scaling.update(default=2.0),
        "mlp._forward_hooks": lambda: mlp._forward_hooks.move_to_end(first.id),
        "norm.variance_epsilon": lambda: setattr(norm, "variance_epsilon", 0.5),
        "norm.weight": lambda: setattr(norm.weight, "data", norm.weight.data.view(torch.int32)),
        "norm.forward": lambda: setattr(norm, "forward", torch.neg),
        "norm.__class__": lambda: setattr(norm, "__class__", nn.Identity),
        "LlamaMLP.forward": lambda: monkeypatch.setattr(type(mlp), "forward", lambda self, x: x),
        "rotate_half": lambda: monkeypatch.setattr(modeling_llama, "rotate_half", torch.neg),
        "silu": lambda: monkeypatch.setattr(nn.functional, "silu", torch.neg),
    }
    watch = Watch(model)
    tokens(model)
    model.eval().lm_head.weight.neg_()
    model.generation_config.temperature = 0.5
    lora.scaling["default"] = float("8")
    steering.dataset.append(3)
    assert watch.changes() == []
    for path, make in changes.items():
        watch = Watch(model)
        make()
        assert [x.path[-len(path) :] for x in watch.changes()] == [path]
