"""Real engines with a latency target: the chunks that given times lead to, and the same output."""

import logging
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, count

import multimodal
import pytest
from bursts import assert_greedy_for, bursting, drain, scheduler_of
from drafters import save_pair
from engines import ON_GPU, as_inputs, prompts, save
from hybrids import OPTIONS, block_size_of, make_hybrid, poison_free_blocks, save_with_tower
from models import make_model
from prometheus_client import generate_latest
from vllm import SamplingParams
from vllm.engine.arg_utils import EngineArgs

import vllm_mpk
from vllm_mpk.engines.vllm import releases
from vllm_mpk.engines.vllm.engine_core import pacer
from vllm_mpk.runtime.decoder import Decoder
from vllm_mpk.serving import chunk_sizer
from vllm_mpk.serving.metrics import Metrics
from vllm_mpk.serving.path_timing import Timing
from vllm_mpk.serving.step_costs import StepCosts

pytestmark = [
    pytest.mark.slow,
    pytest.mark.cpu,
    pytest.mark.skipif(ON_GPU, reason="the times are given, so a GPU would add nothing"),
    pytest.mark.skipif(releases.series() < releases.FIRST_PACING, reason="it is declined"),
]
STEP = 24  # At 1 ms a token, this is the target, and the most tokens beside a decoding request.


@contextmanager
def paced(path, overlapped, target=STEP, **options):
    """Start-up runs its made-up steps, but they take 1 ms a token. The clock ticks by 1 ms."""
    from vllm_mpk.engines.vllm.worker import timed_prefill, timed_prompts, timed_steps

    def given_ms(steps, start, tokens, path, run=timed_prompts.TimedPrompts._chunk_ms):
        assert run(steps, start, tokens, path) > 0
        return float(tokens)

    def given_position_ms(steps, run=timed_prompts.TimedPrompts._position_ms):
        run(steps)
        return 0.0

    ticks = count()
    with pytest.MonkeyPatch.context() as patch:
        for module in (timed_prefill, timed_steps):
            patch.setattr(module, "STEPS_A_PATH", 3)
        patch.setattr(timed_prompts.TimedPrompts, "_chunk_ms", given_ms)
        patch.setattr(timed_prompts.TimedPrompts, "_position_ms", given_position_ms)
        patch.setattr(pacer, "perf_counter", lambda: next(ticks) * 1e-3)
        patch.setattr(vllm_mpk, "engine_args", partial(vllm_mpk.engine_args, itl_target=target))
        with bursting(path, overlapped, **options) as engine:
            yield engine


def beside_a_stream(engine, inputs, tokens):
    """Returns the outputs, the stream's first, and the chunks that each of the prompts got."""
    core, scheduler = engine.llm.llm_engine, scheduler_of(engine)
    schedule, chunks, finished = scheduler.schedule, [[] for _ in inputs], {}

    def record(*args):
        step = schedule(*args)
        for name, size in step.num_scheduled_tokens.items():
            request, index = scheduler.requests[name], int(name.split("-")[0]) - 1
            is_prompt = request.num_computed_tokens <= request.num_prompt_tokens
            if index >= 0 and is_prompt:
                chunks[index].append(size)
        return step

    def add(index, prompt, tokens):
        settings = SamplingParams(max_tokens=tokens, ignore_eos=True, temperature=0)
        core.add_request(str(index), prompt, settings)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scheduler, "schedule", record)
        add(0, *as_inputs(prompts(3, seed=9)), tokens)
        core.step()
        for index, prompt in enumerate(as_inputs(inputs), 1):
            add(index, prompt, 4)
        while core.has_unfinished_requests():
            finished |= {x.request_id: x for x in core.step() if x.finished}
    drain(engine)
    return [finished[name] for name in sorted(finished)], chunks


def test_output_is_unchanged_with_bursts_and_a_prefix_hit_and_the_steps_are_counted(tmp_path):
    path, (prompt,) = save(make_model("qwen3"), tmp_path), prompts(70)
    with paced(path, overlapped=False, max_model_len=128) as engine:
        outputs, chunks = beside_a_stream(engine, [prompt], 16)
        assert chunks == [[23, 23, 22, 2]]
        again, chunks = beside_a_stream(engine, [prompt + prompt[:30]], 4)
        assert chunks == [[23, 13]]
        status = engine.status()
    assert_greedy_for(path, outputs + again)
    assert max(status["bursts"]) > 1
    counts = {"target_ms": STEP, "mixed": 6, "missed": 0, "held": 4}
    assert counts.items() < status["itl"].items()
    page = generate_latest(Metrics("m", [{"engine": 0, **status}])).decode()
    for name, value in {"target_seconds": 0.024, "mixed_steps_total": 6.0}.items():
        assert f'vllm:mpk_itl_{name}{{engine="0",model_name="m"}} {value}' in page


def test_the_megakernel_takes_the_paced_chunks(tmp_path):
    path = save(make_model("qwen3"), tmp_path)
    with paced(path, overlapped=True, max_model_len=128, prefill=True) as engine:
        outputs, chunks = beside_a_stream(engine, prompts(70), 16)
        status = engine.status()
    assert chunks == [[16, 23, 23, 8]]  # The costs come with the first output.
    assert status["prompt_tokens"] == 73 and not status["stock_steps"]
    assert status["itl"]["costs"]["host_ms"] > 0
    assert_greedy_for(path, outputs)


def test_drafts_count_towards_the_step(tmp_path):
    pair = save_pair("eagle3", tmp_path)
    options = {"speculative_config": pair.config(3), "max_model_len": 96}
    with paced(pair.target, overlapped=True, cap=3, **options) as engine:
        outputs, (chunks,) = beside_a_stream(engine, prompts(70), 24)
        assert engine.status()["bursts"]
    assert chunks == [
        16,
        20,
        20,
        14,
    ]  # The first was scheduled before any output brought the costs.
    assert_greedy_for(pair.target, outputs)


def test_a_hybrid_model_advances_within_a_block_and_caches_its_state_at_the_end(tmp_path):
    path = save(make_hybrid("qwen3_5_text"), tmp_path)
    with paced(path, overlapped=True, **OPTIONS) as engine:
        poison_free_blocks(engine)
        block = block_size_of(engine)
        (prompt,) = prompts(block + 30)
        outputs, (chunks,) = beside_a_stream(engine, [prompt], 10)
        assert max(chunks) == STEP - 1 < block and block in accumulate(chunks)
        again, (chunks,) = beside_a_stream(engine, [prompt], 2)
        assert again[1].num_cached_tokens == block
    assert_greedy_for(path, outputs + again)


def test_an_image_stays_whole_and_a_target_out_of_reach_is_said(tmp_path, caplog_vllm):
    path = multimodal.save_multimodal("gemma3", tmp_path)
    limits = {"max_model_len": 128, "max_num_seqs": 4, "limit_mm_per_prompt": {"image": 2}}

    def chunks_with_whole_images(words):
        inputs = [multimodal.image_prompt("gemma3", words, [(32, 32)] * 2, 9, seed=words)]
        (_, output), (chunks,) = beside_a_stream(engine, inputs, 8)
        multimodal.assert_greedy(engine, inputs, [output])
        tokens, ends = output.prompt_token_ids, list(accumulate(chunks))[:-1]
        assert ends and all({*tokens[end - 1 : end + 1]} != {multimodal.IMAGE} for end in ends)
        return chunks

    with paced(path, overlapped=False, target=5, **limits) as engine:
        assert chunks_with_whole_images(12)[0] > 17  # Text alone would get 17 tokens a step.
        scheduler_of(engine)._sizer = chunk_sizer.ChunkSizer(STEP, StepCosts((1,), (1.0,)))
        assert chunks_with_whole_images(19)[0] == 19
    (warning,) = {x for x in caplog_vllm.records if "--mpk-itl-target" in x.getMessage()}
    assert warning.levelno == logging.WARNING
    assert "5 cannot be met" in warning.getMessage() and "takes 17.0 ms" in warning.getMessage()


def test_whole_images_with_a_hybrid_models_prefix_cache_are_refused(tmp_path):
    options = {"disable_chunked_mm_input": True, **vllm_mpk.engine_args(itl_target=STEP)}
    with pytest.raises(vllm_mpk.UnsupportedError, match=r"--mpk-itl-target is not .* hybrid"):
        EngineArgs(save_with_tower(tmp_path), max_model_len=256, **options).create_engine_config()


def test_the_kernel_takes_the_chunks_that_were_sized_for_it(tmp_path, monkeypatch):
    """By the given times stock is the faster path, but its host is too slow for the target."""
    from vllm_mpk.engines.vllm.worker.timed_prefill import TimedPrefill
    from vllm_mpk.engines.vllm.worker.timed_steps import TimedSteps

    monkeypatch.setenv("MPK_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Decoder, "is_timed", True)
    monkeypatch.setattr(TimedSteps, "shapes", lambda *_: [])
    monkeypatch.setattr(TimedPrefill, "_time", lambda _, *shape: Timing(*shape[:2], 2, 1))
    monkeypatch.setattr(chunk_sizer, "HOST_JITTER", 1e6)
    path, options = save(make_model("qwen3"), tmp_path), {"prefill": True, "force": False}
    with paced(path, overlapped=True, max_model_len=128, **options) as engine:
        outputs, chunks = beside_a_stream(engine, prompts(80), 16)
        status = engine.status()
    assert chunks == [[16, 31, 31, 2]] and status["prompt_tokens"] == 64
    assert_greedy_for(path, outputs)
