"""Runs a transformers model through the compiler, teacher-forced, over a paged KV cache."""

import copy
from inspect import signature
from typing import NamedTuple

import torch
from cubins import decoder_on_demand
from harness.side_by_side import SideBySide
from models import FLOAT32_NOISE, error_ratio, rms
from torch.utils._pytree import tree_map
from transformers import DynamicCache

from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.runtime.decoder import LayerCache
from vllm_mpk.runtime.executor import StepInputs

# Ranks cannot build their kernels on demand. With these limits they build one, and not six.
SMALL_STEPS = {"max_rows": 8, "max_context": 64}


class Forward(NamedTuple):
    logits: torch.Tensor
    hidden: torch.Tensor
    kv: torch.Tensor  # [layers, heads, positions, key and value]


def stored(x, scales):
    """Returns what an FP8 cache holds for [..., heads, positions, columns]."""
    return (x.float() / scales[:, None, None]).clamp(-448, 448).to(torch.float8_e4m3fn)


def stored_like(x, scales, chosen):
    """Where noise could round `x` either way, this takes the `chosen` FP8 value."""
    noise = FLOAT32_NOISE * rms(x)[..., None]
    low, own, high = (stored(x + offset, scales).float() for offset in (-noise, 0, noise))
    return torch.where((low <= chosen) & (chosen <= high), chosen, own)


class RoundingCache(DynamicCache):
    """With scales, as [layers, key and value, heads], it rounds as an FP8 cache does.

    `chosen` breaks ties. It has the shape of `Forward.kv`, and NaN where nothing was chosen.
    """

    def __init__(self, scales, chosen=None):
        super().__init__()
        self.scales, self.chosen = scales, chosen

    def update(self, keys, values, layer, *args, **kwargs):
        if self.scales is not None:
            keys, values = self._rounded(keys, layer, 0), self._rounded(values, layer, 1)
        return super().update(keys, values, layer, *args, **kwargs)

    def _rounded(self, x, layer, half):
        scales = self.scales[layer, half]
        if self.chosen is None:
            entries = stored(x, scales).float()
        else:
            entries = stored_like(x, scales, self.chosen[layer].chunk(2, -1)[half])
        return (entries * scales[:, None, None]).to(x.dtype)


def passing(cache, model):
    """Releases of transformers differ in the argument's name."""
    return {"cache" if "cache" in signature(model.forward).parameters else "past_key_values": cache}


def forward(model, tokens, positions, kv_scales=None, chosen=None):
    cache = RoundingCache(kv_scales, chosen)  # The model's own would drop what has left a window.
    output = model(
        input_ids=tokens[None],
        position_ids=positions[None],
        attention_mask=torch.ones_like(tokens)[None],
        **passing(cache, model),
        output_hidden_states=True,
    )
    kv = torch.stack([torch.cat([layer.keys[0], layer.values[0]], -1) for layer in cache.layers])
    return Forward(output.logits[0].float(), output.hidden_states[-1][0].float(), kv)


def inputs_for(tokens, pasts, block_table, block_size):
    """Returns a step in which each request brings these tokens, after a past of this length."""
    device, counts = block_table.device, torch.tensor(list(map(len, tokens)))
    positions = torch.cat([past + torch.arange(n) for past, n in zip(pasts, counts, strict=True)])
    requests = torch.arange(len(counts)).repeat_interleave(counts)
    blocks = block_table.cpu()[requests, positions // block_size]
    inputs = StepInputs(
        torch.cat(tokens).int(),
        positions,
        (torch.tensor(pasts) + counts).int(),
        blocks * block_size + positions % block_size,
        block_table,
        torch.tensor([0, *counts.cumsum(0)], dtype=torch.int),
    )
    return StepInputs._make(x.to(device) for x in inputs)


class Rig:
    def __init__(self, model, sms=None, tuning=None, decoder=None, kv_scales=None):
        """With `kv_scales`, as [layers, key and value, heads], the KV cache is FP8."""
        self.model, self.device, self.kv_scales = model, model.device, kv_scales
        self.exact_model = model if model.dtype == torch.float32 else copy.deepcopy(model).float()
        self.decoder = decoder or decoder_on_demand(self._trace(), sms, tuning)

    def _trace(self):
        graph = trace_causal_lm(self.model)
        if self.kv_scales is None:
            return graph
        return graph.with_fp8_kv({str(i): tuple(pair) for i, pair in enumerate(self.kv_scales)})

    def entries(self, row):
        """Returns what the cache holds for all of the row's tokens."""
        kv = self.stock[row].kv
        if self.kv_scales is None:
            return kv
        halves = kv.unflatten(-1, (2, -1)).movedim(-2, 1)
        rounded = stored(halves.flatten(0, 2), self.kv_scales.flatten())
        return rounded.view(halves.shape).movedim(1, -2).flatten(-2)

    def start(self, pasts, steps=1, block_size=16, layout="LBHNC", first_block=1, stride=1):
        """Prefills a random prompt for each row into scattered blocks. All other slots are NaN.

        `layout` orders the cache's axes in memory, and positions are `stride` apart.
        """
        generator = torch.Generator().manual_seed(sum(pasts))
        config, rows = self.model.config, len(pasts)
        self.pasts, self.block_size, self.stride = list(pasts), block_size, stride
        self.tokens = [
            torch.randint(config.vocab_size, (past + steps,), generator=generator).to(self.device)
            for past in pasts
        ]
        self.run_references()

        counts = [-(-len(tokens) // block_size) for tokens in self.tokens]
        blocks = first_block + torch.randperm(sum(counts), generator=generator)
        table = torch.nn.utils.rnn.pad_sequence(blocks.split(counts), batch_first=True)
        layers, heads, _, width = self.stock[0].kv.shape
        sizes = {
            "L": layers,
            "B": first_block + len(blocks),
            "H": heads,
            "N": block_size,
            "C": width,
        }
        dtype = self.entries(0).dtype
        memory = torch.empty([sizes[axis] for axis in layout], dtype=dtype, device=self.device)
        self.cache = memory.permute([layout.index(axis) for axis in "LBHNC"])
        self.cache[:, 0] = self.cache[:, first_block:] = torch.nan
        self.inputs = StepInputs(
            *(torch.zeros(rows, dtype=t, device=self.device) for t in (torch.int, torch.long) * 2),
            table.int().to(self.device),
        )
        for row, past in enumerate(pasts):
            self.cache[self._slots(row, past)] = self.entries(row)[:, :, :past].movedim(2, 0)
        caches = {str(i): LayerCache(*layer.chunk(2, -1)) for i, layer in enumerate(self.cache)}
        self.decoder.bind(caches, self.inputs)
        self._fill_inputs()
        return self

    def _slots(self, row, count):
        """Indexes a cache at the row's first positions, as [positions, layers, heads, columns]."""
        at = torch.arange(count, device=self.device)
        blocks = self.inputs.block_table[row, at // self.block_size].long()
        return slice(None), blocks, slice(None), at % self.block_size

    def _reference_inputs(self, tokens):
        return tokens, torch.arange(len(tokens), device=self.device) * self.stride, self.kv_scales

    def run_references(self):
        runs = list(map(self._reference_inputs, self.tokens))
        self.exact = [forward(self.exact_model, *run) for run in runs]
        self.is_exact = self.exact_model is self.model
        self.stock = self.exact if self.is_exact else [forward(self.model, *run) for run in runs]

    @property
    def has_ties(self):
        """In float32, one value that rounds to the next FP8 one would exceed the allowance."""
        return self.is_exact and self.kv_scales is not None

    def held(self, cache, row):
        """Returns the row's entries in a cache with the rig's blocks, shaped as `entries` is."""
        return cache[self._slots(row, len(self.tokens[row]))].movedim(0, 2).float()

    def break_ties_as(self, cache):
        """Which way a tie rounds depends on the CPU, so the reference follows the executor."""
        for row, tokens in enumerate(self.tokens):
            held = self.held(cache, row)
            if (held != self.entries(row).float())[~held.isnan()].any():
                self.exact[row] = forward(self.model, *self._reference_inputs(tokens), held)

    def _fill_inputs(self):
        for row, past in enumerate(self.pasts):
            block, offset = divmod(past, self.block_size)
            self.inputs.token_ids[row] = self.tokens[row][past]
            self.inputs.positions[row] = past * self.stride
            self.inputs.lengths[row] = past + 1
            self.inputs.slots[row] = self.inputs.block_table[row, block] * self.block_size + offset

    def advance(self, tokens=1):
        self.pasts = [past + tokens for past in self.pasts]
        self._fill_inputs()

    def step(self, longest=None):
        outputs = self.decoder.step(len(self.pasts), longest or max(self.pasts) + 1)
        return tree_map(torch.clone, outputs)

    def error(self, outputs, rows=slice(None), fields=("logits", "hidden")):
        """The result is at most 1 if the outputs match."""
        if self.has_ties:
            self.break_ties_as(self.cache)

        def expected(forwards, field):
            at = zip(forwards, self.pasts, strict=True)
            return torch.stack([getattr(run, field)[past] for run, past in at])[rows]

        return max(
            error_ratio(
                getattr(outputs, field)[rows],
                expected(self.exact, field),
                None if self.is_exact else expected(self.stock, field),
            )
            for field in fields
        )

    def worst_error(self, pasts, steps=2, **options):
        """Later steps read the KV that earlier ones wrote."""
        errors = [self.start(pasts, steps, **options).error(self.step())]
        for _ in range(steps - 1):
            self.advance()
            errors.append(self.error(self.step()))
        return max(errors)


class Agreeing:
    """Stands for one decoder, and requires the same bits of all ranks."""

    def __init__(self, *args, **options):
        self.ranks = SideBySide(*args, **options)
        self.bind = self.ranks.bind

    def step(self, *args):
        first, *others = self.ranks.together(lambda decoder: decoder.step(*args))
        for outputs in others:
            torch.testing.assert_close(outputs, first, rtol=0, atol=0, equal_nan=True)
        return first

    def burst(self, *args):
        bursts = self.ranks.together(lambda decoder: decoder.burst(*args))
        first, *others = (
            [row[:count].tolist() for row, count in zip(x.tokens, x.counts, strict=True)]
            for x in bursts
        )
        assert all(tokens == first for tokens in others)
        return first


def rig_of(model, ranks, sms=None, **options):
    sms = sms or (3 if model.device.type == "cpu" else None)
    return Rig(model, decoder=Agreeing(model, ranks, sms, **options))
