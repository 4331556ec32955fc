"""What `vllm_mpk.compile` checks, refuses and explains."""

import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from generation import SMOLLM2, padded, regret
from models import make_model

import vllm_mpk
from vllm_mpk import UnsupportedError


@pytest.mark.slow
def test_it_imports_no_engine():
    script = (
        "import sys, vllm_mpk, models; "
        "decoder = vllm_mpk.compile(models.make_model()); decoder.explain(); "
        "decoder.generate(models.torch.ones(1, 2).long(), max_new_tokens=2); "
        "print({'vllm', 'sglang', 'vllm_mpk.measure'} & {*sys.modules})"
    )
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[1] / "support",
        capture_output=True,
        text=True,
    )
    assert done.stdout == "set()\n", done.stderr


def test_compile_checks_the_kernels_against_the_models_own_forward_pass(device):
    model, state = make_model(device=device), torch.get_rng_state()
    errors = vllm_mpk.compile(model).explain().self_check
    assert errors.keys() == {"logits", "kv"} and torch.equal(torch.get_rng_state(), state)
    assert max(errors.values()) <= (0.1 if device == "cuda" else 1e-4)

    # Only the model's own pass is longer than a trace, so the program lacks this factor.
    attention = model.model.layers[0].self_attn
    attention.register_forward_hook(lambda _, x, y: (y[0] * -3, y[1]) if y[0].shape[1] > 99 else y)
    with pytest.raises(UnsupportedError, match="the start-up check failed"):
        vllm_mpk.compile(model)


def test_weights_are_shared():
    model, options = make_model(), {**padded(5), "max_new_tokens": 4}
    decoder = vllm_mpk.compile(model)
    with torch.inference_mode():
        before = decoder.generate(**options)
    model.lm_head.weight.neg_()
    assert (
        decoder.generate(**options).tolist()
        == model.generate(**options).tolist()
        != before.tolist()
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_model_that_was_cast_compiles_in_inference_mode(dtype):
    model, inputs = make_model().to(dtype), padded(9, 4)
    with torch.inference_mode():
        decoder = vllm_mpk.compile(model)
    ids = decoder.generate(**inputs, max_new_tokens=6)
    model.float()
    assert regret(lambda x: model(x).logits, ids, inputs["attention_mask"]) <= 0.15


def test_what_is_no_causal_lm_is_refused():
    with pytest.raises(UnsupportedError, match="Qwen3Model is not a causal LM"):
        vllm_mpk.compile(make_model().model)
    with pytest.raises(TypeError, match="not str"):
        vllm_mpk.compile(SMOLLM2)


def test_a_quantized_model_is_refused():
    model = make_model()
    model.config.quantization_config = {"quant_method": "fp8"}
    with pytest.raises(UnsupportedError, match="quantization"):
        vllm_mpk.compile(model)


def test_the_explanation_counts_the_program_and_draws_each_layer():
    explanation = vllm_mpk.compile(make_model()).explain()
    assert sum(operator.tasks for operator in explanation.operators) == explanation.tasks
    assert Counter(x.name for x in explanation.operators)["attention"] == explanation.layers == 2
    assert f"{explanation.tasks} tasks and {explanation.events} events" in str(explanation)
    (axes,) = explanation.draw(layer=1).axes
    names = [label.get_text().split()[0] for label in axes.get_xticklabels()]
    assert names == ["q_proj", "k_proj", "v_proj", "attention", "o_proj", "gate_proj", "down_proj"]
    edges, tasks, _ = axes.collections
    drawn = {tuple(task) for _, task in edges.get_segments()}
    assert drawn == {tuple(task) for task in tasks.get_offsets()}
    with pytest.raises(ValueError, match="not one of 0 to 1"):
        explanation.draw(layer=2)
