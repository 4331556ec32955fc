"""vLLM's metrics and block lists must treat a burst as the single steps that it replaces."""

import pytest
import torch
from bursts import (
    ON_VLLMS_SAMPLER,
    assert_greedy_for,
    bursting,
    expecting_bursts,
    generate,
    scheduler_of,
)
from engines import prompts, save
from models import make_model

OBSERVED = {
    "disable_log_stats": False,
    "enable_mfu_metrics": True,
    "enable_logging_iteration_details": True,
}
COUNTERS = (
    *("estimated_flops_per_gpu", "estimated_read_bytes_per_gpu", "estimated_write_bytes_per_gpu"),
    *("generation_tokens", "prompt_tokens", "request_success"),
)


@pytest.fixture(scope="module", params=[False, True], ids=["sync", "async"])
def engine(request, tmp_path_factory):
    path = save(make_model("qwen3"), tmp_path_factory.mktemp("qwen3"))
    with bursting(path, request.param, **OBSERVED) as engine:
        yield engine


def totals(engine):
    """Gives each counter's value, and each histogram's number of observations."""
    found = {}
    for metric in engine.llm.get_metrics():
        name = metric.name.removeprefix("vllm:").removesuffix("_total")
        if name in COUNTERS or hasattr(metric, "count"):
            found[name] = found.get(name, 0) + getattr(metric, "count", getattr(metric, "value", 0))
    del found["iteration_tokens"]  # It has one observation a step, and a burst is one.
    return found


def added_by(engine, **settings):
    before = totals(engine)
    generate(engine, prompts(5, 14), [{"max_tokens": 20}, {"max_tokens": 12}], **settings)
    return {name: total - before[name] for name, total in totals(engine).items()}


@pytest.mark.every_release
def test_every_metric_counts_what_single_steps_give(engine):
    with expecting_bursts(engine):
        ours = added_by(engine, temperature=0)
    assert ours["inter_token_latency_seconds"] == 30 and all(ours[name] for name in COUNTERS)
    assert ours == added_by(engine, temperature=0, **ON_VLLMS_SAMPLER)


def test_tokens_past_a_stop_string_are_not_counted(engine):
    (free,) = generate(engine, prompts(5), max_tokens=12, temperature=2, seed=3)
    stop, before = f" w{free.outputs[0].token_ids[3]}", totals(engine)
    with expecting_bursts(engine):
        generate(engine, prompts(5), max_tokens=12, temperature=2, seed=3, stop=[stop])
    assert totals(engine)["generation_tokens"] - before["generation_tokens"] == 4


def test_iteration_details_count_a_bursts_tokens(engine, monkeypatch):
    loggers, counted = engine.llm.llm_engine.logger_manager, []
    record = loggers.record

    def watch(scheduler_stats, **rest):
        records = getattr(scheduler_stats, "iteration_records", None)
        for details in records or [getattr(scheduler_stats, "iteration_details", None)]:
            counted.append(details.num_generation_tokens if details else 0)
        record(scheduler_stats=scheduler_stats, **rest)

    monkeypatch.setattr(loggers, "record", watch)
    with expecting_bursts(engine):
        generate(engine, prompts(5), max_tokens=20, temperature=0)
    generate(engine, prompts(5), max_tokens=1)  # A GPU reports an iteration's time a step late.
    assert sum(counted) == 19


@pytest.mark.every_release
def test_a_bursts_new_blocks_are_zeroed_before_it_writes_them(engine, monkeypatch):
    """vLLM zeroes new blocks only for hybrid models and mixed cache types, so it is turned on."""
    scheduler = scheduler_of(engine)
    runner = engine.llm.llm_engine.model_executor.driver_worker.worker.model_runner
    zeroed = []

    class Zeroer:
        @torch.inference_mode()
        def zero_block_ids(self, blocks):
            zeroed.extend(blocks)
            for layer in runner.compilation_config.static_forward_context.values():
                layer.kv_cache[blocks] = 0

    monkeypatch.setattr(scheduler, "needs_kv_cache_zeroing", True)
    monkeypatch.setattr(runner, "kv_block_zeroer", Zeroer())
    for manager in scheduler.kv_cache_manager.coordinator.single_type_managers:
        monkeypatch.setattr(manager, "_record_new_block_ids", True)
    with expecting_bursts(engine):
        requests = generate(engine, prompts(12), max_tokens=40, temperature=0)
    assert len(zeroed) == 4
    assert_greedy_for(engine.path, requests)
