"""Logprobs in bursts. vLLM's own sampler, a step at a time, is the reference."""

from collections import Counter

import pytest
import torch
from bursts import K, bursting, drain, expecting_bursts, generate, seen, single_stepped
from engines import FEW, ON_GPU, prompts, save
from models import make_model
from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind

from vllm_mpk.engines.vllm import releases
from vllm_mpk.engines.vllm.engine_core import token_bursts

pytestmark = pytest.mark.skipif(
    releases.series() < releases.FIRST_ADJUSTING, reason="this vLLM samples them"
)
MODES = ["raw_logprobs", "processed_logits"]
if not ON_GPU:
    MODES += [pytest.param(x, marks=pytest.mark.slow) for x in ("raw_logits", "processed_logprobs")]
FILTERED = {"logprobs": 2, "temperature": 0.8, "top_k": 5, "seed": 2}
PENALISED = {"logprobs": 1, "temperature": 0, "frequency_penalty": 1.5, "logit_bias": {7: 9.0}}


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return save(make_model("qwen3"), tmp_path_factory.mktemp("qwen3"))


def scores(requests):
    """Lists each step's tokens, with their ranks and logprobs."""
    steps = (step for x in requests for step in x.outputs[0].logprobs or ())
    return [(token, x.rank, x.logprob) for step in steps for token, x in step.items()]


def assert_scored_alike(ours, theirs):
    assert seen(ours) == seen(theirs)
    ours, theirs = (torch.tensor(scores(x)) for x in (ours, theirs))
    if ON_GPU:  # Of equal logits, which bfloat16 has, top-k may take either.
        ours, theirs = ours[:, 2].unique(), theirs[:, 2].unique()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


class TestEachMode:
    @pytest.fixture(scope="class", params=MODES)
    @staticmethod
    def engine(request, checkpoint):
        options = {"penalties": True, "logprobs_mode": request.param, **FEW}
        with bursting(checkpoint, request.param.endswith("probs"), **options) as engine:
            generate(engine, prompts(3), max_tokens=1)  # The scheduler learns of the worker.
            yield engine

    def test_tokens_ranks_and_scores_are_those_of_single_steps(self, engine):
        (free,) = generate(engine, prompts(6), max_tokens=5, temperature=0)
        each = [
            {"logprobs": 3, "temperature": 0, "stop_token_ids": free.outputs[0].token_ids[-1:]},
            {"temperature": 0.7, "top_p": 0.9, "seed": 3},
            {"logprobs": 0, "temperature": 1.7, "seed": 1},
            {"logprob_token_ids": [4, 900], "temperature": 0, "max_tokens": 4},
        ]
        if engine.llm.model_config.logprobs_mode.startswith("raw"):
            each += [FILTERED, PENALISED]
        inputs, before = prompts(6) * len(each), engine.status()["engine_sampled"]
        with expecting_bursts(engine):
            ours = generate(engine, inputs, each, max_tokens=12)
        assert engine.status()["engine_sampled"] == before
        assert ours[0].outputs[0].finish_reason == "stop" and ours[1].outputs[0].logprobs is None
        assert max(rank for _, rank, _ in scores(ours[2:3])) > 3
        assert_scored_alike(ours, single_stepped(engine, inputs, each, max_tokens=12))

    @pytest.mark.parametrize("settings", [FILTERED, PENALISED], ids=["filtered", "penalised"])
    def test_only_processed_scores_with_such_settings_need_vllms_sampler(self, engine, settings):
        before = Counter(engine.status()["engine_sampled"])
        generate(engine, prompts(5), max_tokens=4, **settings)
        is_raw = engine.llm.model_config.logprobs_mode.startswith("raw")
        added = Counter(engine.status()["engine_sampled"]) - before
        assert added == ({} if is_raw else {"logprobs": 3})

    def test_each_streamed_token_has_its_own_scores(self, engine):
        core, settings = engine.llm.llm_engine, {"max_tokens": 10, "temperature": 0, "logprobs": 1}
        sampling = SamplingParams(output_kind=RequestOutputKind.DELTA, ignore_eos=True, **settings)
        core.add_request("streamed", {"prompt_token_ids": prompts(5)[0]}, sampling)
        chunks = []
        with expecting_bursts(engine):
            while core.has_unfinished_requests():
                chunks += [x.outputs[0] for x in core.step()]
        drain(engine)
        assert len(chunks) == 10
        for chunk in chunks:
            (token,), (step,) = chunk.token_ids, chunk.logprobs
            assert step[token].logprob == max(x.logprob for x in step.values())

    def test_a_larger_batch_gets_shorter_bursts(self, engine, monkeypatch):
        monkeypatch.setattr(token_bursts, "MAX_KEPT_ROWS", 3 * (K - 2))
        with expecting_bursts(engine, K - 2):
            generate(engine, prompts(5, 5, 5), max_tokens=K + 1, temperature=0, logprobs=0)
