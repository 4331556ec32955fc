"""Penalties, logit_bias and min_tokens in a burst, on both executors."""

import functools
import random
from collections import Counter
from dataclasses import replace

import pytest
import torch
from cubins import decoder_on_demand
from models import make_model
from rig import Rig
from transformers import RepetitionPenaltyLogitsProcessor

from vllm_mpk import UnsupportedError
from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.ops.sample import _kept_tokens
from vllm_mpk.ops.sampling import Adjustment, AdjustmentTables, Sampling, perturb
from vllm_mpk.runtime.build import kernel_source
from vllm_mpk.targets.gpus import PRETEND

VOCABULARY, ENTRIES, BUDGET, PAST = 2003, 70, 6, 5
FILTERS = [
    {},
    {"temperature": 0.9},
    {"temperature": 0.7, "top_k": 3},
    {"temperature": 1.1, "top_k": 500},
    {"temperature": 0.7, "top_p": 0.8},
    {"temperature": 1.0, "top_k": 20, "top_p": 0.9, "min_p": 0.05},
]


@functools.cache
def shared_rig(device, card=None):
    model = make_model("qwen3", device, vocab_size=VOCABULARY, num_hidden_layers=1)
    graph = replace(trace_causal_lm(model), adjusts_logits=True)
    with pytest.MonkeyPatch.context() as patch:
        if card:
            patch.setenv(PRETEND, card)
        rig = Rig(model, decoder=decoder_on_demand(graph, 3 if device == "cpu" else None))
    tables = AdjustmentTables.empty(40, VOCABULARY, ENTRIES, model.device)
    rig.decoder.bind = functools.partial(rig.decoder.bind, tables=tables)
    return rig, tables


class Request:
    """Large biases leave a few tokens in the race, so that a burst repeats them."""

    def __init__(self, seed, tables):
        draw, self.tables = random.Random(seed), tables
        favourites = [0, VOCABULARY - 1, *draw.sample(range(1, VOCABULARY - 1), 3)]
        others = draw.sample(range(VOCABULARY), draw.choice([0, 27, ENTRIES - 5]))
        size = draw.choice([4, 8, 100])
        self.biases = {x: draw.uniform(-2, 2) for x in others}
        self.biases |= {x: size + draw.random() for x in favourites * (seed % 4 > 0)}
        self.prompt = [*draw.sample(favourites, 2), *draw.sample(range(VOCABULARY), 600)]
        self.output = [*draw.choices(favourites, k=2), *draw.choices(range(VOCABULARY), k=600)]
        self.stops = [*draw.sample(range(VOCABULARY), draw.choice([0, 40])), favourites[2]]
        adjustment = Adjustment(
            table_row=39 - seed,
            repetition=draw.choice([1, 1.02, 1.4, 0.7]),
            frequency=draw.choice([0, 0.3, -0.2]),
            presence=draw.choice([0, 1.5, -1]),
            biases=len(self.biases),
            stops=len(self.stops),
            min_length=PAST + draw.choice([0, 2, 4, 100]),
        )
        filters = FILTERS[seed % len(FILTERS)]
        self.sampling = Sampling(BUDGET, seed=seed, adjustment=adjustment, **filters)
        self._fill(*(x[adjustment.table_row] for x in tables))

    def _fill(self, counts, mask, bias_tokens, biases, stops):
        counts.copy_(torch.tensor(self.output).bincount(minlength=VOCABULARY))
        words = Counter()
        for token in set(self.prompt):
            words[token // 32] += 1 << token % 32
        mask.copy_(torch.tensor([words[x] for x in range(len(mask))]).int())
        lists = list(self.biases), list(self.biases.values()), self.stops
        for row, entries in zip((bias_tokens, biases, stops), lists, strict=True):
            row.fill_(7)  # An earlier request has left this.
            row[: len(entries)] = torch.tensor(entries)

    def next_token(self, logits, made):
        """Follows OpenAI's definitions, and transformers for the repetition penalty."""
        settings, sampling = self.sampling.adjustment, self.sampling.normalized(VOCABULARY)
        scores, position = logits.float().cpu().clone(), PAST + len(made)
        if settings:
            for token, bias in self.biases.items():
                scores[token] += bias
            if position + 1 < settings.min_length:
                scores[self.stops] = -torch.inf
            seen = torch.tensor([self.prompt + self.output + made])
            (scores,) = RepetitionPenaltyLogitsProcessor(float(settings.repetition))(
                seen, scores[None]
            )
            for token, count in Counter(self.output + made).items():
                scores[token] -= settings.frequency * count + settings.presence
        if not sampling.temperature:
            return int(scores.argmax())
        kept = _kept_tokens(scores, sampling)
        return int(kept[perturb(scores[kept], kept, sampling, position).argmax()])


@pytest.mark.emulated
@pytest.mark.parametrize(("rows", "card"), [(7, None), (32, None), (7, "rtx-5090")])
def test_a_burst_draws_what_single_steps_would(device, rows, card):
    """The smallest ring leaves the sampler a shorter histogram."""
    rig, tables = shared_rig(device, card)
    if card:
        assert "MPK_SMALL_SCRATCH" in kernel_source(rig.decoder.executors[0].program, 8)
    requests = [Request(seed, tables) for seed in range(rows)]
    for plain in requests[5::7]:
        plain.sampling = plain.sampling._replace(adjustment=None)
    rig.start([PAST] * rows, BUDGET)
    tokens = rig.decoder.burst([x.sampling for x in requests], PAST + 1).tokens.clone()
    for nth in range(BUDGET):
        if nth:
            rig.advance()
            rig.inputs.token_ids[:] = tokens[:, nth - 1]
        steps = zip(requests, rig.step().logits, tokens[:, :nth].tolist(), strict=True)
        assert [x.next_token(*step) for x, *step in steps] == tokens[:, nth].tolist()
    assert any(len(set(row)) < BUDGET for row in tokens.tolist())

    # The next launch keeps none of these adjustments.
    burst = rig.decoder.burst([Sampling()] * rows, PAST + BUDGET)
    assert torch.equal(burst.tokens[:, 0], burst.last.logits.argmax(-1))


@pytest.mark.emulated
def test_a_burst_keeps_each_iterations_raw_logits(device):
    rig, tables = shared_rig(device)
    samplings = [Request(1, tables).sampling, Sampling(BUDGET), Sampling(2)]
    rig.start([PAST] * 3, BUDGET)
    burst = rig.decoder.burst(samplings, PAST + 1, keeps_logits=True)
    assert burst.logits.shape == (3, BUDGET, VOCABULARY)
    for nth in range(BUDGET):
        live = burst.counts > nth
        if nth:
            rig.advance()
            rig.inputs.token_ids[live] = burst.tokens[live, nth - 1].int()
        assert torch.equal(burst.logits[live, nth], rig.step().logits[live])


@pytest.mark.parametrize("outside", [{"table_row": 40}, {"biases": 71}, {"stops": 71}])
def test_an_adjustment_outside_the_tables_is_refused(outside):
    rig = shared_rig("cpu")[0].start([3])
    with pytest.raises(ValueError, match="no bound tables hold"):
        rig.decoder.burst([Sampling(adjustment=Adjustment(0)._replace(**outside))], 4)


def test_tables_for_a_smaller_vocabulary_are_refused():
    tables = AdjustmentTables.empty(2, VOCABULARY - 1, 1, torch.device("cpu"))
    with pytest.raises(UnsupportedError, match="output_counts are not rows of at least 2003"):
        tables.require_fitting(VOCABULARY, torch.device("cpu"))
