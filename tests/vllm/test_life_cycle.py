"""What operators do to a running engine."""

import gc
import weakref
from itertools import product

import pytest
from bursts import assert_greedy_for, bursting, expecting_bursts, generate
from engines import ON_GPU, prompts, running, save
from hybrids import OPTIONS, make_hybrid, needs_hybrids
from models import GEMMA4_EXPERTS, make_gemma4, make_model, make_other


def other_weights(model):
    for weight in model.parameters():
        weight.copy_(weight.roll(1, -1))
    return model


def assert_decodes(engine, seed):
    with engine.counting() as counts:
        requests = engine.generate(prompts(20, 33, seed=seed), 4)
    assert counts == {"tokens": 6} and engine.error(requests) <= 1


def reload(engine, path):
    engine.llm.collective_rpc("reload_weights", kwargs={"weights_path": path})
    engine.llm.reset_prefix_cache()
    engine.path = path


@pytest.mark.smoke
@pytest.mark.every_release
@pytest.mark.parametrize("family", ["qwen3", "llama"])  # vLLM's own model, and transformers'
def test_reloaded_weights_are_the_ones_read(family, tmp_path):
    second = save(other_weights(make_model(family)), tmp_path / "second")
    with running(save(make_model(family), tmp_path / "first")) as engine:
        before = engine.generate(prompts(20), 4)
        reload(engine, second)
        assert_decodes(engine, 0)
        assert engine.error(before) > 1


@pytest.mark.skipif(ON_GPU, reason="in bf16, near ties between experts would decide it")
def test_reloaded_routers_and_experts_are_the_ones_read(tmp_path):
    second = save(other_weights(make_other("qwen2_moe")), tmp_path / "second")
    with running(save(make_other("qwen2_moe"), tmp_path / "first")) as engine:
        reload(engine, second)
        assert_decodes(engine, 0)


@needs_hybrids
@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4"])
def test_reloaded_convolutions_decays_and_layer_factors_are_the_ones_read(family, tmp_path):
    def make():
        if family == "gemma4":
            return make_gemma4(fresh_class=True, **GEMMA4_EXPERTS)
        return make_hybrid(family)

    other = other_weights(make())
    for name, factor in other.named_buffers():
        if name.endswith("layer_scalar"):
            factor *= 0.75
    with running(save(make(), tmp_path / "first"), **OPTIONS | {"max_num_seqs": 2}) as engine:
        reload(engine, save(other, tmp_path / "second"))
        with engine.counting() as counts:
            requests = engine.generate(prompts(20), 4)
        assert counts == {"tokens": 3} and engine.error(requests) <= 1


@pytest.mark.alone
@pytest.mark.gpu
@pytest.mark.parametrize("level", [1, 2])
def test_an_engine_that_slept_is_as_a_fresh_one(level, tmp_path):
    second = save(other_weights(make_model()), tmp_path / "second")
    with running(save(make_model(), tmp_path / "first"), enable_sleep_mode=True) as engine:
        assert_decodes(engine, 0)
        engine.llm.sleep(level)
        engine.llm.wake_up()
        if level == 2:  # the weights were discarded
            reload(engine, second)
        assert_decodes(engine, 1)


@pytest.mark.every_release
def test_chunks_of_a_prompt_run_on_stock_beside_a_decoding_request(tmp_path):
    options = {"max_num_batched_tokens": 64, "enable_chunked_prefill": True}
    with running(save(make_model(), tmp_path), **options) as engine:
        with engine.counting() as counts:
            requests = engine.generate(prompts(5, 186), 8)
        assert counts == {"mixed": 3, "tokens": 11} and engine.error(requests) <= 1


@pytest.mark.every_release
@pytest.mark.parametrize("overlapped", [False, True], ids=["sync", "async"])
def test_bursts_cross_windows_in_several_kv_groups(overlapped, tmp_path):
    """The pool holds whole contexts for few rows, so blocks that left a window are reused."""
    path = save(make_other("gemma3_text", head_dim=64), tmp_path)
    with bursting(path, overlapped, max_model_len=128, num_gpu_blocks_override=40) as engine:
        with expecting_bursts(engine):
            requests = generate(engine, prompts(9, 30, 47), max_tokens=60, temperature=0)
        assert_greedy_for(path, requests)
        again = [[*x.prompt_token_ids, *x.outputs[0].token_ids] for x in requests]
        assert_greedy_for(path, generate(engine, again, max_tokens=9, temperature=0))


@pytest.mark.gpu
@pytest.mark.every_release
def test_no_shape_compiles_after_start_up(tmp_path, monkeypatch, caplog_vllm):
    with bursting(save(make_model(), tmp_path), True, 16, max_model_len=1024) as engine:
        monkeypatch.setattr("vllm_mpk.runtime.build.compile_kernel", None)
        for rows, length, tokens in product((1, 9, 17), (5, 600), (4, 40)):
            generate(engine, prompts(*[length] * rows), max_tokens=tokens, temperature=0)
        assert len(engine.status()["bursts"]) > 2
    assert "_post_update_kernel" not in caplog_vllm.text  # the one that bursts specialise


def test_an_output_that_carries_iteration_timings_carries_the_workers_stats_too(
    tmp_path, monkeypatch
):
    """Only on a GPU does vLLM time iterations, and wrap an output so."""
    pytest.importorskip("vllm.v1.worker.iteration_timing", reason="this vLLM wraps no output")
    from vllm.v1.worker.iteration_timing import _WithIterationRecords

    from vllm_mpk.engines.vllm.worker.worker import Worker

    sample = Worker.sample_tokens
    monkeypatch.setattr(Worker, "sample_tokens", lambda *x: _WithIterationRecords(sample(*x), []))
    with bursting(save(make_model(), tmp_path), True) as engine, expecting_bursts(engine):
        generate(engine, prompts(9), max_tokens=20, temperature=0)


def test_a_shutdown_lets_go_of_the_decoder(tmp_path):
    with running(save(make_model(), tmp_path)) as engine:
        assert_decodes(engine, 0)
        (decoder,) = engine.llm.collective_rpc(lambda worker: weakref.ref(worker._decoder))
        assert decoder()
    gc.collect()
    assert decoder() is None
