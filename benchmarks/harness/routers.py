"""This worker extension makes dummy weights route as evenly as a trained model's can."""

from typing import Any

import torch

EVEN_ROUTING = {"worker_extension_cls": f"{__name__}.EvenRouting"}


class EvenRouting:
    model_runner: Any

    def spread_routing(self) -> None:
        """With these weights each token and layer has its own uniform draw of experts, and greedy
        decoding wanders over the vocabulary. Every engine gets the same ones.

        vLLM's dummy attention adds almost nothing, which would make the megakernel's expert
        prefetch perfect. Sharp attention adds some earlier token's value, and spoils it.
        """
        model = self.model_runner.get_model()
        seeded = torch.Generator(self.model_runner.device).manual_seed(0)
        for name, weight in model.named_parameters():
            if name.endswith("norm.weight"):
                weight.data.fill_(8 if name.endswith("q_norm.weight") else 1)
            elif name.endswith("embed_tokens.weight"):
                weight.data.normal_(generator=seeded)
            elif name.endswith((".gate.weight", "qkv_proj.weight", "lm_head.weight")):
                weight.data.normal_(std=weight.shape[1] ** -0.5, generator=seeded)
            elif name.endswith("o_proj.weight"):
                weight.data.normal_(std=0.5 * weight.shape[1] ** -0.5, generator=seeded)

    def moe_backend(self) -> str:
        layer = next(x for x in self.model_runner.get_model().modules() if hasattr(x, "w13_weight"))
        return layer.quant_method.unquantized_backend.name
