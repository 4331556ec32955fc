"""Sampling and bursts, on both executors."""

import functools
import math
import random

import pytest
import torch
from models import SPLIT_FROM, make_model
from rig import Rig

from vllm_mpk import _C
from vllm_mpk.ops.sample import _kept_tokens
from vllm_mpk.ops.sampling import Sampling, perturb

CHAT = Sampling(temperature=0.7, top_p=0.8, top_k=20)
SETTINGS = {
    "temperature": Sampling(temperature=1.3),
    "top-k": Sampling(temperature=1.0, top_k=7),
    "top-p": Sampling(temperature=1.0, top_p=0.7),
    "min-p": Sampling(temperature=0.9, min_p=0.1),
    "chat": CHAT,
    "all": Sampling(temperature=1.5, top_k=30, top_p=0.9, min_p=0.05),
}


@functools.cache
def shared_rig(device, vocabulary=1000, layers=2, dtype=None):
    return Rig(make_model("qwen3", device, dtype, vocab_size=vocabulary, num_hidden_layers=layers))


def with_logits(device, logits, dtype=None):
    """Sixteen equal rows whose logits are about these, and the logits as they come out."""
    rig = shared_rig(device, len(logits), 1, dtype).start([0] * 16)
    rig.inputs.token_ids[:] = 1
    hidden = rig.step().hidden[0].float()
    rig.model.lm_head.weight[:] = logits.to(device)[:, None] * hidden / hidden.square().sum()
    return rig, rig.step().logits[0].float().cpu()


def draw(rig, sampling, seeds, rows=16):
    batches = [
        [sampling._replace(seed=seed) for seed in seeds[i : i + rows]]
        for i in range(0, len(seeds), rows)
    ]
    return torch.cat([rig.decoder.burst(batch, 1).tokens[:, 0] for batch in batches]).cpu()


def exact_distribution(logits, sampling):
    from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    scores = logits[None].double() / sampling.temperature
    for warper in (
        MinPLogitsWarper(sampling.min_p),
        TopKLogitsWarper(sampling.top_k or len(logits)),
        TopPLogitsWarper(sampling.top_p),
    ):
        scores = warper(None, scores)
    return scores[0].softmax(0)


def chi_squared_p(tokens, distribution):
    counts, expected = tokens.bincount(minlength=len(distribution)), distribution * len(tokens)
    if counts[expected == 0].any():
        return 0
    common = expected >= 5
    cells = [torch.cat([x[common], x[~common].sum()[None]]) for x in (counts, expected)]
    counts, expected = (x[cells[1] > 0] for x in cells)
    statistic = ((counts - expected).square() / expected).sum()
    return torch.special.gammaincc(torch.tensor((len(counts) - 1) / 2), statistic / 2).item()


@pytest.mark.slow
@pytest.mark.parametrize("sampling", SETTINGS.values(), ids=SETTINGS)
def test_frequencies_fit_the_exact_distribution(device, sampling):
    order = torch.randperm(61, generator=torch.Generator().manual_seed(0))
    rig, logits = with_logits(device, torch.linspace(4, -8, 61)[order])
    tokens = draw(rig, sampling, range(16000 if device == "cuda" else 2400))
    assert chi_squared_p(tokens, exact_distribution(logits, sampling)) > 1e-3
    wrong = sampling._replace(temperature=sampling.temperature * 1.5)
    assert chi_squared_p(tokens, exact_distribution(logits, wrong)) < 1e-3


def test_top_p_is_exact_on_flat_logits(device):
    rig, _ = with_logits(device, torch.zeros(61))
    tokens = draw(rig, Sampling(temperature=1.0, top_p=0.5), range(480))
    assert tokens.unique().tolist() == list(range(31))


def test_top_p_is_taken_in_float32(device):
    rig, _ = with_logits(device, torch.zeros(61))
    assert draw(rig, CHAT, range(320)).unique().tolist() == list(range(17))  # 0.8 rounds up


@pytest.mark.gpu
@pytest.mark.parametrize("sampling", [Sampling(), SETTINGS["temperature"], CHAT])
def test_rows_past_the_vocabulary_never_win(sampling):
    """Only the kernel loads logits in vectors that reach past the last token."""
    rig, _ = with_logits("cuda", torch.tensor([-90.0] * 60 + [-20.0]))
    assert draw(rig, sampling, range(16)).unique().tolist() == [60]


def test_greedy_takes_the_first_of_equal_logits(device):
    rig, _ = with_logits(device, (torch.arange(61) % 20 == 19).float())
    assert draw(rig, Sampling(), range(16)).unique().tolist() == [19]


@pytest.mark.gpu
@pytest.mark.parametrize("spread", [0, 1e-2, 1, 4, 40])
@pytest.mark.parametrize("vocabulary", [1001, 151936])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_kernel_draws_what_sorting_draws(vocabulary, spread, dtype):
    noise = torch.randn(vocabulary, generator=torch.Generator().manual_seed(0))
    rig, logits = with_logits("cuda", spread * (noise - 1), dtype)
    for sampling in [
        *SETTINGS.values(),
        *(CHAT._replace(top_k=k) for k in (0, 1, 120, 132, 133, 900, vocabulary - 1)),
        CHAT._replace(top_p=1e-6, top_k=0),
        CHAT._replace(top_p=1e-50, top_k=0),
        CHAT._replace(temperature=0.01, min_p=1.0),
        CHAT._replace(temperature=1e30),
    ]:
        seeds = [(-3) ** power for power in range(8, 40)]
        kept = _kept_tokens(logits, sampling.normalized(vocabulary))
        scores = (perturb(logits[kept], kept, sampling._replace(seed=seed), 0) for seed in seeds)
        expected = [kept[x.argmax()] for x in scores]
        for rows in (8, 16):  # The kernel for 8 rows may have a radix select with fewer bins.
            assert draw(rig, sampling, seeds, rows).tolist() == expected, sampling


NEAR_LIMITS = [5e-324, 1e-50, 1e-45, 1e-38, 1e-9, 0.3, 1 - 1e-7, 1 - 1e-12]
EXTREMES = {  # transformers takes any positive temperature, and vLLM 0.26 any stop token
    "temperature": [0, -0.0, 5e-324, 1e-40, 1e-38, 1e-19, 0.01, 1, 2, 1e19, 1e39, math.inf],
    "top_k": [-1, 0, 0, 1, 2, 60, 61, 2**31, 2**32 + 1, 2**70],
    "top_p": [0, *NEAR_LIMITS, *[1] * 8, math.nan],
    "min_p": [*[0] * 8, *NEAR_LIMITS, 1],
    "seed": [0, -1, 2**31, 2**32, 2**63 - 1, -(2**63), 2**64 - 1, 3**50],
    "stops": [(), (-1,), (61, 2**31), (-(2**63), 2**64), tuple(range(-200, 200))],
}


def extreme_batches(count):
    choose = random.Random(0).choice
    for _ in range(count):
        yield [Sampling(**{k: choose(values) for k, values in EXTREMES.items()}) for _ in range(16)]


def right_tokens(logits, sampling):
    """The exact draw, in float64. A cut that is within rounding may fall on either side."""
    ordered, tokens = logits.double().sort(descending=True)
    if not sampling.temperature:
        return {int(tokens[0])}
    log_mass = (ordered - ordered[0]) / min(sampling.temperature, 1e300)
    scores = log_mass + perturb(
        torch.zeros(len(tokens)), tokens, sampling._replace(temperature=1), 0
    )
    top_p, min_p = torch.tensor([sampling.top_p, sampling.min_p], dtype=torch.float32).double()

    def kept(slack):
        mass = log_mass[log_mass >= min_p.log() * slack].exp()
        mass = mass[: min(sampling.top_k, len(mass))] if sampling.top_k > 0 else mass
        return (
            1 + int((mass.cumsum(0) < top_p * slack * mass.sum())[:-1].sum())
            if top_p < 1
            else len(mass)
        )

    return {int(tokens[scores[:count].argmax()]) for count in range(kept(0.999), kept(1.001) + 1)}


@pytest.mark.emulated
def test_extreme_settings_draw_what_exact_arithmetic_draws(device):
    order = torch.randperm(61, generator=torch.Generator().manual_seed(0))
    rig, logits = with_logits(device, torch.linspace(9, -3, 61)[order])
    for batch in extreme_batches(30):
        tokens = rig.decoder.burst(batch, 1).tokens[:, 0].tolist()
        for sampling, token in zip(batch, tokens, strict=True):
            assert token in right_tokens(logits, sampling), sampling


def test_stop_tokens_outside_the_vocabulary_neither_stop_a_row_nor_crowd_out_one_that_does(device):
    rig, _ = with_logits(device, torch.arange(61.0))
    outside = (60 + 2**32, 60 - 2**32, 2**70, *range(-20, 0), *range(61, 80))
    batch = [Sampling(budget=2, stops=outside), Sampling(budget=2, stops=(*outside, 60))]
    assert rig.decoder.burst(batch, 1).counts.tolist() == [2, 1]


@pytest.mark.parametrize("logit", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_finite_still_give_a_real_token(device, logit):
    rig, _ = with_logits(device, torch.full((61,), logit))
    for batch in ([Sampling(), *SETTINGS.values()], *extreme_batches(4)):
        assert set(rig.decoder.burst(batch, 1).tokens[:, 0].tolist()) <= set(range(61))


def decode(rig, pasts, samplings, total, burst):
    """Tokens and the cache after `total` tokens a row, `burst` at a time."""
    rig.start(pasts, steps=total + 1)
    made = []
    for done in range(0, total, burst):
        budget = min(burst, total - done)
        batch = [sampling._replace(budget=budget) for sampling in samplings]
        made.append(rig.decoder.burst(batch, max(rig.pasts) + 1).tokens)
        rig.advance(budget)
        rig.inputs.token_ids[:] = made[-1][:, -1]
    return torch.cat(made, 1), rig.cache.nan_to_num(7)


@pytest.mark.parametrize("pasts", [[9, 0, 30], [SPLIT_FROM - 6, 15, 70]], ids=["short", "split"])
def test_tokens_and_kv_do_not_depend_on_the_burst_length(device, pasts):
    rig = shared_rig(device)
    samplings = [Sampling(), CHAT._replace(seed=5), Sampling(temperature=1.0, seed=-1)]
    tokens, cache = decode(rig, pasts, samplings, 20, 1)
    for burst in (2, 7, _C.MAX_BURST):
        other_tokens, other_cache = decode(rig, pasts, samplings, 20, burst)
        assert torch.equal(other_tokens, tokens) and torch.equal(other_cache, cache)


@pytest.mark.emulated
def test_a_burst_matches_transformers_on_its_own_tokens(device):
    rig = shared_rig(device).start([12, 40], steps=8)
    burst = rig.decoder.burst([Sampling(budget=7), CHAT._replace(budget=7)], 41)
    assert burst.tokens[0, -1] == burst.last.logits[0].argmax()
    for tokens, past, sampled in zip(rig.tokens, rig.pasts, burst.tokens, strict=True):
        tokens[past + 1 :] = sampled
    rig.run_references()
    rig.advance(6)
    assert rig.error(burst.last) <= 1


@pytest.mark.parametrize("offset", range(6))
def test_a_row_stops_while_the_others_go_on(device, offset):
    rig, hot = shared_rig(device), Sampling(budget=6, temperature=5.0)
    free = rig.start([13, 14, 15, 3], steps=6).decoder.burst([hot] * 4, 16).tokens
    rig.start([13, 14, 15, 3], steps=6).inputs.slots[3] = -1
    stopped = hot._replace(stops=(5000, free[0, offset].item()))
    burst = rig.decoder.burst([stopped, hot._replace(budget=offset + 1), hot, hot], 16)
    counts = [free[0].tolist().index(stopped.stops[1]) + 1, offset + 1, 6, 0]
    assert burst.counts.tolist() == counts
    for row, count in enumerate(counts):
        assert torch.equal(burst.tokens[row, :count], free[row, :count])
    written = (~rig.cache[0, :, 0, :, 0].isnan()).sum()
    assert written == 13 + 14 + 15 + 3 + sum(counts)


@pytest.mark.gpu
def test_a_repeated_burst_is_bit_identical():
    rig = shared_rig("cuda").start([500, 33, 64] * 4, steps=16)
    samplings = [CHAT._replace(budget=16, seed=row) for row in range(12)]
    untouched = rig.cache.clone()
    first = rig.decoder.burst(samplings, 501)
    logits = first.last.logits.clone()
    for _ in range(200):
        rig.cache.copy_(untouched)  # so that KV read too early is NaN
        again = rig.decoder.burst(samplings, 501)
        assert torch.equal(again.tokens, first.tokens) and torch.equal(again.last.logits, logits)
