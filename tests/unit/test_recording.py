"""A trace leaves the model, its hooks' variables and other threads as they were."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from models import make_model, make_other
from torch import nn
from transformers import AttentionInterface

from vllm_mpk import UnsupportedError
from vllm_mpk.frontend.transformers import trace_causal_lm

IDS = torch.tensor([[5, 17, 90, 33]])


def kinds(graph):
    return Counter(type(node).__name__ for node in graph.nodes)


def test_another_thread_runs_the_model_in_the_middle_of_a_trace():
    model, call, seen = make_model(), nn.Module.__call__, []
    expected, config = model(IDS).logits, dict(vars(model.config))

    def look():
        is_untouched = nn.Module.__call__ is call and vars(model.config) == config
        seen.append((is_untouched, torch.equal(model(IDS).logits, expected)))

    class Pause(nn.Module):
        def forward(self, x):
            if type(x) is not torch.Tensor:
                with ThreadPoolExecutor(1) as thread:
                    thread.submit(look).result()
            return x

    model.model.norm = nn.Sequential(model.model.norm, Pause())
    assert kinds(trace_causal_lm(model))["Attend"] == 2
    assert seen == [(True, True)]


def test_threads_trace_one_model_at_once():
    model = make_model()
    with ThreadPoolExecutor(3) as threads:
        graphs = list(threads.map(trace_causal_lm, [model] * 3))
    assert all(kinds(graph) == kinds(graphs[0]) for graph in graphs)
    assert model.config._attn_implementation == "sdpa"


def test_what_hooks_write_stays_out_of_the_model_and_their_variables():
    model, outputs, calls = make_model(), [], torch.zeros(())

    def keep(module, args, output):
        outputs.append(output)
        module.last = output

    model.model.norm.register_forward_hook(keep)
    trace_causal_lm(model)
    assert outputs == [] and not hasattr(model.model.norm, "last")
    model.model.norm.register_forward_hook(lambda *call: (calls.add_(1), None)[1])
    with pytest.raises(UnsupportedError, match="add_"):
        trace_causal_lm(model)
    assert calls == 0


@contextmanager
def global_hook(hook):
    handle = nn.modules.module.register_module_forward_hook(hook)
    try:
        yield
    finally:
        handle.remove()


@pytest.mark.parametrize("key", [lambda module: module, id], ids=["by module", "by id"])
def test_a_hook_still_knows_its_module(key):
    model = make_model()
    factors = {key(model.model.layers[1].mlp): 2.0}
    with global_hook(
        lambda module, _, y: y * factors[key(module)] if key(module) in factors else y
    ):
        graph = trace_causal_lm(model)
    assert len(graph.nodes) == len(trace_causal_lm(model).nodes) + 1


def test_wrapped_and_compiled_methods_are_traced_through():
    model = make_model()
    expected = kinds(trace_causal_lm(model))
    first, second = model.model.layers
    inner = first.forward
    first.forward = lambda *args, **kwargs: inner(*args, **kwargs)
    second.forward = torch.compile(second.forward, backend="eager", fullgraph=True)
    model.model.compile(backend="eager")
    assert kinds(trace_causal_lm(model)) == expected


def test_weights_that_were_made_in_inference_mode_are_traced():
    with torch.inference_mode():
        model = make_model(dtype=torch.bfloat16)
    assert kinds(trace_causal_lm(model)) == kinds(trace_causal_lm(make_model()))


def _narrow_the_window(model):
    model.config.sliding_window = 8


def _replace_attention(model):
    AttentionInterface.register("negated", lambda module, query, *args, **kwargs: (-query, None))
    model.config._attn_implementation = "negated"


def _mask_a_layer(model):
    model.model.layers[0].register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"attention_mask": torch.eye(3)}), with_kwargs=True
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (nn.Module.train, "dropout"),
        (_narrow_the_window, "another window"),
        (_replace_attention, "implementation negated"),
        (_mask_a_layer, "a mask of its own"),
        (lambda model: setattr(model.config, "is_causal", False), "not causal"),
    ],
)
def test_attention_that_the_opaque_operator_would_hide_is_declined(change, cause):
    model = make_other("gemma2", attention_dropout=0.1)
    change(model)
    with pytest.raises(UnsupportedError, match=cause):
        trace_causal_lm(model)
