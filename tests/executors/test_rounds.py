"""Whole rounds of speculation, against plain bursts and against drafters in transformers."""

import functools
from dataclasses import replace
from itertools import accumulate
from operator import mul

import pytest
import torch
from cubins import decoder_on_demand
from harness.sharding import caches_of, shard
from harness.side_by_side import SideBySide
from models import SPLIT_FROM, error_ratio
from rig import passing
from speculating import MASK, STATE_SHARE, VOCABULARY, make_drafter, token_offsets, trace_round
from speculator import Speculator, spoiled
from transformers import DynamicCache

from vllm_mpk.ir.graph import Rank
from vllm_mpk.ops.sampling import Sampling
from vllm_mpk.runtime import build
from vllm_mpk.runtime.decoder import Decoder, LayerCache

PASTS = [14, 61, 3, SPLIT_FROM - 5]


@functools.cache
def speculator_for(device, kind, drafts):
    return Speculator(device, kind, drafts)


GREEDY = [Sampling(budget=100)] * len(PASTS)
SAMPLED = [
    Sampling(100, temperature=1.0, seed=1),
    Sampling(100, temperature=0.7, top_k=20, seed=2),
    Sampling(100, temperature=1.5, top_p=0.8, min_p=0.01, seed=3),
    Sampling(100),
]


@pytest.mark.parametrize("kind", ["ngram", "autoregressive", "parallel"])
@pytest.mark.parametrize("samplings", [GREEDY, SAMPLED], ids=["greedy", "sampled"])
def test_a_round_accepts_up_to_the_first_wrong_draft(device, kind, samplings):
    speculator = speculator_for(device, kind, 3).start(PASTS, 16)
    truth = speculator.plain(samplings)
    result = speculator.run([spoiled(x[:3], nth) for nth, x in enumerate(truth)], samplings)
    assert result.accepted.tolist() == [[0], [1], [2], [3]]
    assert speculator.made == [x[: nth + 1] for nth, x in enumerate(truth)]


@pytest.mark.parametrize("drafts", [1, pytest.param(4, marks=pytest.mark.emulated), 7])
@pytest.mark.parametrize("samplings", [GREEDY, SAMPLED], ids=["greedy", "sampled"])
def test_rounds_make_the_targets_own_tokens_and_kv_at_any_depth(device, drafts, samplings):
    """The history holds the right answer with a flaw, so the look-up is right only at times."""
    pasts = [40, 61, 30, SPLIT_FROM - 5]
    speculator = speculator_for(device, "ngram", drafts).start(pasts, 16 + drafts)
    truth = speculator.plain(samplings)
    for row, tokens in enumerate(truth):
        speculator.history[~row, :16] = torch.tensor(spoiled(tokens, 5 + row))
    samplings = [x._replace(budget=16 - drafts) for x in samplings]
    result = speculator.run([[-1] * drafts] * 4, samplings, rounds=12)
    assert all(len(x) >= 16 - drafts for x in speculator.made)
    assert speculator.made == [x[: len(y)] for x, y in zip(truth, speculator.made, strict=True)]
    assert {-1, 0, drafts} <= set(result.accepted.flatten().tolist())
    assert (result.accepted + 1).sum(1).tolist() == result.counts.tolist()
    for row, (past, made) in enumerate(zip(pasts, speculator.made, strict=True)):
        at = torch.arange(past + len(made), device=device)
        at = slice(None), speculator.table[row, at // 16].long(), slice(None), at % 16
        tolerance = {"rtol": 0, "atol": 2e-4 if speculator.rig.is_exact else 0}
        torch.testing.assert_close(speculator.cache[at], speculator.rig.cache[at], **tolerance)


LOOK_UPS = {
    "the longest match wins": ([1, 2, 3, 7, 8, 9, 4, 2, 3, 5, 5, 5, 1, 2, 3], [7, 8, 9]),
    "the latest of equals wins": ([2, 3, 7, 8, 9, 2, 3, 4, 5, 6, 1, 2, 3], [4, 5, 6]),
    "a longer match counts as the longest": (
        [5, 4, 1, 2, 3, 7, 4, 1, 2, 3, 5, 4, 1, 2, 3],
        [5, 4, 1],
    ),
    "one token is too short a match": ([3, 7, 8, 9, 2, 3], [3, 3, 3]),
    "the last token fills what the history lacks": ([9, 2, 3, 2, 3], [2, 3, 3]),
    "a match may lie far back": ([6, 2, 3, 7, 8, 9, *[5] * 2100, 2, 3], [7, 8, 9]),
}


@pytest.mark.parametrize("case", LOOK_UPS)
def test_a_look_up_proposes_what_followed_the_best_match(device, case):
    """3 stands for the token that the round makes. Matches have two to four tokens."""
    history, expected = LOOK_UPS[case]
    speculator = speculator_for(device, "ngram", 3).start([len(history) - 2], 16)
    made = speculator.plain(GREEDY[:1])[0][0]
    history, expected = ([made if x == 3 else made + x for x in xs] for xs in (history, expected))
    speculator.history[0, : len(history) - 1] = torch.tensor(history[:-1])
    assert speculator.run([[-1] * 3], GREEDY[:1]).drafts.tolist() == [expected]
    assert speculator.history[0, : len(history)].tolist() == history


@pytest.mark.parametrize(
    "kind", [pytest.param(x, marks=pytest.mark.emulated) for x in ("autoregressive", "parallel")]
)
def test_drafts_and_the_drafters_kv_match_transformers(device, kind):
    speculator = speculator_for(device, kind, 3).start(PASTS, 16)
    before, truth = speculator.drafter_cache.clone(), speculator.plain(GREEDY)
    result = speculator.run([spoiled(x[:3], nth) for nth, x in enumerate(truth)], GREEDY)
    offsets, states = token_offsets(speculator.drafter), result.last.hidden.view(4, 4, -1)
    chosen = torch.arange(VOCABULARY, device=device) + offsets

    def by_transformers(drafter, request):
        """Feeds it the kernel's drafts, and returns its logits for each of them, and its KV."""
        made, drafts = speculator.made[request], result.drafts[request].tolist()
        past = PASTS[request] + (len(made) if kind == "parallel" else 0)
        cache, kv = DynamicCache(), speculator.drafter_kv(before, request, past)
        cache.update(*kv[None].to(drafter.dtype).chunk(2, -1), 0)

        def forward(tokens, state=0, **options):
            embedded = drafter.model.embed_tokens(torch.tensor([tokens], device=device))
            inputs = embedded + STATE_SHARE * state
            return drafter.model(inputs_embeds=inputs, **passing(cache, drafter), **options)[0]

        if kind == "parallel":
            sees_all = torch.ones(1, 1, 4, past + 4, dtype=torch.bool, device=device)
            hidden = forward([made[-1], *[MASK] * 3], attention_mask=sees_all)[0, 1:]
        else:
            hidden = forward(made, states[request, : len(made)].to(drafter.dtype))[0, -1:]
            for token in drafts[:-1]:
                hidden = torch.cat([hidden, forward([token], hidden[-1])[0]])
        kv = torch.cat([cache.layers[0].keys[0], cache.layers[0].values[0]], -1)
        return drafter.lm_head(hidden).float(), kv.float(), past

    exact_drafter = make_drafter(device, torch.float32)
    for request, drafts in enumerate(result.drafts):
        logits, exact, past = by_transformers(exact_drafter, request)
        picked = logits[chosen == drafts[:, None]]
        assert (logits.amax(1) - picked).max() <= (1e-4 if speculator.rig.is_exact else 0.05)
        stock = None if speculator.rig.is_exact else by_transformers(speculator.drafter, request)[1]
        ours = speculator.drafter_kv(speculator.drafter_cache, request, exact.shape[1])
        by_position = [
            x if x is None else x[:, past:].transpose(0, 1).flatten(1) for x in (ours, exact, stock)
        ]
        assert error_ratio(*by_position) <= 1
        now, then = (
            speculator.drafter_kv(x, request, past + 12) for x in (speculator.drafter_cache, before)
        )
        assert (now != then).any(2).any(0).nonzero()[:, 0].tolist() == [
            *range(past, exact.shape[1])
        ]


@pytest.mark.parametrize(
    "kind", ["ngram", pytest.param("autoregressive", marks=pytest.mark.emulated), "parallel"]
)
def test_rounds_in_one_launch_equal_a_launch_for_each(device, kind):
    speculator, rates, first = speculator_for(device, kind, 3), (0.7,) * 3, [[5, 6, 7]] * 4
    whole = speculator.start(PASTS, 20).run(first, SAMPLED, 5, rates)
    made, caches = speculator.made, (speculator.cache, speculator.drafter_cache)
    assert set(whole.accepted.flatten().tolist()) == {0, 1, 2, 3}

    speculator.start(PASTS, 20)
    drafts = first
    for _ in range(5):
        drafts = speculator.run(drafts, SAMPLED, 1, rates).drafts.tolist()
    assert (speculator.made, drafts) == (made, whole.drafts.tolist())
    tolerance = {"rtol": 0, "atol": 2e-4 if speculator.rig.is_exact else 0, "equal_nan": True}
    torch.testing.assert_close((speculator.cache, speculator.drafter_cache), caches, **tolerance)


@pytest.mark.parametrize("kind", ["ngram", "autoregressive"])
def test_a_request_runs_no_round_after_a_stop_its_budget_or_as_padding(device, kind):
    speculator = speculator_for(device, kind, 3).start(PASTS, 16)
    truth = speculator.plain(GREEDY)
    drafts = [truth[0][:3], spoiled(truth[1][:3], 1), truth[2][:3], truth[3][:3]]
    # The first stop is among the accepted drafts. The others are a rejected draft and its draw.
    unused_draw = int(speculator.run(drafts, GREEDY).last.logits[6].argmax())
    stops = [(truth[0][1],), (drafts[1][1], unused_draw)]
    speculator.start(PASTS, 16)
    samplings = [*(Sampling(100, stops=x) for x in stops), Sampling(4), Sampling(5)]
    result = speculator.run(drafts, samplings, rounds=2)
    assert (result.accepted >= 0).tolist() == [[True, x] for x in (False, True, False, True)]
    assert speculator.made[0] == truth[0][:4]

    speculator.inputs.slots[:4] = -1
    blocks = speculator.table[0, :2].long()
    speculator.cache[:, blocks] = speculator.drafter_cache[speculator.drafter_table[0, :2]] = 7
    result = speculator.decoder.speculate(samplings, 2, max(PASTS) + 4, (), range(4))
    assert (result.counts[0], result.accepted[0].tolist()) == (0, [-1, -1])
    assert (speculator.cache[:, blocks] == 7).all()
    assert (speculator.drafter_cache[speculator.drafter_table[0, :2]] == 7).all()


def test_synthetic_acceptance_has_its_rates_and_never_takes_a_missing_draft(device):
    speculator, rates = speculator_for(device, "ngram", 3), (0.9, 0.3, 0.8)
    samplings = [Sampling(100, seed=seed) for seed in range(8)]
    result = speculator.start([5] * 8, 64).run([[1, 2, 3]] * 8, samplings, 16, rates)
    for nth, share in enumerate(accumulate(rates, mul)):
        assert abs((result.accepted > nth).float().mean() - share) < 0.1
    result = speculator.start([5], 4).run([[1, -1, 3]], samplings[:1], 1, (1.0,) * 3)
    assert result.accepted.tolist() == [[1]] and speculator.made[0][0] == 1


@pytest.mark.parametrize("kind", ["ngram", "autoregressive", "parallel"])
def test_delays_change_no_bit_of_a_launch(device, kind, monkeypatch):
    """On a GPU warps sleep at random. The other executors take a new order each time."""
    source = build.kernel_source
    monkeypatch.setattr(
        build, "kernel_source", lambda *x, **y: f"#define MPK_JITTER 4\n{source(*x, **y)}"
    )
    speculator = Speculator(device, kind, 3).start(PASTS, 16)
    first = speculator.run([[5, 6, 7]] * 4, SAMPLED, 4, (0.7,) * 3)
    expected = first.accepted, first.drafts, first.last.logits.clone()
    for _ in range(500 if device == "cuda" else 2):
        again = speculator.decoder.speculate(SAMPLED, 4, max(PASTS) + 4, (0.7,) * 3, [3, 2, 1, 0])
        assert all(map(torch.equal, (again.accepted, again.drafts, again.last.logits), expected))


@pytest.mark.parametrize("kind", ["ngram", "autoregressive"])
def test_ranks_agree_and_make_the_targets_own_tokens(device, kind):
    speculator = speculator_for(device, kind, 3).start(PASTS[:3], 16)
    rig, samplings = speculator.rig, SAMPLED[:3]
    ranks = SideBySide(rig.model, 2, sms=4, max_rows=3, max_context=128)
    ranks.bind({str(i): LayerCache(*x.chunk(2, -1)) for i, x in enumerate(rig.cache)}, rig.inputs)
    bursts = [x._replace(budget=16) for x in samplings]
    truth = ranks.together(lambda x: x.burst(bursts, 62))[0].tokens.tolist()

    graphs = [
        trace_round(shard(rig.model, x), shard(speculator.drafter, x), kind, 3, x)
        for x in (Rank(0, 2), Rank(1, 2))
    ]
    ranks.decoders = [Decoder(replace(x, max_rows=12, max_context=128), 4) for x in graphs]
    ranks.connect()
    speculator.stage([spoiled(x[:3], 3 - nth) for nth, x in enumerate(truth)])
    for decoder in ranks.decoders:
        caches = caches_of(decoder.graph.rank, speculator.caches)
        caches["9"] = caches["9"]._replace(block_table=speculator.drafter_table)
        decoder.bind(caches, speculator.inputs, {"history": speculator.history.clone()})
    first, second = ranks.together(lambda x: x.speculate(samplings, 3, 65, (), [2, 1, 0]))
    assert first.accepted[:, 0].tolist() == [3, 2, 1]
    assert torch.equal(first.drafts, second.drafts)
    for result in (first, second):
        for tokens, count, own in zip(result.tokens, result.counts, truth, strict=True):
            assert tokens[:count].tolist() == own[:count]


def test_a_graph_is_run_only_as_what_it_is():
    speculator = speculator_for("cpu", "ngram", 3)
    with pytest.raises(ValueError, match="cannot end at the logits"):
        speculator.decoder.step(4, 10, 1)
    with pytest.raises(ValueError, match="do not suit 0 drafts"):
        speculator.rig.decoder.speculate([Sampling()], 1, 10)
    with pytest.raises(ValueError, match="leave the drafter out"):
        decoder_on_demand(replace(speculator.rig.decoder.graph, max_queries=2)).burst([], 1)
