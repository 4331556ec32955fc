"""Engines that decode in bursts of a known length, and what a client sees of them."""

import contextlib

import pytest
import torch
from engines import ON_GPU, as_inputs, prompts, running
from transformers import AutoModelForCausalLM
from vllm import SamplingParams

from vllm_mpk.serving import path_choice

K = 7
ON_VLLMS_SAMPLER = {"extra_args": {"unknown": 1}}


@contextlib.contextmanager
def bursting(
    checkpoint,
    overlapped,
    cap=K,
    force=True,
    pack_weights=False,
    penalties=not ON_GPU,
    prefill=False,
    lora=False,
    wide=False,
    **options,
):
    with pytest.MonkeyPatch.context() as patch:
        for margin in ("OVERLAPPED_MARGIN", "SERIAL_MARGIN"):  # The cap decides, not the clock.
            patch.setattr(path_choice, margin, 1e6)
        if overlapped and not ON_GPU:
            keep_async_scheduling(patch)
        options = {"block_size": 16, "max_model_len": 64, "async_scheduling": overlapped, **options}
        mpk = {"max_burst": cap, "force": force, "pack_weights": pack_weights}
        mpk |= {"penalties": penalties, "prefill": prefill, "lora": lora, "wide": wide}
        with running(checkpoint, mpk, **options) as engine:
            assert engine.llm.llm_engine.vllm_config.scheduler_config.async_scheduling == overlapped
            if ON_GPU:  # There, bursts start once one has been timed.
                generate(engine, prompts(3), max_tokens=60)
            yield engine
            assert_all_blocks_free(engine)


def keep_async_scheduling(patch):
    """vLLM turns it off on a CPU, where it gains nothing. It works there all the same."""
    from vllm.platforms import current_platform

    update = current_platform.check_and_update_config

    def update_but_keep(config):
        update(config)
        config.scheduler_config.async_scheduling = True

    patch.setattr(type(current_platform), "check_and_update_config", staticmethod(update_but_keep))


def scheduler_of(engine):
    return engine.llm.llm_engine.engine_core.engine_core.scheduler


def assert_all_blocks_free(engine):
    pool = scheduler_of(engine).kv_cache_manager.block_pool
    assert pool.get_num_free_blocks() == pool.num_gpu_blocks - 1  # The null block is never free.


def generate(engine, token_lists, each=None, **settings):
    each = each or [{}] * len(token_lists)
    sampling = [SamplingParams(**{"ignore_eos": True, **settings, **own}) for own in each]
    engine.llm.reset_prefix_cache()
    requests = engine.llm.generate(as_inputs(token_lists), sampling, use_tqdm=False)
    drain(engine)
    return requests


def drain(engine):
    """Async scheduling may still have a step in flight for a request that stopped."""
    while engine.llm.llm_engine.engine_core.engine_core.batch_queue:
        engine.llm.llm_engine.step()


def seen(requests):
    return [
        (list(choice.token_ids), choice.text, choice.finish_reason, choice.stop_reason)
        for request in requests
        for choice in request.outputs
    ]


def single_stepped(engine, token_lists, each=None, **settings):
    """vLLM's own sampler draws one token a step, from the same logits."""
    before = engine.status()["bursts"]
    requests = generate(engine, token_lists, each, **ON_VLLMS_SAMPLER, **settings)
    assert engine.status()["bursts"] == before
    return requests


@contextlib.contextmanager
def expecting_bursts(engine, length=K):
    before = engine.status()["bursts"].get(length, 0)
    yield
    assert engine.status()["bursts"].get(length, 0) > before


def assert_survivors_match(engine, **settings):
    """Five requests preempt each other in the engine's small pool, and one is aborted."""
    core, finished, steps = engine.llm.llm_engine, [], 0
    sampling = SamplingParams(max_tokens=30, ignore_eos=True, temperature=0, **settings)
    for index, prompt in enumerate(prompts(5, 9, 12, 14, 20, seed=4)):
        core.add_request(str(index), {"prompt_token_ids": prompt}, sampling)
    requests = list(scheduler_of(engine).requests.values())
    while core.has_unfinished_requests():
        finished += [output for output in core.step() if output.finished]
        if (steps := steps + 1) == 4:
            core.abort_request(["1"])
    drain(engine)
    assert any(request.num_preemptions for request in requests) and engine.status()["tokens"]
    assert sorted(request.request_id for request in finished) == ["0", "2", "3", "4"]
    assert all(len(request.outputs[0].token_ids) == 30 for request in finished)
    assert_greedy_for(engine.path, finished)


def assert_greedy_for(path, requests, skip=0):
    """Each token must be transformers' best for its prefix, or in bf16 within rounding of it."""
    model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32).requires_grad_(False)
    for request in requests:
        start, made = len(request.prompt_token_ids), list(request.outputs[0].token_ids)
        logits = model(torch.tensor([request.prompt_token_ids + made])).logits[0, start - 1 : -1]
        behind = logits.max(-1).values - logits[range(len(made)), made]
        assert (behind[skip:] <= (0.15 if ON_GPU else 1e-4)).all()
