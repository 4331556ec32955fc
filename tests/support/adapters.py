"""Seeded LoRA slots for a transformers model, and a rig whose rows each have an adapter."""

from contextlib import ExitStack
from functools import partial

import torch
from rig import Rig, forward
from torch import nn

from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.ops.linear import Project
from vllm_mpk.ops.lora import Slots, with_adapters


def seeded_slots(model, count=3, rank=16, targets=("_proj",), slices=None):
    """Returns the slots of each module. An adapter changes a product by about half its size.

    `slices` gives the sizes of a fused projection's slices, by the end of its name.
    """
    generator = torch.Generator().manual_seed(2)

    def draw(*shape, std):
        values = torch.randn(count, *shape, generator=generator) * std
        return values.bfloat16().to(model.device, model.dtype)

    def of(name, layer):
        sizes = (slices or {}).get(name.rpartition(".")[2], [layer.out_features])
        a = partial(draw, rank, layer.in_features, std=layer.in_features**-0.5)
        return [Slots(a(), draw(size, rank, std=0.5 * rank**-0.5)) for size in sizes]

    layers = model.named_modules()
    return {x: of(x, y) for x, y in layers if isinstance(y, nn.Linear) and x.endswith(targets)}


def adapted(graph, slots):
    weights = (x.weight.name for x in graph.nodes if isinstance(x, Project))
    modules = {name: name.partition(".weight")[0] for name in weights}
    return with_adapters(graph, {name: slots[x] for name, x in modules.items() if x in slots})


class AdaptedRig(Rig):
    """Set `adapters` before `start`. The references add each one's product by a hook."""

    def __init__(self, model, slots, change=lambda graph: graph, **options):
        self.slots, self.adapters, self._change = slots, [], change
        super().__init__(model, **options)

    def _trace(self):
        return adapted(self._change(trace_causal_lm(self.model)), self.slots)

    def run_references(self):
        self.decoder.use_adapters(self.adapters)
        self.is_exact = self.exact_model is self.model
        rows = list(zip(self.tokens, self.adapters, strict=True))
        self.exact = [self._forward(self.exact_model, *row) for row in rows]
        self.stock = self.exact if self.is_exact else [self._forward(self.model, *x) for x in rows]

    def _forward(self, model, tokens, slot):
        def add(slices, module, inputs, output):
            (x,) = inputs
            return output + torch.cat(
                [x @ a[slot].to(x).T @ b[slot].to(x).T for a, b in slices], -1
            )

        with ExitStack() as hooks:
            for name, slices in self.slots.items() if slot is not None else ():
                hook = partial(add, slices)
                hooks.enter_context(model.get_submodule(name).register_forward_hook(hook))
            return forward(model, tokens, torch.arange(len(tokens), device=self.device))
