"""Steps with prompt tokens, through real vLLM."""

from contextlib import contextmanager
from functools import partial

import pytest
from bursts import assert_greedy_for, assert_survivors_match, bursting, drain, generate
from drafters import save_pair
from engines import FEW, ON_GPU, prompts, running, save
from hybrids import OPTIONS, make_hybrid
from models import make_model
from multimodal import assert_greedy, image_prompt, save_multimodal
from prometheus_client import generate_latest
from speculation import assert_as_stock, assert_partly_accepted, in_rounds, speculating
from vllm import SamplingParams

from vllm_mpk.engines.vllm import releases
from vllm_mpk.engines.vllm.messages import BatchReader
from vllm_mpk.ops.prefill_attention import PrefillAttention
from vllm_mpk.runtime.decoder import Decoder
from vllm_mpk.serving import path_timing, prefill_routing
from vllm_mpk.serving.metrics import Metrics

pytestmark = pytest.mark.skipif(
    releases.series() < releases.FIRST_PREFILLING, reason="this vLLM's all run on stock"
)
prefilling = partial(bursting, prefill=True, **FEW)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return save(make_model("qwen3"), tmp_path_factory.mktemp("qwen3"))


@contextmanager
def counting(engine):
    """Yields a dict that ends up with the block's prompt tokens, and its steps on stock."""

    def counts():
        status = engine.status()
        return {"prompt_tokens": status["prompt_tokens"], **status["stock_steps"]}

    before, added = counts(), {}
    yield added
    added.update({k: n - before.get(k, 0) for k, n in counts().items() if n > before.get(k, 0)})


def assert_logits_match(engine, requests):
    """The allowance in bf16 comes from stock, so the switch is off while that is found."""
    engine.enable(False)
    assert engine.error(requests) <= 1
    engine.enable(True)


def arriving(engine, token_lists, tokens, **settings):
    """Adds a request before each step, so that the earlier ones decode beside its prompt."""
    core, finished = engine.llm.llm_engine, {}
    sampling = SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False, **settings)
    waiting = list(enumerate(token_lists))
    engine.llm.reset_prefix_cache()
    while waiting or core.has_unfinished_requests():
        for index, prompt in waiting[:1]:
            core.add_request(str(index), {"prompt_token_ids": prompt}, sampling)
        del waiting[:1]
        finished |= {x.request_id: x for x in core.step() if x.finished}
    drain(engine)
    return [finished[name] for name in sorted(finished)]


class TestOneEngine:
    @pytest.fixture(
        scope="class",
        params=[False, pytest.param(True, marks=[pytest.mark.slow, pytest.mark.wide])],
        ids=["narrow", "wide"],
    )
    @staticmethod
    def engine(request, checkpoint):
        with prefilling(
            checkpoint, overlapped=True, wide=request.param, max_model_len=256
        ) as engine:
            yield engine

    @pytest.fixture
    def limit(self, engine):
        return engine.status()["program"]["prefill"]["max_tokens"]

    def test_start_up_checks_it_and_leaves_no_count(self, engine):
        status = engine.status()
        assert status["program"]["prefill"]["self_check"].keys() == {"hidden", "kv"}
        assert status["prompt_tokens"] == (3 if ON_GPU else 0)  # Those are the fixture's own.

    def test_prompts_beside_decoding_requests_match(self, engine):
        before = engine.status()
        with counting(engine) as counts:
            requests = arriving(engine, prompts(9, 1, 22, 17), 6, temperature=0, logprobs=-1)
        after = engine.status()
        assert counts == {"prompt_tokens": 49} and after["tokens"] - before["tokens"] == 4 * 5
        assert after["engine_sampled"]["prompt"] - before["engine_sampled"].get("prompt", 0) == 6
        page = generate_latest(Metrics("m", [{"engine": 0, **after}])).decode()
        series = 'vllm:mpk_prompt_tokens_total{engine="0",model_name="m"}'
        assert f"{series} {after['prompt_tokens']}.0" in page
        assert_logits_match(engine, requests)

    def test_a_prompt_past_the_limit_runs_on_stock_and_the_next_turn_does_not(self, engine, limit):
        engine.llm.reset_prefix_cache()
        with counting(engine) as counts:
            (first,) = engine.generate(prompts(limit + 1), 3)
        assert counts == {"prefill": 1}
        turn = [*first.prompt_token_ids, *first.outputs[0].token_ids, *prompts(11, seed=1)[0]]
        with counting(engine) as counts:
            (second,) = engine.generate([turn], 3)
        assert counts == {"prompt_tokens": len(turn) - second.num_cached_tokens}
        assert second.num_cached_tokens == limit
        assert_logits_match(engine, [second])

    def test_a_prompt_may_fill_the_step(self, engine, limit):
        with counting(engine) as counts:
            requests = engine.generate(prompts(limit, seed=2), 2)
        assert counts == {"prompt_tokens": limit}
        assert_logits_match(engine, requests)

    def test_a_prefix_hit_on_blocks_that_the_same_step_fills_matches(self, engine):
        (prompt,) = prompts(19, seed=3)
        with counting(engine) as counts:
            requests = engine.generate([prompt, [*prompt[:17], 5]], 2)
        assert counts == {"prompt_tokens": 19 + 2}
        assert_logits_match(engine, requests)

    def test_bursts_go_on_between_such_steps(self, engine):
        before = engine.status()["bursts"].get(7, 0)
        requests = arriving(engine, prompts(9, 20, 5), 20, temperature=0)
        assert engine.status()["bursts"][7] > before
        assert_greedy_for(engine.path, requests)

    def test_prompt_logprobs_and_the_switch_keep_a_prompt_on_stock(self, engine):
        with counting(engine) as counts:
            (request,) = generate(engine, prompts(6), max_tokens=1, prompt_logprobs=1)
            engine.enable(False)
            generate(engine, prompts(6), max_tokens=1)
            engine.enable(True)
        assert counts == {"prompt_logprobs": 1, "disabled": 1}
        assert len(request.prompt_logprobs) == 6


def test_a_token_past_the_vocabulary_keeps_its_prompt_on_stock():
    from vllm.v1.core.sched.output import NewRequestData

    from vllm_mpk.engines.vllm.worker.synthetic_steps import prompt_step

    def unfit(prompt):
        request = NewRequestData("0", prompt, [], SamplingParams(), None, (), 0, None, prompt)
        return BatchReader(False, vocabulary=100).read(prompt_step([request])).unfit_prompt

    assert (unfit([5, 99]), unfit([100, 5])) == (None, "media")


def test_unfinished_chunks_make_no_token_and_preempted_requests_resume(checkpoint):
    pool = {"num_gpu_blocks_override": 8, "max_num_batched_tokens": 12}
    with prefilling(checkpoint, overlapped=True, **pool) as engine:
        assert_survivors_match(engine)
        status = engine.status()
    assert not status["stock_steps"] and status["prompt_tokens"] > 5 + 9 + 12 + 14 + 20


@pytest.mark.cpu
@pytest.mark.exhaustive
def test_a_wrong_kernel_leaves_only_the_prompts_to_stock(checkpoint, monkeypatch):
    def blind_to_its_siblings(body, tile, rows, tensors, run=PrefillAttention.run):
        run(body, tile, [row._replace(past=row.past - row.earlier) for row in rows], tensors)

    monkeypatch.setattr(PrefillAttention, "run", blind_to_its_siblings)
    with prefilling(checkpoint, overlapped=False) as engine, counting(engine) as counts:
        assert "the start-up check failed" in engine.status()["program"]["prefill"]["declined"]
        generate(engine, prompts(6), max_tokens=3)
        assert engine.status()["tokens"] == 2
    assert counts == {"prefill": 1}


@pytest.mark.slow
def test_steps_take_the_path_that_was_timed_as_faster(checkpoint, tmp_path, monkeypatch):
    """The real steps run, and made-up times replace theirs: stock wins past 20 positions."""
    from vllm_mpk.engines.vllm.worker.timed_prefill import TimedPrefill
    from vllm_mpk.engines.vllm.worker.timed_steps import TimedSteps

    def made_up(steps, tokens, context, names, time=TimedPrefill._time):
        real.append((len(names), time(steps, tokens, context, names)))
        return path_timing.Timing(tokens, context, context, 20.5)

    real = []
    monkeypatch.setattr(path_timing, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(Decoder, "is_timed", True)
    monkeypatch.setattr(prefill_routing, "CONTEXTS", (12, 40))
    monkeypatch.setattr(prefill_routing, "BUDGET_SECONDS", 1e6)
    monkeypatch.setattr(TimedSteps, "shapes", lambda *_: [])
    monkeypatch.setattr(TimedPrefill, "_time", made_up)
    options = {"force": False, "max_num_seqs": 3, "max_num_batched_tokens": 12}
    with prefilling(checkpoint, overlapped=True, **options) as engine:
        assert not engine.status()["launches"] or ON_GPU
        with counting(engine) as counts:
            requests = generate(engine, prompts(30), max_tokens=2, temperature=0)
    assert counts == {"prompt_tokens": 12, "prefill": 2}
    assert {decoding for decoding, _ in real} == {0, 2}
    assert all(min(x.megakernel_ms, x.stock_ms) > 0 for _, x in real)
    assert_greedy_for(checkpoint, requests)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["eagle3", pytest.param("dflash", marks=pytest.mark.exhaustive)])
def test_a_drafter_fares_as_on_stock(method, tmp_path):
    pair = save_pair(method, tmp_path, eos_token_id=998)
    options = {"prefill": True, "max_num_batched_tokens": 24, **FEW}
    with speculating(pair.target, pair.config(3), overlapped=True, **options) as engine:
        accepted = assert_as_stock(engine, in_rounds, prompts(13, 50), max_tokens=20)
        assert_partly_accepted(accepted)
        status = engine.status()
    assert status["prompt_tokens"] >= 63 and status["engine_sampled"]["prompt"]


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.exhaustive
def test_an_image_keeps_its_prompt_on_stock_and_text_does_not(tmp_path):
    path, limits = save_multimodal("qwen3_vl", tmp_path), {"image": 1, "video": 0}
    inputs = [image_prompt("qwen3_vl", 2, [(16, 16)], 2), image_prompt("qwen3_vl", 9, [], 0)]
    with prefilling(path, overlapped=False, limit_mm_per_prompt=limits) as engine:
        with counting(engine) as counts:
            requests = [generate(engine, [x], max_tokens=4, temperature=0)[0] for x in inputs]
        assert counts == {"media": 1, "prompt_tokens": len(requests[1].prompt_token_ids)}
        assert_greedy(engine, inputs, requests)


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.exhaustive
def test_a_model_with_recurrent_state_is_declined_by_name(tmp_path):
    with running(save(make_hybrid("lfm2"), tmp_path), {"prefill": True}, **OPTIONS) as engine:
        assert engine.status()["program"]["prefill"] == {
            "declined": "the model has recurrent state"
        }
        with engine.counting() as counts:
            engine.generate(prompts(5), 3)
        assert counts == {"tokens": 2}
