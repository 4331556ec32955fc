"""Real engines over 4-bit checkpoints, and their logits against the dequantised model."""

import torch
from engines import ON_GPU, save
from fp8_engines import decoded_logits
from harness import checkpoint_files, four_bit
from harness.stock_kernels import four_bit_options
from models import error_ratio, rms

from vllm_mpk.ops.experts import Mixture
from vllm_mpk.ops.linear import Project


def write(model, folder, form, seed=0, **choices):
    """Returns the checkpoint, the options that it needs, and the truth's checkpoint.

    Each 16 weights get a size and an offset of their own, so that a misplaced scale or zero point
    shows.
    """
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        if "proj" in name and weight.dim() > 1:
            groups = weight.unflatten(-1, (-1, 16))
            sizes, offsets = torch.rand(2, *groups.shape[:-1], 1, generator=generator)
            groups.copy_(
                ((groups + (offsets - 0.5) * weight.std()) * 4 ** (sizes - 0.7)).bfloat16()
            )
    source, path, truth = save(model, folder / "source"), folder / "4-bit", folder / "truth"
    four_bit.write_truth(source, truth, form, **choices)
    four_bit.write_checkpoint(source, path, form, **choices)
    return str(path), four_bit_options(form), str(truth)


def write_gpt_oss(model, folder, seed=0):
    """Returns a checkpoint with MXFP4 experts, named as OpenAI's are, and the truth's."""
    source, path, truth = save(model, folder / "source"), folder / "4-bit", folder / "truth"
    generator = torch.Generator().manual_seed(seed)
    stored, exact = checkpoint_files.read(source), checkpoint_files.read(source)
    for name in [x for x in exact if x.endswith(("gate_up_proj", "down_proj"))]:
        groups = stored.pop(name).mT.unflatten(-1, (-1, 32))
        sizes = 4 ** (torch.rand(*groups.shape[:-1], 1, generator=generator) - 0.7)
        meaning, codes, scales, *_ = four_bit._to_mxfp4((groups * sizes).contiguous())
        stored[f"{name}_blocks"] = (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8)
        stored[f"{name}_scales"], exact[name] = scales, meaning.flatten(-2).mT.contiguous()
        bias = exact[f"{name}_bias"].roll(seed, 0)
        stored[f"{name}_bias"] = exact[f"{name}_bias"] = bias
    plain = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": plain}
    checkpoint_files.write(source, path, stored, settings)
    checkpoint_files.write(source, truth, exact)
    return str(path), str(truth)


def assert_matches(engine, truth):
    """Rounding can give a row another expert, on either path, so a GPU compares median rows."""
    engine.path = truth
    if engine.llm.model_config.dtype == torch.float32:
        assert error_ratio(*decoded_logits(engine, 2)) <= 1
        return
    sides = [decoded_logits(engine, 24 if ON_GPU else 4, path) for path in (True, False)]
    ours, stock = ((rms(logits - exact) / rms(exact)).median() for logits, exact in sides)
    print(f"The median row's error is {ours:.2%}, and stock's is {stock:.2%}.")
    assert ours < 1.25 * stock and stock < 0.1


def formats_of(graph):
    return {x.weight.format.name for x in graph.nodes if isinstance(x, Project | Mixture)}


def worker_of(engine):
    return engine.llm.collective_rpc(lambda worker: worker)[0]
