"""Runs whole rounds of speculation on one decoder."""

import functools
from dataclasses import replace

import torch
from cubins import decoder_on_demand
from models import make_model
from rig import Rig, inputs_for
from speculating import make_drafter, trace_round

from vllm_mpk.runtime.decoder import LayerCache


class Speculator:
    """Drives rounds as an engine would. The drafter's KV starts as noise, in blocks of its own."""

    def __init__(self, device, kind, drafts, sms=None, **options):
        self.rig, self.drafts, self.drafter = shared_rig(device), drafts, make_drafter(device)
        graph = trace_round(self.rig.model, self.drafter, kind, drafts)
        self.decoder = decoder_on_demand(replace(graph, **options), sms)

    def start(self, pasts, room):
        rig = self.rig.start(pasts, room + 2 * self.drafts + 2)
        self.table, self.cache = rig.inputs.block_table, rig.cache.clone()
        self.made = [[] for _ in pasts]
        self.history = torch.zeros(len(pasts), max(map(len, rig.tokens)), dtype=torch.int)
        for row, (tokens, past) in enumerate(zip(rig.tokens, pasts, strict=True)):
            self.history[~row, : past + 1] = tokens[: past + 1]
        self.history = self.history.to(rig.device)
        self.drafter_table = len(self.cache[0]) - 1 - self.table
        noise = torch.randn(self.cache[0].shape, generator=torch.Generator().manual_seed(0))
        self.drafter_cache = noise.to(self.cache)
        return self

    def stage(self, drafts):
        rig = self.rig
        pasts = [past + len(x) for past, x in zip(rig.pasts, self.made, strict=True)]
        lasts = [
            [int(x[past]), *made][-1]
            for x, past, made in zip(rig.tokens, rig.pasts, self.made, strict=True)
        ]
        tokens = [torch.tensor([last, *own]) for last, own in zip(lasts, drafts, strict=True)]
        self.inputs = inputs_for(tokens, pasts, self.table, rig.block_size)
        self.caches = {str(i): LayerCache(*x.chunk(2, -1)) for i, x in enumerate(self.cache)}
        self.caches["9"] = LayerCache(*self.drafter_cache.chunk(2, -1), self.drafter_table)

    def run(self, drafts, samplings, rounds=1, acceptance=()):
        self.stage(drafts)
        self.decoder.bind(self.caches, self.inputs, {"history": self.history})
        longest, rows = int(self.inputs.lengths.max()), range(len(drafts))[::-1]
        result = self.decoder.speculate(samplings, rounds, longest, acceptance, rows)
        for made, own, count in zip(self.made, result.tokens, result.counts, strict=True):
            made += own[:count].tolist()
        return result

    def plain(self, samplings):
        """Returns each request's tokens without speculation."""
        rig = self.rig
        burst = rig.decoder.burst([x._replace(budget=16) for x in samplings], max(rig.pasts) + 1)
        return burst.tokens.tolist()

    def drafter_kv(self, cache, request, length):
        at = torch.arange(length, device=cache.device)
        return cache[self.drafter_table[request, at // 16].long(), :, at % 16].transpose(0, 1)


@functools.cache
def shared_rig(device):
    return Rig(make_model("qwen3", device))


def spoiled(tokens, index):
    return [(x + 1) % 1000 if nth == index else x for nth, x in enumerate(tokens)]
