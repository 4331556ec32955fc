"""Speculation through real vLLM. Its own drafter and rejection sampler are the reference."""

from dataclasses import replace

import pytest
import torch
from bursts import (
    assert_all_blocks_free,
    assert_greedy_for,
    assert_survivors_match,
    drain,
    generate,
    scheduler_of,
    seen,
)
from drafters import save_pair
from engines import ON_GPU, prompts
from speculation import (
    GREEDY,
    acceptance,
    assert_as_stock,
    assert_partly_accepted,
    in_rounds,
    on_stock,
    runner_of,
    speculating,
    verified,
)
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from vllm_mpk.engines.vllm import releases

PATHS = {"verified": verified, "rounds": in_rounds}
each_path = pytest.mark.parametrize("decode", PATHS.values(), ids=PATHS)
each_setting = pytest.mark.parametrize("settings", [{"logprobs": 0}, {}], ids=PATHS)


def run_steps(engine, before_step, tokens=30, **settings):
    """Decodes one request, and calls `before_step` with the number of each step."""
    core, steps = engine.llm.llm_engine, 0
    engine.llm.reset_prefix_cache()
    sampling = SamplingParams(max_tokens=tokens, ignore_eos=True, **GREEDY, **settings)
    core.add_request("stepped", {"prompt_token_ids": prompts(9)[0]}, sampling)
    while core.has_unfinished_requests():
        before_step(steps)
        outputs, steps = core.step(), steps + 1
    drain(engine)
    assert len(outputs[-1].outputs[0].token_ids) == tokens
    assert_greedy_for(engine.path, outputs[-1:])


class TestOneEngine:
    @pytest.fixture(
        scope="class",
        params=[("eagle3", True), ("dflash", False)],
        ids=["eagle3-async", "dflash-sync"],
    )
    @classmethod
    def engine(cls, request, tmp_path_factory):
        method, overlapped = request.param
        pair = save_pair(method, tmp_path_factory.mktemp(method), eos_token_id=998)
        with speculating(pair.target, pair.config(3), overlapped) as engine:
            yield engine

    @pytest.mark.smoke
    @each_path
    def test_greedy_tokens_and_acceptance_are_stocks(self, engine, decode):
        assert_partly_accepted(assert_as_stock(engine, decode, prompts(13, 30), max_tokens=20))

    def test_every_verified_rows_logits_match(self, engine):
        engine.llm.reset_prefix_cache()
        assert engine.error(engine.generate(prompts(14), 10)) <= 1

    def test_the_drafter_gets_stocks_padding(self, engine, monkeypatch):
        """Only a GPU has graphs to pad for, so a CPU is made to pad too."""
        graphs = runner_of(engine).cudagraph_manager
        dispatch = graphs.dispatch

        def padding(*args, **kwargs):
            batch = dispatch(*args, **kwargs)
            return batch if ON_GPU else replace(batch, num_tokens=batch.num_tokens + 30)

        monkeypatch.setattr(graphs, "dispatch", padding)
        assert_as_stock(engine, verified, prompts(5, 6, 7), max_tokens=6)

    @pytest.mark.skipif(ON_GPU, reason="stock's graphs were not captured for it")
    def test_adaptive_verification_may_trim_drafts_on_the_device(self, engine, monkeypatch):
        """vLLM sets it up only with CUDA graphs, so it is given made-up costs and confidences."""
        from vllm.v1.worker.gpu.spec_decode.adaptive_verification import AdaptiveVerificationManager

        runner = runner_of(engine)
        starts = runner.input_buffers.query_start_loc
        manager = AdaptiveVerificationManager(runner.req_states, starts, 1, max_total_logits=6)
        manager.set_cost_curves([(1, 1.0), (40, 1.0)], [(1, 1.0), (40, 1.0)])
        monkeypatch.setattr(runner, "adaptive_verification", manager)
        trimmed, compact_batch = [], manager.compact_batch

        def note_what_is_trimmed(drafts, scheduled, logit_starts):
            kept, logit_starts = compact_batch(drafts, scheduled, logit_starts)
            trimmed.append(scheduled.sum() - kept.sum())
            return kept, logit_starts

        monkeypatch.setattr(manager, "compact_batch", note_what_is_trimmed)
        confidences = torch.tensor([0.3, 0.9]).repeat(20)[:, None].repeat(1, 3)
        monkeypatch.setattr(runner.speculator, "draft_token_confidence_probs", confidences)
        settings = {"max_tokens": 10, "min_tokens": 1, "logprobs": None, **GREEDY}
        with acceptance(engine) as counts:
            assert_greedy_for(engine.path, verified(engine, prompts(13, 30), **settings))
        assert counts["accepted_tokens"][0] > 0 and sum(trimmed) > 0
        if releases.series() >= (0, 35):  # Earlier releases have no such metric.
            assert counts["verified_tokens"] < counts["draft_tokens"]

    @each_path
    def test_each_stop_falls_inside_accepted_drafts(self, engine, decode):
        inputs = prompts(5) * 7
        (free,) = decode(engine, inputs[:1], max_tokens=12, **GREEDY)
        tokens = free.outputs[0].token_ids
        each = [
            *({"stop_token_ids": [tokens[n]]} for n in (2, 3, 6)),
            *({"max_tokens": n} for n in (3, 4, 7)),
            {"stop": [f" w{tokens[5]}"]},
        ]
        requests = decode(engine, inputs, each, max_tokens=12, **GREEDY)
        lengths = (3, 4, 7, 3, 4, 7, 6)
        assert [x.outputs[0].token_ids for x in requests] == [tokens[:n] for n in lengths]
        assert_all_blocks_free(engine)

    @each_setting
    def test_drafts_are_cut_at_the_end_of_the_context(self, engine, settings):
        requests = generate(engine, prompts(78, 91, 93), max_tokens=40, **GREEDY, **settings)
        assert [len(x.outputs[0].token_ids) for x in requests] == [18, 5, 3]
        assert_greedy_for(engine.path, requests)

    @each_path
    def test_a_prefix_hit_never_has_a_rejected_tokens_kv(self, engine, decode):
        """Each request's last token completes a block, whose slot may hold a rejected draft."""
        lengths = (12, 17, 22, 25)
        each = [{"max_tokens": 32 - length} for length in lengths]
        with acceptance(engine) as counts:
            firsts = decode(engine, prompts(*lengths), each, **GREEDY)
        assert_partly_accepted(counts)
        texts = [[*x.prompt_token_ids, *x.outputs[0].token_ids, 5] for x in firsts]
        seconds = engine.generate(texts, 1)
        assert all(x.num_cached_tokens >= 16 for x in seconds) and engine.error(seconds) <= 1

    @each_setting
    def test_the_switch_leaves_the_drafters_kv_whole(self, engine, settings):
        with engine.counting() as counts, acceptance(engine) as flipped:
            run_steps(engine, lambda step: engine.enable(step % 3 != 2), **settings)
        with acceptance(engine) as stock:
            run_steps(engine, lambda step: engine.enable(False))
        engine.enable(True)
        assert counts.keys() == {"tokens", "disabled"} and (ON_GPU or flipped == stock)

    @each_setting
    def test_a_cache_reset_may_preempt_a_round(self, engine, settings):
        def reset(step):
            if step in (2, 5):
                assert engine.llm.llm_engine.reset_prefix_cache(reset_running_requests=True)

        run_steps(engine, reset, **settings)
        assert_all_blocks_free(engine)

    def test_a_step_of_more_than_32_tokens_runs_on_stock_and_is_counted(self, engine):
        with engine.counting() as counts, acceptance(engine) as drafts:
            generate(engine, prompts(*[3] * 9), max_tokens=2, **GREEDY)
        assert counts == {"batch_size": 9 + drafts["accepted_tokens"][0]} != {"batch_size": 9}

    def test_the_status_counts_the_tokens_that_were_made(self, engine):
        with engine.counting() as counts, acceptance(engine) as drafts:
            verified(engine, prompts(5), max_tokens=12, **GREEDY)
        made = drafts["drafts"][0] + drafts["accepted_tokens"][0]
        # vLLM does not count a step that was in flight when its request finished.
        in_flight = 4 * scheduler_of(engine).scheduler_config.async_scheduling
        assert 11 <= made <= counts.pop("tokens") <= made + in_flight and not counts

    def test_settings_that_need_vllms_sampler_are_honoured(self, engine):
        schema = StructuredOutputsParams(json={"enum": ["w1", "w2"]})
        each = [
            {"temperature": 1.0, "seed": 1},
            {**GREEDY, "frequency_penalty": 2.0},
            {**GREEDY, "structured_outputs": schema, "ignore_eos": False},
        ]
        ours = verified(engine, prompts(5, 6, 7), each, max_tokens=5, logprobs=None)
        assert ours[2].outputs[0].text.replace(" ", "") in ('"w1"', '"w2"')
        assert ON_GPU or seen(ours) == seen(on_stock(engine, prompts(5, 6, 7), each, max_tokens=5))


@each_setting
@pytest.mark.parametrize(
    "overlapped", [pytest.param(False, marks=pytest.mark.slow), True], ids=["sync", "async"]
)
def test_survivors_of_preemptions_and_aborts_match(overlapped, settings, tmp_path):
    pair = save_pair("eagle3", tmp_path)
    with speculating(pair.target, pair.config(3), overlapped, num_gpu_blocks_override=9) as engine:
        assert_survivors_match(engine, **settings)
