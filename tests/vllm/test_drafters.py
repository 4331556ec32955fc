"""vLLM's drafters: stock runs them on the CPU, and a traced round drafts as they do."""

from collections import Counter
from contextlib import contextmanager

import pytest
from drafters import METHODS, save_pair
from engines import prompts, running

from vllm_mpk.compiler.passes.fusion import fuse
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.targets import SM90

DRAFTS = 3


@contextmanager
def stock(pair, **options):
    """The tests trace the models themselves, so the engine's own steps stay on stock."""
    options = {"max_model_len": 256, "max_num_seqs": 4, "async_scheduling": False, **options}
    speculation = pair.config(DRAFTS, **options.pop("speculation", {}))
    with running(pair.target, {"fallback": True}, speculative_config=speculation, **options) as it:
        it.enable(False)
        yield it


@pytest.fixture(scope="module", params=METHODS)
def engine(request, tmp_path_factory):
    with stock(save_pair(request.param, tmp_path_factory.mktemp(request.param))) as engine:
        yield engine


def runner_of(engine):
    return engine.llm.collective_rpc(lambda worker: worker.model_runner)[0]


def generate(engine, tokens):
    from vllm import SamplingParams

    engine.llm.reset_prefix_cache()
    inputs = [{"prompt_token_ids": x} for x in prompts(5, 17, 30)]
    sampling = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    return engine.llm.generate(inputs, sampling, use_tqdm=False)


def test_stock_accepts_every_number_of_drafts_and_gives_the_targets_tokens(engine, monkeypatch):
    speculator, accepted = runner_of(engine).speculator, Counter()
    propose = speculator.propose

    def counting(batch, metadata, slots, hidden, auxiliary, num_sampled, *args, **kwargs):
        if batch.num_draft_tokens:
            accepted.update((num_sampled - 1).tolist())
        return propose(batch, metadata, slots, hidden, auxiliary, num_sampled, *args, **kwargs)

    monkeypatch.setattr(speculator, "propose", counting)
    requests = generate(engine, 32)
    assert sorted(accepted) == [*range(DRAFTS + 1)]
    for request, logits in zip(requests, engine.exact_logits(requests), strict=True):
        assert list(request.outputs[0].token_ids) == logits.argmax(-1).tolist()


def test_auxiliary_states_cost_the_target_no_operator(engine, monkeypatch):
    from vllm_mpk.engines.vllm.worker.trace import trace_model

    runner = runner_of(engine)
    graph = trace_model(runner.model, runner.vllm_config)
    count = len(runner.model.model.aux_hidden_state_layers)
    monkeypatch.setattr(runner.model.model, "aux_hidden_state_layers", ())
    plain = trace_model(runner.model, runner.vllm_config)
    assert (len(graph.attentions), graph.max_queries) == (3, DRAFTS + 1)
    assert list(graph.named) == [f"aux_{index}" for index in range(count)]
    assert graph.weight_bytes == plain.weight_bytes
    assert len(graph.nodes) == len(plain.nodes)
    ours, theirs = ([x.body for x in fuse(each, Tuning(), SM90)] for each in (graph, plain))
    assert ours == theirs
