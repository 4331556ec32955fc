"""Each arm's workers import this module, for their weights and for what they report.

vLLM's dummy weights suit a dense 16-bit model. In a mixture they could send all requests to the
same experts, and quantised they have scales of either sign. Uniform weights would also pack more
easily than real ones. So those models get seeded weights.
"""

from collections import defaultdict
from typing import Any

import torch
from vllm import model_inspection
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from harness.starting import hold_after_warm_up
from vllm_mpk.engines.vllm.worker.checkpoint_layouts import roles
from vllm_mpk.engines.vllm.worker.four_bit import inputs_of_matrices
from vllm_mpk.ir.formats import FP8, FP8_MAX, to_fp8

FP8_STD = FP8_MAX / 4  # The largest of a block's normal values is about four deviations.
# A matrix's outputs have this size if its inputs have size 1. The embedding then outweighs what a
# layer adds, so greedy decoding wanders over the vocabulary, and rounding errors do not grow.
GAINS = {"o_proj.weight": 0.5, "out_proj.weight": 0.2, "down_proj.weight": 0.05, "w2_weight": 0.05}
INT4_STD, ZERO_POINT_STD, E2M1_STD, NVFP4_SCALE = 2.6, 0.6, 2.9, 128
FIXED = {
    **dict.fromkeys(["norm.weight", "q_scale", "k_scale", "v_scale", "prob_scale"], 1.0),
    "input_scale": 8 / FP8_MAX,
    "input_global_scale": FP8_MAX / 8,
}
SHARP_QUERIES = 8


@register_model_loader("dummy")
class SeededLoader(DummyModelLoader):
    def __init__(self, load_config: Any) -> None:
        """The extra setting "seeded" asks for seeded weights in any model."""
        self.load_config = load_config

    def load_weights(self, model: Any, model_config: Any) -> None:
        super().load_weights(model, model_config)
        is_asked = (self.load_config.model_loader_extra_config or {}).get("seeded")
        if is_asked or model_config.is_moe or model_config.quantization:
            seed_weights(model)
        # vLLM would give a drafter the target's head. One with a smaller vocabulary has its own.
        if getattr(model, "draft_id_to_target_id", None) is not None:
            model.has_own_lm_head = True


@torch.no_grad()
def seed_weights(model: Any) -> None:
    """The tensors are still as a checkpoint has them, since vLLM has not yet processed them."""
    tensors = {name: x.data for name, x in (*model.named_parameters(), *model.named_buffers())}
    seeded = torch.Generator(next(model.parameters()).device).manual_seed(0)
    # vLLM has set such norms, which add 1 to their weights.
    neutral = {x for x, y in model.named_parameters() if getattr(y, "dummy_weight_value", 1) == 0}
    for name, weight in tensors.items():
        if name in neutral:
            continue
        if fixed := _by_ending(FIXED, name):
            weight.fill_(fixed)
        elif name.endswith("A_log"):  # A state then fades over one to a hundred tokens.
            weight.uniform_(-4.5, 0, generator=seeded)
        elif name.endswith(("embed_tokens.weight", ".embedding.weight")):
            weight.normal_(generator=seeded)
        elif name.endswith("weight") and weight.dim() > 1 and weight.is_floating_point():
            std = _std(name, weight.shape[-1])
            if weight.dtype != FP8:
                weight.normal_(std=std, generator=seeded)
                continue
            values = torch.empty_like(weight, dtype=torch.bfloat16)
            weight.copy_(to_fp8(values.normal_(std=FP8_STD, generator=seeded)))
            (scales,) = (
                tensors[x] for x in tensors.keys() & {f"{name}_scale", f"{name}_scale_inv"}
            )
            scales.uniform_(0.8 * std / FP8_STD, 1.2 * std / FP8_STD, generator=seeded)
    for path, layer in model.named_modules():
        for prefix, inputs in inputs_of_matrices(layer).items():
            std = _std(f"{path}.{prefix}weight", inputs)
            own = {x: y.data for x, y in layer.named_parameters() if x.startswith(prefix)}
            _seed_four_bit({x.removeprefix(prefix): y for x, y in own.items()}, std, seeded)


def _seed_four_bit(tensors: dict[str, torch.Tensor], std: float, seeded: torch.Generator) -> None:
    """All codes are drawn alike, so their order does not matter."""
    values, scales, zeros = roles(tensors)
    assert values is not None and scales is not None
    factors = torch.empty_like(scales, dtype=torch.float32).uniform_(0.8, 1.2, generator=seeded)
    if scales.dtype not in (FP8, torch.uint8):
        scales.copy_(factors * std / INT4_STD)
        _fill_around_eight(values, INT4_STD, seeded)
        if zeros is not None and zeros.numel():
            _fill_around_eight(zeros, ZERO_POINT_STD, seeded)
        return
    values.random_(256, generator=seeded)
    if scales.dtype == torch.uint8:
        scales.copy_((factors * std / E2M1_STD).log2().round() + 127)
        return
    scales.copy_(factors * NVFP4_SCALE)
    if "weight_scale_2" in tensors:
        tensors["weight_scale_2"].fill_(std / E2M1_STD / NVFP4_SCALE)
    else:
        tensors["weight_global_scale"].fill_(NVFP4_SCALE * E2M1_STD / std)


def _fill_around_eight(words: torch.Tensor, std: float, seeded: torch.Generator) -> None:
    """Codes with any other mean would add the same to all outputs, and more in every layer."""
    pairs = words.view(torch.uint8)
    drawn = pairs.new_empty(2, *pairs.shape, dtype=torch.float16).normal_(8, std, generator=seeded)
    low, high = drawn.round_().clamp_(1, 15).to(torch.uint8)
    pairs.copy_(low | high << 4)


def _std(name: str, inputs: int) -> float:
    return (_by_ending(GAINS, name) or 1) * inputs**-0.5


def _by_ending(table: dict[str, float], name: str) -> float | None:
    return next((value for ending, value in table.items() if name.endswith(ending)), None)


class Extension:
    model_runner: Any
    _supervisor: Any  # Only the plugin's worker has it.

    def init_worker_extension(self) -> None:
        """vLLM calls this before it loads the model."""
        hold_after_warm_up(self)

    def sharpen_attention(self) -> None:
        """Even attention adds almost nothing, which would make the expert prefetch perfect.

        Sharp attention adds some earlier token's value, and spoils it. It also amplifies rounding
        errors, so it comes only after the start-up check.
        """
        model = self.model_runner.get_model()
        for name, weight in model.named_parameters():
            if name.endswith("q_norm.weight"):
                weight.data.fill_(SHARP_QUERIES)
            elif name.endswith(".sinks"):  # gpt-oss has no QK norm.
                layer = model.get_submodule(name.removesuffix(".sinks"))
                layer.qkv_proj.weight.data[: layer.q_size] *= SHARP_QUERIES

    def stock_kernels(self) -> dict[str, str]:
        """Name stock's kernels: "attention", "linear", "four_bit", "moe". vLLM tells since 0.35."""
        if not hasattr(model_inspection, "collect_layer_backends"):
            return {}
        model, names = self.model_runner.get_model(), defaultdict(set)
        has_fp8 = any(x.dtype == FP8 and "scale" not in y for y, x in model.named_parameters())
        for layers in model_inspection.collect_layer_backends(model):
            if layers.backend != "unquantized":
                is_four_bit = layers.kind == "linear" and not has_fp8
                names["four_bit" if is_four_bit else layers.kind].add(layers.backend)
        return {kind: ", ".join(sorted(own)) for kind, own in names.items()}

    def experts_for_prompts(self) -> int:
        """Count the experts that the megakernel has read in steps with prompt tokens."""
        decoder = self._supervisor.prefill
        return decoder.experts_read() if decoder else 0

    def tensor_bytes(self) -> int:
        """Return the GPU memory in tensors. What torch only caches goes back to the driver."""
        torch.cuda.empty_cache()
        return torch.cuda.memory_allocated()
