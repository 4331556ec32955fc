"""Each arm's workers import this module, for their weights and for what they report.

vLLM's dummy weights suit a dense 16-bit model. In a mixture they could send all requests to the
same experts, and in FP8 they have scales of either sign. So those models get seeded weights.
"""

from collections import defaultdict
from typing import Any

import torch
from vllm import model_inspection
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from vllm_mpk.ir.formats import FP8, FP8_MAX, to_fp8

FP8_STD = FP8_MAX / 4  # The largest of a block's normal values is about four deviations.
# A matrix's outputs have this size if its inputs have size 1. The embedding then outweighs what a
# layer adds, so greedy decoding wanders over the vocabulary, and rounding errors do not grow.
GAINS = {"o_proj.weight": 0.5, "down_proj.weight": 0.05, "w2_weight": 0.05}
FIXED = {
    **dict.fromkeys(["norm.weight", "q_scale", "k_scale", "v_scale", "prob_scale"], 1.0),
    "input_scale": 8 / FP8_MAX,
}
SHARP_QUERIES = 8


@register_model_loader("dummy")
class SeededLoader(DummyModelLoader):
    def load_weights(self, model: Any, model_config: Any) -> None:
        super().load_weights(model, model_config)
        if model_config.is_moe or model_config.quantization:
            seed_weights(model)
        # vLLM would give a drafter the target's head. One with a smaller vocabulary has its own.
        if getattr(model, "draft_id_to_target_id", None) is not None:
            model.has_own_lm_head = True


@torch.no_grad()
def seed_weights(model: Any) -> None:
    """The tensors are still as a checkpoint has them, since vLLM has not yet processed them."""
    tensors = {name: x.data for name, x in (*model.named_parameters(), *model.named_buffers())}
    seeded = torch.Generator(next(model.parameters()).device).manual_seed(0)
    for name, weight in tensors.items():
        if fixed := _by_ending(FIXED, name):
            weight.fill_(fixed)
        elif name.endswith("embed_tokens.weight"):
            weight.normal_(generator=seeded)
        elif name.endswith("weight") and weight.dim() > 1:
            std = (_by_ending(GAINS, name) or 1) * weight.shape[-1] ** -0.5
            if weight.dtype != FP8:
                weight.normal_(std=std, generator=seeded)
                continue
            values = torch.empty_like(weight, dtype=torch.bfloat16)
            weight.copy_(to_fp8(values.normal_(std=FP8_STD, generator=seeded)))
            (scales,) = (
                tensors[x] for x in tensors.keys() & {f"{name}_scale", f"{name}_scale_inv"}
            )
            scales.uniform_(0.8 * std / FP8_STD, 1.2 * std / FP8_STD, generator=seeded)


def _by_ending(table: dict[str, float], name: str) -> float | None:
    return next((value for ending, value in table.items() if name.endswith(ending)), None)


class Extension:
    model_runner: Any

    def sharpen_attention(self) -> None:
        """Even attention adds almost nothing, which would make the expert prefetch perfect.

        Sharp attention adds some earlier token's value, and spoils it. It also amplifies rounding
        errors, so it comes only after the start-up check.
        """
        for name, weight in self.model_runner.get_model().named_parameters():
            if name.endswith("q_norm.weight"):
                weight.data.fill_(SHARP_QUERIES)

    def stock_kernels(self) -> dict[str, str]:
        """Name what stock runs for "attention", "linear" and "moe". vLLM tells since 0.35."""
        if not hasattr(model_inspection, "collect_layer_backends"):
            return {}
        names = defaultdict(set)
        for layers in model_inspection.collect_layer_backends(self.model_runner.get_model()):
            if layers.backend != "unquantized":
                names[layers.kind].add(layers.backend)
        return {kind: ", ".join(sorted(own)) for kind, own in names.items()}

    def tensor_bytes(self) -> int:
        """Return the GPU memory in tensors. What torch only caches goes back to the driver."""
        torch.cuda.empty_cache()
        return torch.cuda.memory_allocated()
