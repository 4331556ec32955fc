"""Steps in which a request has several tokens, against transformers and one-token steps."""

from dataclasses import replace

import torch
from cubins import decoder_on_demand
from models import error_ratio
from rig import inputs_for

from vllm_mpk.runtime.decoder import LayerCache


class Verifier:
    """Feeds a rig's requests several of their tokens in one step, over a copy of its cache."""

    def __init__(self, rig, max_queries, graph=None, sms=None):
        self.rig = rig
        graph = replace(graph or rig.decoder.graph, max_queries=max_queries)
        self.decoder = decoder_on_demand(graph, sms)
        self.result = "hidden" if graph.prefills else "logits"

    def start(self, pasts, counts, **options):
        rig = self.rig.start(pasts, max(counts), **options)
        self.pasts, self.counts, self.cache = pasts, counts, rig.cache.clone()
        runs = zip(rig.tokens, pasts, counts, strict=True)
        tokens = [x[past : past + count] for x, past, count in runs]
        self.inputs = inputs_for(tokens, pasts, rig.inputs.block_table, rig.block_size)
        caches = {str(i): LayerCache(*layer.chunk(2, -1)) for i, layer in enumerate(self.cache)}
        self.decoder.bind(caches, self.inputs)
        return self

    def step(self, requests=None):
        longest = int(self.inputs.lengths.max())
        return self.decoder.step(sum(self.counts), longest, requests or len(self.counts))

    def rows_of(self, by_request):
        runs = zip(by_request, self.pasts, self.counts, strict=True)
        return torch.cat([x[past : past + count] for x, past, count in runs])

    def error(self, ours):
        rig, name = self.rig, self.result
        exact, stock = (self.rows_of(getattr(x, name) for x in y) for y in (rig.exact, rig.stock))
        return error_ratio(ours, exact, None if rig.is_exact else stock)

    def one_by_one(self, like):
        """Feeds the rig the same tokens in one-token steps, and returns results shaped `like`."""
        rig, results = self.rig, torch.full_like(like, torch.nan)
        for nth in range(max(self.counts)):
            rig.advance(min(nth, 1))
            is_live = torch.tensor(self.counts, device=rig.device) > nth
            rig.inputs.slots[~is_live] = -1
            rows = self.inputs.query_starts[:-1][is_live].long() + nth
            results[rows] = getattr(rig.step(), self.result)[is_live]
        return results

    def require_reference(self, results, cache):
        """With its own ties, a run must give the reference's results and exactly its FP8 values."""
        rig = self.rig
        rig.break_ties_as(cache)
        assert self.error(results) <= 1
        for row, (past, count) in enumerate(zip(self.pasts, self.counts, strict=True)):
            expected = rig.entries(row).float()
            expected[:, :, past + count :] = torch.nan
            torch.testing.assert_close(
                rig.held(cache, row), expected, rtol=0, atol=0, equal_nan=True
            )

    def require_match(self, pasts, counts, **options):
        """The kernel must also give the results and the KV of one-token steps, bit for bit."""
        ours, rig = getattr(self.start(pasts, counts, **options).step(), self.result), self.rig
        theirs = self.one_by_one(ours)
        our_kv, their_kv = self.cache[:, 1:].float(), rig.cache[:, 1:].float()
        if rig.has_ties:
            self.require_reference(ours, self.cache)
            self.require_reference(theirs, rig.cache)
            assert torch.equal(self.cache.float().isnan(), rig.cache.float().isnan())
            if not torch.equal(our_kv.nan_to_num(), their_kv.nan_to_num()):
                return  # They broke a tie differently, so each compares only with its reference.
        elif not rig.decoder.graph.mixtures:  # Rounding may choose other experts.
            assert self.error(ours) <= 1
        tolerance = {"rtol": 0, "atol": 2e-4 if rig.is_exact else 0}
        torch.testing.assert_close(ours, theirs, **tolerance)
        torch.testing.assert_close(our_kv, their_kv, equal_nan=True, **tolerance)
