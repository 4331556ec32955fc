"""Seeded traffic with everything at once, on a model with recurrent state and a small pool.

Requests have penalties and stops, and continue earlier texts. Meanwhile the switch flips, the cache
is reset and requests are aborted. Every token must still be the one that transformers would choose.
"""

import random
from collections import Counter

import pytest
import torch
from bursts import K, bursting, drain, scheduler_of
from engines import save
from hybrids import OPTIONS, make_hybrid, needs_hybrids
from vllm import SamplingParams

pytestmark = [needs_hybrids, pytest.mark.slow, pytest.mark.cpu]
EOS, FAVOURITES, LONGEST_PROMPT = 999, (3, 4, 5, 6), 60


def random_settings(draw):
    """With the biases, a few tokens compete, so each one's count matters."""
    choices = {
        "repetition_penalty": [1, 1.3],
        "frequency_penalty": [0, 0.4],
        "presence_penalty": [0, 0.7],
        "logit_bias": [None, {token: 4 + draw.random() for token in FAVOURITES}],
        "min_tokens": [0, 8],
        "max_tokens": range(12, 34),
        "stop_token_ids": [[], [], [*draw.sample(range(1000), 40), FAVOURITES[0]]],
        "stop": [[], [f"{draw.randrange(10)} w{draw.randrange(10)}" for _ in range(4)]],
    }
    return SamplingParams(temperature=0, **{name: draw.choice(x) for name, x in choices.items()})


def random_prompt(draw, texts):
    if texts and draw.random() < 0.7:
        return draw.choice(texts[-3:])[:LONGEST_PROMPT]
    return draw.choices(range(1000), k=draw.randrange(2, 30))


def assert_greedy_after_adjustments(model, request, settings):
    prompt, made = request.prompt_token_ids, list(request.outputs[0].token_ids)
    logits = model(torch.tensor([prompt + made])).logits[0, len(prompt) - 1 : -1]
    for nth, scores in enumerate(logits):
        for token, bias in (settings.logit_bias or {}).items():
            scores[token] += bias
        if nth < settings.min_tokens:
            scores[[EOS, *settings.stop_token_ids]] = -torch.inf
        seen, factor = list({*prompt, *made[:nth]}), settings.repetition_penalty
        scores[seen] = torch.where(scores[seen] > 0, scores[seen] / factor, scores[seen] * factor)
        for token, count in Counter(made[:nth]).items():
            scores[token] -= settings.frequency_penalty * count + settings.presence_penalty
        assert scores.max() - scores[made[nth]] < 1e-3, (request.request_id, nth)


def test_every_token_is_right_under_flips_resets_preemptions_and_aborts(tmp_path):
    model, draw = make_hybrid("lfm2", eos_token_id=EOS), random.Random(0)
    options = OPTIONS | {"max_num_seqs": 4, "max_model_len": 96, "num_gpu_blocks_override": 28}
    live, texts, hits, preemptions = {}, [], 0, 0
    with bursting(save(model, tmp_path), True, penalties=True, **options) as engine:
        core = engine.llm.llm_engine
        for step in range(50):
            if len(live) < 2 or (len(live) < 4 and draw.random() < 0.2):
                live[str(step)] = settings = random_settings(draw)
                prompt = {"prompt_token_ids": random_prompt(draw, texts)}
                core.add_request(str(step), prompt, settings)
            engine.enable(draw.random() > 0.15)
            if step % 21 == 11:
                assert core.reset_prefix_cache(reset_running_requests=True)
            if step % 21 == 17:
                core.abort_request([live.popitem()[0]])
            preemptions += any(x.num_preemptions for x in scheduler_of(engine).running)
            for request in filter(lambda x: x.finished, core.step()):
                assert_greedy_after_adjustments(model, request, live.pop(request.request_id))
                texts.append([*request.prompt_token_ids, *request.outputs[0].token_ids])
                hits += bool(request.num_cached_tokens)
        core.abort_request(list(live))
        drain(engine)
        status = engine.status()
    assert len(texts) > 5 and hits and preemptions and status["bursts"][K]
    assert status["fallbacks"]["disabled"] and not any(status["engine_sampled"].values())
