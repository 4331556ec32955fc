"""Real engines over FP8 checkpoints, and their logits against the dequantised model."""

from contextlib import contextmanager
from importlib.util import find_spec

import pytest
import torch
from engines import ON_GPU, logits_of, prompts, save
from harness import checkpoints
from models import error_ratio, make_other, rms

FUSED_ROUNDING = "vllm.model_executor.layers.fusion.fused_act_quant"


def dense_and_experts(**overrides):
    """It has a dense layer and a mixture, whose sizes are whole blocks."""
    sizes = {"num_hidden_layers": 2, "num_experts": 4, "num_experts_per_tok": 2}
    return make_other("qwen3_moe", **{**sizes, "moe_intermediate_size": 256, **overrides})


def write(model, folder, form, seed=0, **choices):
    """Returns the checkpoint, the options that it needs, and the truth's checkpoint.

    Rows, blocks and experts get unlike sizes, so that a scale in the wrong place shows.
    """
    generator = torch.Generator().manual_seed(seed)

    def factors(*shape):
        return 2 ** (torch.rand(shape, generator=generator) - 0.6)

    for name, weight in model.named_parameters():
        if "proj" in name and weight.dim() > 1:
            *experts, outputs, inputs = weight.shape
            blocks = factors(*experts, -(-outputs // 128), -(-inputs // 128))
            blocks = blocks.repeat_interleave(128, -2).repeat_interleave(128, -1)
            sizes = blocks[..., :outputs, :inputs] * factors(outputs, 1) * factors(*experts, 1, 1)
            weight.copy_((weight * sizes).bfloat16())
    source, path, truth = save(model, folder / "source"), folder / "fp8", folder / "truth"
    checkpoints.write_truth(source, truth, form, **choices)
    return str(path), checkpoints.write_fp8(source, path, form, **choices), str(truth)


@contextmanager
def unrounded_activations():
    """On a CPU, stock then computes the truth itself, and so writes the true KV for a prompt."""
    from vllm_mpk.engines.vllm.worker.cpu import fp8  # noqa: I001 (it must patch vLLM first)
    from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(QuantFP8, "forward", lambda self, x, *_, **__: (x, torch.ones(1)))
        if find_spec(FUSED_ROUNDING):  # vLLM 0.26 has none.
            patch.setattr(f"{FUSED_ROUNDING}._FUSED_ACT_QUANT", {})
        patch.setattr(fp8, "_rounded", lambda x, *_: x)
        yield


def decoded_logits(engine, tokens, on_megakernel=True):
    """Returns the logits of decode steps, and the truth. Prompts are short: stock rounds those."""
    engine.enable(on_megakernel)
    engine.llm.reset_prefix_cache()
    with engine.counting() as counts:
        requests = engine.generate(prompts(2, 2, 2), 1 + tokens)
    assert counts == {"tokens" if on_megakernel else "disabled": 3 * tokens}
    engine.enable(True)
    logits = map(logits_of, requests), engine.exact_logits(requests)
    return [torch.cat([x[1:] for x in side]) for side in logits]


def assert_beats_stock(engine):
    """Rounding can give a row another expert, on either path, so the median rows are compared."""
    sides = [decoded_logits(engine, 24 if ON_GPU else 4, path) for path in (True, False)]
    ours, stock = ((rms(logits - exact) / rms(exact)).median() for logits, exact in sides)
    print(f"The median row's error is {ours:.1%}, and stock's is {stock:.1%}.")
    assert ours < stock and 0.01 < stock < 0.3


def assert_matches(engine, truth):
    engine.path = truth
    if engine.llm.model_config.dtype != torch.float32:
        return assert_beats_stock(engine)
    with unrounded_activations():
        assert error_ratio(*decoded_logits(engine, 2)) <= 1
