"""Whole rounds in the kernel: what they sample, and how vLLM and its clients see their bursts."""

import pytest
import torch
from bursts import assert_greedy_for, drain, generate, seen
from drafters import save_pair
from engines import ON_GPU, prompts
from speculation import (
    GREEDY,
    ROUNDS,
    acceptance,
    assert_partly_accepted,
    in_rounds,
    speculating,
    verified,
)
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.sampling_params import RequestOutputKind

from vllm_mpk.engines.vllm import releases

CONNECTOR = {
    "kv_connector": "IdleConnector",
    "kv_connector_module_path": "extensions",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {"layerwise": False},
}
several_rounds = pytest.mark.skipif(releases.series() < (0, 35), reason="a launch has one round")


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    return save_pair("eagle3", tmp_path_factory.mktemp("eagle3"))


def distance_from_the_target(engine, requests, temperature):
    """Returns Kolmogorov's statistic. By chance it exceeds 2.2 once in 8,000 times.

    Tokens are laid along [0, 1] by falling probability, and each draw takes a random point of its
    own token. Those points are uniform exactly if the draws follow the target's distribution.
    """
    logits = torch.cat([*engine.exact_logits(requests)])
    tokens = torch.tensor([token for x in requests for token in x.outputs[0].token_ids])
    chances = (logits / temperature).softmax(-1)
    own = chances.gather(1, tokens[:, None])
    within = torch.rand(len(tokens), generator=torch.Generator().manual_seed(0))
    points = (chances * (chances > own)).sum(-1) + within * own[:, 0]
    uniform = (torch.arange(len(points)) + 0.5) / len(points)
    return (points.sort().values - uniform).abs().max().item() * len(points) ** 0.5


class TestOneEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, pair):
        observed = {"enable_mfu_metrics": True, "per_request_spec_decode_metrics": "detailed"}
        with speculating(pair.target, pair.config(3), **observed) as engine:
            yield engine

    @pytest.mark.slow
    def test_sampled_tokens_have_the_targets_distribution(self, engine, monkeypatch):
        with acceptance(engine) as counts:
            requests = in_rounds(engine, prompts(*[5] * 8), max_tokens=48, temperature=1.0)
        assert_partly_accepted(counts)
        assert distance_from_the_target(engine, requests, 1.0) < 2.2
        # The control accepts drafts whatever the target says.
        (launcher,) = engine.llm.collective_rpc(lambda worker: worker._selector.launcher)
        monkeypatch.setattr(launcher, "_synthetic_rates", (0.5,) * 3)
        requests = in_rounds(engine, prompts(*[5] * 8), max_tokens=24, temperature=1.0)
        assert distance_from_the_target(engine, requests, 1.0) > 2.2

    def test_a_seeded_request_gets_vllms_rejection_sampler(self, engine):
        verified(engine, prompts(5), max_tokens=3, temperature=1.0, seed=1, logprobs=None)
        in_rounds(engine, prompts(5), max_tokens=3, seed=1, **GREEDY)

    @several_rounds
    def test_a_burst_is_streamed_and_counted_as_its_rounds_would_be(self, engine):
        def totals():
            named = {x.name.removeprefix("vllm:"): x for x in engine.llm.get_metrics()}
            flops, tokens = named["estimated_flops_per_gpu"], named["generation_tokens"]
            return torch.tensor(
                [flops.value, tokens.value, named["inter_token_latency_seconds"].count]
            )

        def stream(**settings):
            core, chunks, before = engine.llm.llm_engine, [], totals()
            delta = {"output_kind": RequestOutputKind.DELTA, "max_tokens": 25, "ignore_eos": True}
            engine.llm.reset_prefix_cache()
            sampling = SamplingParams(**delta, **GREEDY, **settings)
            core.add_request("stream", {"prompt_token_ids": prompts(9)[0]}, sampling)
            while core.has_unfinished_requests():
                chunks += [output.outputs[0] for output in core.step()]
            drain(engine)
            tokens = [list(chunk.token_ids) for chunk in chunks]
            return tokens, chunks[-1].spec_decode_metrics, (totals() - before).tolist()

        before = engine.status()["bursts"].get(ROUNDS, 0)
        ours = stream()
        assert engine.status()["bursts"][ROUNDS] > before and max(map(len, ours[0])) == 4
        assert ours[1] is not None and ours == stream(logprobs=0)

    def test_the_status_says_what_the_server_gets(self, engine):
        program = engine.status()["program"]
        speculation = dict(program["speculation"])
        errors = speculation.pop("round")["self_check"]
        assert speculation == {"method": "eagle3", "drafts": 3, "verification_only": None}
        assert errors.keys() == {"logits", "kv", "drafts"}
        assert program["self_check"].keys() == {"logits", "kv", "hidden", "aux_0", "aux_1", "aux_2"}
        assert max(errors.values()) < (0.05 if ON_GPU else 1e-3)


@pytest.mark.slow
def test_synthetic_acceptance_is_honoured(pair):
    rates = [0.75, 0.5, 0.125]
    config = pair.config(3, rejection_sample_method="synthetic", synthetic_acceptance_rates=rates)
    with speculating(pair.target, config, True, cap=16) as engine, acceptance(engine) as counts:
        in_rounds(engine, prompts(*[5] * 8), max_tokens=40, **GREEDY)
    (rounds,) = counts["drafts"]
    found = [accepted / rounds for accepted in counts["accepted_tokens_per_pos"]]
    assert found == pytest.approx(rates, abs=4 * 0.5 / rounds**0.5)


@pytest.mark.slow
@several_rounds
def test_output_does_not_depend_on_the_rounds_in_a_launch(pair):
    outputs = []
    for cap in (1, 16):
        with speculating(pair.target, pair.config(2), True, cap) as engine:
            outputs.append(seen(in_rounds(engine, prompts(9, 14), max_tokens=60, **GREEDY)))
            assert max(engine.status()["bursts"]) == cap
    assert outputs[0] == outputs[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"draft_sample_method": "probabilistic"}, "drafts that are sampled"),
        ({"rejection_sample_method": "block"}, "rejection_sample_method is block"),
        ({"prefill_skip_draft_verification": True}, "because of a KV connector"),
    ],
)
def test_other_configurations_get_verification_and_say_why(pair, options, cause, caplog_vllm):
    transfer = KVTransferConfig(**CONNECTOR) if "connector" in cause else None
    with speculating(pair.target, pair.config(3, **options), kv_transfer_config=transfer) as engine:
        assert_greedy_for(pair.target, generate(engine, prompts(9), max_tokens=8, **GREEDY))
        status = engine.status()
    assert cause in status["program"]["speculation"]["verification_only"]
    assert status["tokens"] >= 7 and not status["bursts"]
    assert len({id(x) for x in caplog_vllm.records if cause in x.getMessage()}) == 1
