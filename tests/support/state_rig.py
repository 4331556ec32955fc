"""Runs a small transformers model with recurrent state through the compiler, over paged state."""

import copy
import functools
from dataclasses import replace

import torch
from cubins import decoder_on_demand
from models import error_ratio, make_model
from rig import inputs_for, passing
from transformers import DynamicCache

from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.runtime.decoder import LayerCache
from vllm_mpk.runtime.state import LayerState

BLOCK_SIZE = 24
_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "head_dim": 256,
    "mamba_ssm_dtype": "float32",
}
# Every row takes every expert, so that rounding cannot change the choice.
_EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 96,
    "shared_expert_intermediate_size": 64,
}
HYBRIDS = {
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": {
        **_DELTA_NET,
        **_EXPERTS,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 96,
        "linear_conv_kernel_dim": 2,
        "num_attention_heads": 10,
    },
    "qwen3_next": {
        **_DELTA_NET,
        **_EXPERTS,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 96,
        "linear_value_head_dim": 32,
        "head_dim": 128,
        "mamba_ssm_dtype": None,
    },
    "lfm2": {
        **_IDS,
        "num_hidden_layers": 3,
        "layer_types": ["conv", "full_attention", "conv"],
        "hidden_size": 328,
        "conv_bias": True,
    },
}


def make_hybrid(family, device, dtype=None, **overrides):
    """Some heads forget slowly, so that an error in the state lasts.

    A large convolution makes queries and keys mostly positive. Otherwise their product can cancel,
    and the gated norm then magnifies one rounding so much that any bf16 run's error is a lottery.
    """
    model = make_model(family, device, dtype, **{**HYBRIDS[family], **overrides})
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.copy_(torch.linspace(-4, 0.5, len(weight)).bfloat16())
        elif name.endswith("conv1d.weight"):
            weight.mul_(4)
        elif "qwen" in family and "norm" in name and "linear_attn" not in name:
            weight.copy_((weight - 1).bfloat16())  # The model adds 1 itself.
    return model


def _only(state):
    """Some releases of transformers keep several states for a layer."""
    return (state if torch.is_tensor(state) else state[0])[0]


def prefilled(model, tokens):
    """Returns the logits, and the cache that holds the KV or the state of each layer."""
    cache = DynamicCache(config=model.config)
    output = model(input_ids=tokens[None], use_cache=True, **passing(cache, model))
    return output.logits[0].float(), cache.layers


def with_state_dtypes(graph, **dtypes):
    return graph.map_nodes(lambda x: replace(x, **dtypes) if x.state else x)


class StateRig:
    """Teacher-forces requests. All memory that they do not own yet is NaN, as is block 0."""

    def __init__(self, model, max_queries=1, graph=None, sms=None, tuning=None, decoder=None):
        self.model, self.device = model, model.device
        self.is_exact = model.dtype == torch.float32
        self.exact_model = model if self.is_exact else copy.deepcopy(model).float()
        self.graph = replace(graph or trace_causal_lm(model), max_queries=max_queries)
        self.decoder = decoder or decoder_on_demand(self.graph, sms, tuning)
        self._prefilled = functools.cache(self._prefill)

    def _prefill(self, request, past, steps):
        generator = torch.Generator().manual_seed(1000 * past + request)
        tokens = torch.randint(1000, (past + steps,), generator=generator).to(self.device)
        stock = None if self.is_exact else prefilled(self.model, tokens)[0]
        layers = prefilled(self.model, tokens[:past])[1]
        return tokens, prefilled(self.exact_model, tokens)[0], stock, layers

    def start(self, pasts, steps=2, by_channel=False):
        """With `by_channel`, each channel's inputs lie together in the convolution's state."""
        self.pasts, requests, slots = list(pasts), len(pasts), self.graph.max_queries
        runs = [self._prefilled(request, past, steps) for request, past in enumerate(pasts)]
        self.tokens, self.exact, self.stock, prompts = zip(*runs, strict=True)
        generator = torch.Generator().manual_seed(0)

        def table(columns):
            blocks = 1 + torch.randperm(requests * columns, generator=generator)
            return blocks.view(requests, -1).int().to(self.device)

        self.table = table((max(pasts) + steps + slots) // BLOCK_SIZE + 1)
        self.accepted = torch.ones(requests, dtype=torch.int, device=self.device)
        self.caches = {x.layer: self._cache(x, prompts) for x in self.graph.attentions}
        self.states = {
            x.layer: self._state(x, prompts, table(slots), by_channel) for x in self.graph.states
        }
        return self

    def _cache(self, shape, prompts):
        size = 1 + self.table.numel(), shape.kv_heads, BLOCK_SIZE, 2 * shape.head_size
        cache = torch.full(size, torch.nan, dtype=self.graph.dtype, device=self.device)
        for blocks, past, layers in zip(self.table.long(), self.pasts, prompts, strict=True):
            if int(shape.layer) < len(layers):
                layer, at = layers[int(shape.layer)], torch.arange(past, device=self.device)
                kv = torch.cat([layer.keys[0], layer.values[0]], -1)
                cache[blocks[at // BLOCK_SIZE], :, at % BLOCK_SIZE] = kv.transpose(0, 1)
            else:  # It is a drafter's.
                cache[blocks] = 0
        return LayerCache(*cache.chunk(2, -1))

    def _state(self, shape, prompts, indices, by_channel):
        """Both views share a padded page, as vLLM's do."""
        positions, matrices = shape.positions(indices.shape[1]), shape[-4:-1]
        sizes = [
            positions * shape.channels * shape.conv_dtype.itemsize,
            torch.Size(matrices).numel() * shape.recurrent_dtype.itemsize,
            48,
        ]
        size = 1 + indices.numel(), sum(sizes)
        pages = torch.full(size, 0xFF, dtype=torch.uint8, device=self.device)
        conv, recurrent, _ = pages.split(sizes, 1)
        conv = conv.view(shape.conv_dtype)
        conv = (
            conv.unflatten(1, (-1, positions))
            if by_channel
            else conv.unflatten(1, (positions, -1)).mT
        )
        recurrent = (
            recurrent.view(shape.recurrent_dtype).unflatten(1, matrices) if shape.heads else None
        )
        for block, layers in zip(indices[:, 0].tolist(), prompts, strict=True):
            layer, kept = layers[int(shape.layer)], shape.conv_width - 1
            conv[block, :, :kept] = _only(layer.conv_states)[:, -kept:]
            if shape.heads:
                recurrent[block] = _only(layer.recurrent_states).mT
        return LayerState(conv, recurrent, indices, self.accepted)

    def stage(self, tokens, received=None):
        """Binds a step in which each request brings these tokens."""
        inputs = inputs_for([x.cpu() for x in tokens], self.pasts, self.table, BLOCK_SIZE)
        self.inputs = inputs if self.graph.max_queries > 1 else inputs._replace(query_starts=None)
        self.decoder.bind(self.caches, self.inputs, received, self.states)
        self.longest = int(inputs.lengths.max())

    def rows_of(self, by_request, counts=None):
        runs = zip(by_request, self.pasts, counts or [1] * len(self.pasts), strict=True)
        return [x[past : past + count] for x, past, count in runs]

    def step(self, counts=None, idle=()):
        """Returns the logits of so many tokens of each request. Some rows may be padding."""
        self.stage(tokens := self.rows_of(self.tokens, counts))
        self.inputs.slots[list(idle)] = -1
        return self.decoder.step(sum(map(len, tokens)), self.longest, len(tokens)).logits.clone()

    def accept(self, counts=None):
        counts = counts or [1] * len(self.pasts)
        self.pasts = [past + count for past, count in zip(self.pasts, counts, strict=True)]
        self.accepted.copy_(torch.tensor(counts))

    def error(self, logits, counts=None, rows=slice(None)):
        """The result is at most 1 if the logits match."""
        exact = torch.cat(self.rows_of(self.exact, counts))[rows]
        stock = None if self.is_exact else torch.cat(self.rows_of(self.stock, counts))[rows]
        return error_ratio(logits[rows], exact, stock)

    def worst_error(self, pasts, steps=3, **options):
        """Later steps read the state that earlier ones wrote."""
        self.start(pasts, steps, **options)
        errors = []
        for _ in range(steps):
            errors.append(self.error(self.step()))
            self.accept()
        return max(errors)

    def current(self, request):
        """Returns all the state that the request's next step would start from, in float32."""
        parts, start = [], int(self.accepted[request]) - 1
        for shape, (conv, recurrent, indices, _) in zip(
            self.graph.states, self.states.values(), strict=True
        ):
            parts.append(conv[indices[request, 0], :, start : start + shape.conv_width - 1])
            parts += [recurrent[indices[request, start]]] if shape.heads else []
        return torch.cat([x.float().flatten() for x in parts])

    def pages(self):
        """Returns a copy of the bytes of each layer's pages, as [layers, blocks, bytes]."""
        convs = (x.conv for x in self.states.values())
        return torch.stack(
            [
                x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage()).view(len(x), -1)
                for x in convs
            ]
        )
