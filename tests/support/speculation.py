"""Engines with a drafter, the three ways in which they can take a step, and vLLM's counts."""

from contextlib import contextmanager

import pytest
from bursts import assert_greedy_for, bursting, generate, seen
from engines import ON_GPU

ROUNDS = 3  # A launch holds at most so many.
NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_min": 1,
    "prompt_lookup_max": 3,
}
GREEDY = {"temperature": 0}


def speculating(target, config, overlapped=False, cap=ROUNDS, **options):
    options = {"max_model_len": 96, "disable_log_stats": False, **options}
    return bursting(target, overlapped, cap, speculative_config=config, **options)


def runner_of(engine):
    return engine.llm.llm_engine.model_executor.driver_worker.worker.model_runner


@contextmanager
def acceptance(engine):
    """Yields a dict that ends up with what the block added to vLLM's speculation metrics."""

    def totals():
        prefix = "vllm:spec_decode_num_"
        return {
            metric.name.removeprefix(prefix): getattr(metric, "values", None) or [metric.value]
            for metric in engine.llm.get_metrics()
            if metric.name.startswith(prefix)
        }

    before, added = totals(), {}
    yield added
    for name, values in totals().items():
        added[name] = [now - then for now, then in zip(values, before[name], strict=True)]


def on_stock(engine, *args, **settings):
    engine.enable(False)
    try:
        return generate(engine, *args, **settings)
    finally:
        engine.enable(True)


def verified(engine, *args, logprobs=0, **settings):
    """With logprobs, the megakernel only verifies."""
    before = engine.status()
    requests = generate(engine, *args, logprobs=logprobs, **settings)
    after = engine.status()
    assert after["bursts"] == before["bursts"] and after["launches"] > before["launches"]
    return requests


def in_rounds(engine, *args, **settings):
    before = engine.status()["bursts"]
    requests = generate(engine, *args, **settings)
    assert engine.status()["bursts"] != before
    return requests


def assert_as_stock(engine, decode, inputs, each=None, **settings):
    """Greedy tokens are the target's own, and the drafts fare as they do on stock."""
    with acceptance(engine) as ours:
        requests = decode(engine, inputs, each, **GREEDY, **settings)
    with acceptance(engine) as stock:
        expected = on_stock(engine, inputs, each, **GREEDY, **settings)
    assert_greedy_for(engine.path, requests)
    if ON_GPU:  # There, a near tie may send the two down different texts.
        assert ours["drafts"][0] == pytest.approx(stock["drafts"][0], rel=0.35, abs=2)
    else:
        assert seen(requests) == seen(expected) and ours == stock
    return ours


def assert_partly_accepted(counts):
    assert 0 < counts["accepted_tokens"][0] < counts["draft_tokens"][0]
