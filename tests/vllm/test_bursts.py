"""Bursts through vLLM's real scheduler, sync and async. A client must see nothing but speed."""

import json
import random
import sys
from collections import Counter

import pytest
from bursts import (
    K,
    assert_all_blocks_free,
    assert_greedy_for,
    bursting,
    drain,
    expecting_bursts,
    generate,
    scheduler_of,
    seen,
    single_stepped,
)
from engines import ON_GPU, logits_of, prompts, save
from models import make_model
from vllm import EngineArgs, SamplingParams
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

from vllm_mpk.engines.vllm import releases
from vllm_mpk.ops.sample import _kept_tokens
from vllm_mpk.ops.sampling import Sampling

EOS = 999
HOT = {"temperature": 2.0, "seed": 3}  # tokens seldom repeat, so each can serve as a stop
CHAT = {"temperature": 0.7, "top_p": 0.8, "top_k": 20}
EXTREMES = {  # of what SamplingParams accepts
    "temperature": [0, 5e-324, 0.01, 1, 2],
    "top_p": [5e-324, 1e-50, 1e-40, 1e-9, 1 - 1e-12, 1, 1, 1],
    "top_k": [-1, 0, 2, 999, 1000, 2**31, 2**63 - 1],
    "min_p": [0, 0, 5e-324, 1e-45, 1 - 1e-12],
    "seed": [0, 2**32, 2**63 - 1, -(2**63), 2**63, 2**64 - 1],
    "stop_token_ids": [[], [0, 998], list(range(128))],
    "max_tokens": [None, 2**31 - 1, 2**63 - 1],
}


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return save(make_model("qwen3", eos_token_id=EOS), tmp_path_factory.mktemp("qwen3"))


@pytest.fixture(scope="class", params=[False, True], ids=["sync", "async"])
def overlapped(request):
    return request.param


def test_an_engine_without_the_kernels_for_penalties_leaves_those_to_vllm(checkpoint):
    with bursting(checkpoint, overlapped=False, penalties=False) as engine:
        (request,) = generate(engine, prompts(5), max_tokens=4, logit_bias={7: 100})
        assert list(request.outputs[0].token_ids) == [7] * 4
        assert engine.status()["engine_sampled"] == {"penalties": 3}


@pytest.mark.cpu
@pytest.mark.skipif(releases.series() < releases.FIRST_ADJUSTING, reason="it is not guarded")
def test_a_list_too_long_for_vllms_sampler_is_refused_and_the_engine_lives(tmp_path):
    too_long = {
        "logit_bias": dict.fromkeys(range(1025), 1.0),
        "allowed_token_ids": [*range(1025)],
        "stop_token_ids": [*range(128)],  # The model's EOS is one more.
    }
    path = save(make_model("qwen3", vocab_size=1100, eos_token_id=EOS), tmp_path)
    with bursting(path, overlapped=False) as engine:
        for name, entries in too_long.items():
            with pytest.raises(Exception, match=rf"{name} has \d+ entries, and vLLM's sampler"):
                generate(engine, prompts(5), max_tokens=2, min_tokens=1, **{name: entries})
        longest = dict.fromkeys(range(1023), 0.0) | {1050: 100.0}
        (request,) = generate(engine, prompts(5), max_tokens=9, temperature=0, logit_bias=longest)
    assert list(request.outputs[0].token_ids) == [1050] * 9


class TestOneEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, checkpoint, overlapped):
        with bursting(checkpoint, overlapped, penalties=True) as engine:
            yield engine

    @pytest.mark.parametrize(
        "settings",
        [
            {"temperature": 0},
            HOT,
            {**CHAT, "seed": -5},
            {"min_p": 0.3, "seed": 2**40},
        ],
        ids=["greedy", "temperature", "chat", "min-p"],
    )
    def test_the_kernel_draws_what_vllms_sampler_draws(self, engine, settings):
        inputs = prompts(13, 30)  # both cross a block edge inside a burst
        with expecting_bursts(engine):
            ours = generate(engine, inputs, max_tokens=16, **settings)
        assert seen(ours) == seen(single_stepped(engine, inputs, max_tokens=16, **settings))

    @pytest.mark.every_release
    def test_no_extreme_setting_stops_the_engine_and_each_gives_its_limit(self, engine):
        choose = random.Random(0).choice
        limits = [{"top_p": 1e-50}, {"top_p": 1e-45}, {"top_k": 1}, {"min_p": 1}]
        each = [
            {name: choose(values) for name, values in EXTREMES.items()} | limit
            for limit in (*limits, *[{}] * 12)
        ]
        inputs = prompts(*[64 - K - 1] * len(each))  # the model's length ends them after one burst
        with expecting_bursts(engine):
            ours = generate(engine, inputs, each)
        for request, own in zip(ours, each, strict=True):
            tokens = request.outputs[0].token_ids
            assert set(tokens) <= set(range(1000)), own
            assert len(tokens) == K + 1 or tokens[-1] in own["stop_token_ids"], own
        assert_greedy_for(engine.path, ours[: len(limits)], skip=1)  # vLLM draws the first token
        if not ON_GPU:  # in bf16, vLLM keeps ties past the cut
            assert seen(ours) == seen(single_stepped(engine, inputs, each))

    def test_a_min_tokens_past_32_bits_masks_the_stop_up_to_the_models_length(self, engine):
        settings = {"logit_bias": {EOS: 100.0}, "min_tokens": 2**40, "max_tokens": 2**40}
        (request,) = generate(engine, prompts(61), ignore_eos=False, temperature=0, **settings)
        (output,) = request.outputs
        assert len(output.token_ids) == 3 and EOS not in output.token_ids

    def test_top_p_parts_from_vllms_only_where_that_keeps_a_tie_past_the_cut(self, engine):
        inputs, settings = prompts(13, 30), {"max_tokens": 16, "top_p": 0.5, "seed": 1}
        with expecting_bursts(engine):
            ours = generate(engine, inputs, **settings)
        theirs = single_stepped(engine, inputs, logprobs=-1, **settings)
        for our, their in zip(ours, theirs, strict=True):
            tokens = our.outputs[0].token_ids, their.outputs[0].token_ids
            for our_token, token, logits in zip(*tokens, logits_of(their), strict=True):
                if our_token != token:
                    kept = _kept_tokens(logits, Sampling(temperature=1.0, top_p=0.5))
                    assert token not in kept and logits[token] == logits[kept[-1]]
                    break

    @pytest.mark.parametrize(
        "kind", ["max_tokens", "token", "many tokens", "string", "model length"]
    )
    def test_each_stop_at_every_offset(self, engine, kind):
        offsets = range(1, K + 3)
        inputs = prompts(*(63 - n if kind == "model length" else 5 for n in offsets))
        free = generate(engine, inputs, max_tokens=12, **HOT)
        stops = [r.outputs[0].token_ids[n] for r, n in zip(free, offsets, strict=True)]
        unused = sorted(set(range(1000)) - {t for r in free for t in r.outputs[0].token_ids})
        each = [
            {
                "max_tokens": {"max_tokens": n + 1},
                "token": {"stop_token_ids": [stop]},
                "many tokens": {"stop_token_ids": [*unused[:100], stop]},
                "string": {"stop": [f" w{stop}"]},
                "model length": {},
            }[kind]
            for n, stop in zip(offsets, stops, strict=True)
        ]
        with expecting_bursts(engine):
            ours = generate(engine, inputs, each, max_tokens=12, **HOT)
        assert seen(ours) == seen(single_stepped(engine, inputs, each, max_tokens=12, **HOT))
        assert [len(request.outputs[0].token_ids) - 1 for request in ours] == list(offsets)
        assert_all_blocks_free(engine)

    @pytest.mark.every_release
    @pytest.mark.parametrize("kind", ["max_tokens", "model length", "token", "string", "seed"])
    def test_a_client_gets_what_single_steps_give(self, engine, kind):
        offsets = range(1, K + 3)
        inputs = prompts(*(63 - n if kind == "model length" else 5 for n in offsets))
        greedy = {"max_tokens": 12, "temperature": 0}
        free = generate(engine, inputs, **greedy)
        stops = [r.outputs[0].token_ids[n] for r, n in zip(free, offsets, strict=True)]
        each = [
            {
                "max_tokens": {"max_tokens": n + 1},
                "model length": {},
                "token": {"stop_token_ids": [stop]},
                "string": {"stop": [f" w{stop}"]},
                "seed": {"temperature": 1.0, "seed": n},
            }[kind]
            for n, stop in zip(offsets, stops, strict=True)
        ]
        with engine.counting() as counts:
            ours = generate(engine, inputs, each, **greedy)
        assert seen(ours) == seen(single_stepped(engine, inputs, each, **greedy))
        assert counts.keys() == {"tokens"}
        if kind in ("max_tokens", "model length"):  # no step follows the last burst
            assert counts["tokens"] == sum(offsets)

    def test_eos_at_every_offset(self, engine):
        # Tokens depend on the seed almost alone at this temperature. At its offset, each of
        # these seeds gives EOS more noise than any other token, by 3.
        offsets = range(1, K + 2)
        each = [{"seed": seed} for seed in [456, 36579, 5976, 15357, 10695, 10958, 35319, 777]]
        inputs, settings = prompts(*[5] * len(each)), {"temperature": 2.0, "ignore_eos": False}
        with expecting_bursts(engine):
            ours = generate(engine, inputs, each, max_tokens=12, **settings)
        assert seen(ours) == seen(single_stepped(engine, inputs, each, max_tokens=12, **settings))
        assert [(len(tokens) - 1, tokens[-1], why) for tokens, _, why, _ in seen(ours)] == [
            (n, EOS, "stop") for n in offsets
        ]

    def test_a_stream_carries_nothing_past_a_stop_string(self, engine):
        (free,) = generate(engine, prompts(5), max_tokens=12, **HOT)
        tokens, core = list(free.outputs[0].token_ids), engine.llm.llm_engine
        delta = {"output_kind": RequestOutputKind.DELTA, "stop": [f" w{tokens[4]}"]}
        sampling = SamplingParams(max_tokens=12, **delta, **HOT)
        core.add_request("stream", {"prompt_token_ids": prompts(5)[0]}, sampling)
        chunks = []
        while core.has_unfinished_requests():
            chunks += [output.outputs[0] for output in core.step()]
        drain(engine)
        assert [list(chunk.token_ids) for chunk in chunks] == [[token] for token in tokens[:5]]
        assert "".join(chunk.text for chunk in chunks) == "".join(f" w{t}" for t in tokens[:4])

    @pytest.mark.every_release
    def test_a_prefix_hit_on_generated_tokens_matches(self, engine):
        with expecting_bursts(engine):
            (first,) = generate(engine, prompts(12), max_tokens=22, temperature=0)
        (second,) = engine.generate([first.prompt_token_ids + first.outputs[0].token_ids], 2)
        assert second.num_cached_tokens == 32 and engine.error([second]) <= 1

    def test_slots_past_a_stop_are_never_served_from_the_cache(self, engine):
        (free,) = generate(engine, prompts(12), max_tokens=12, **HOT)
        tokens = free.outputs[0].token_ids
        # The stop token completes a block, but was never fed back, so it has no KV.
        generate(engine, prompts(12), max_tokens=12, stop_token_ids=[tokens[3]], **HOT)
        (again,) = engine.generate([free.prompt_token_ids + tokens], 2)
        assert again.num_cached_tokens == 0 and engine.error([again]) <= 1

    def test_two_choices_come_out_as_single_stepped(self, engine):
        settings = {"n": 2, "max_tokens": 10, **HOT}
        with expecting_bursts(engine):
            first, second = seen(generate(engine, prompts(5), **settings))
        assert first != second
        assert [first, second] == seen(single_stepped(engine, prompts(5), **settings))

    @pytest.mark.parametrize(
        ("setting", "reason"),
        [
            ({"logprobs": -1}, "logprobs"),
            ({"prompt_logprobs": 1}, "logprobs"),
            ({"allowed_token_ids": [1, 2]}, "token_lists"),
            ({"bad_words": ["w3"]}, "token_lists"),
            ({"extra_args": {"unknown": 1}}, "other_setting"),
            # vLLM turns this into an array.
            ({"prompt_logprob_token_ids": [[1, 2]] * 5}, "other_setting"),
        ],
        ids=lambda x: x if isinstance(x, str) else next(iter(x)),
    )
    def test_other_settings_get_the_forward_pass_and_vllms_sampler(self, engine, setting, reason):
        before = engine.status()
        with engine.counting() as counts:
            generate(engine, prompts(5, 6), [{}, setting], max_tokens=3, temperature=0)
        after = engine.status()
        assert counts == {"tokens": 4} and after["bursts"] == before["bursts"]
        assert Counter(after["engine_sampled"]) - Counter(before["engine_sampled"]) == {reason: 4}

    @pytest.mark.skipif(releases.series() < releases.FIRST_ADJUSTING, reason="vLLM samples these")
    def test_penalties_biases_and_min_tokens_come_out_as_single_stepped(self, engine):
        """Under such biases a few tokens compete, and every count and bit of a logit matters."""
        few = {"logit_bias": {3: 100.0, 401: 99.5, 402: 99.7, 999: 100.0}}
        each = [
            few,
            {**few, "frequency_penalty": 0.3},
            {**few, "presence_penalty": 1.9, "temperature": 0.8, "top_k": 3, "seed": 1},
            {"logit_bias": {44: 6.0, 7: 5.0}, "repetition_penalty": 1.6},
            {"logit_bias": {EOS: 50.0}, "min_tokens": 5, "ignore_eos": False},
            {},
        ]
        inputs, settings = prompts(5) * len(each), {"max_tokens": 10, "temperature": 0}
        generate(engine, prompts(3), max_tokens=1)  # The scheduler learns of the worker.
        before = engine.status()["engine_sampled"]
        with expecting_bursts(engine):
            ours = seen(generate(engine, inputs, each, **settings))
        assert engine.status()["engine_sampled"] == before
        assert ours == seen(single_stepped(engine, inputs, each, **settings))
        assert len({tuple(x[0]) for x in ours}) == len(each) and ours[4][0][5:] == [EOS]

    def test_a_batch_of_mixed_settings_honours_each(self, engine):
        schema = StructuredOutputsParams(json={"enum": ["w1", "w2"]})
        each = [
            {"temperature": 0, "max_tokens": 20},
            {**HOT, "max_tokens": 20},
            {"temperature": 0, "frequency_penalty": 2.0},
            {"temperature": 0, "logprobs": 2},
            {**HOT, "n": 2},
            {"temperature": 0, "structured_outputs": schema, "ignore_eos": False},
        ]
        inputs = prompts(*[6] * len(each))
        with expecting_bursts(engine):  # once the others have finished
            requests = generate(engine, inputs, each, max_tokens=6)
        alone = [
            generate(engine, [x], [own], max_tokens=6) for x, own in zip(inputs, each, strict=True)
        ]
        if not ON_GPU:  # there, stock's prefill rounds differently in another batch
            assert seen(requests) == seen(request for (request,) in alone)
        assert_greedy_for(engine.path, [requests[0], requests[3]])
        assert (
            len(set(requests[2].outputs[0].token_ids)) == 6 == len(requests[3].outputs[0].logprobs)
        )
        assert len(requests[4].outputs) == 2
        assert json.loads(requests[5].outputs[0].text.replace(" ", "")) in ("w1", "w2")

    @pytest.mark.every_release
    def test_the_switch_may_flip_between_any_two_steps(self, engine, monkeypatch):
        core, lengths = engine.llm.llm_engine, []
        runner = core.model_executor.driver_worker.worker.model_runner
        prepare = runner.prepare_inputs

        def prepare_and_watch(*args, **kwargs):
            batch = prepare(*args, **kwargs)
            lengths.append((batch.seq_lens[0].item(), batch.seq_lens_cpu_upper_bound[0].item()))
            return batch

        monkeypatch.setattr(runner, "prepare_inputs", prepare_and_watch)
        sampling = SamplingParams(temperature=0, max_tokens=50, ignore_eos=True)
        core.add_request("flipped", {"prompt_token_ids": prompts(9)[0]}, sampling)
        with engine.counting() as counts, expecting_bursts(engine):
            steps = 0
            while core.has_unfinished_requests():
                engine.enable(steps % 6 < 4)
                outputs, steps = core.step(), steps + 1
        engine.enable(True)
        assert counts["disabled"] > 0 and sum(counts.values()) == 49
        assert all(on_device == on_host for on_device, on_host in lengths)
        assert_greedy_for(engine.path, outputs[-1:])

    @pytest.mark.every_release
    @pytest.mark.parametrize("cause", ["cache reset", "no blocks"])
    def test_a_request_preempted_in_mid_burst_matches(self, engine, cause):
        core = engine.llm.llm_engine
        sampling = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
        core.add_request("reset", {"prompt_token_ids": prompts(9)[0]}, sampling)
        (request,), steps = scheduler_of(engine).requests.values(), 0
        while core.has_unfinished_requests():
            assert steps < 100
            with pytest.MonkeyPatch.context() as patch:
                if steps == 3 and cause == "cache reset":
                    assert core.reset_prefix_cache(reset_running_requests=True)
                elif steps == 3:
                    blocks = scheduler_of(engine).kv_cache_manager
                    patch.setattr(blocks, "allocate_slots", lambda *args, **kwargs: None)
                outputs, steps = core.step(), steps + 1
        assert request.num_preemptions == 1 and len(outputs[-1].outputs[0].token_ids) == 40
        assert_greedy_for(engine.path, outputs[-1:])
        drain(engine)
        assert_all_blocks_free(engine)

    @pytest.mark.every_release
    def test_a_step_reads_none_of_vllms_computed_configuration(self, engine, monkeypatch):
        """One such property scans the installed packages."""
        config, readers = type(engine.llm.llm_engine.vllm_config), set()

        def watched(self, name):
            if isinstance(getattr(config, name, None), property):
                readers.add(sys._getframe(1).f_globals["__name__"])
            return object.__getattribute__(self, name)

        with monkeypatch.context() as patch, expecting_bursts(engine):
            patch.setattr(config, "__getattribute__", watched)
            assert engine.llm.llm_engine.vllm_config.max_concurrent_batches
            generate(engine, prompts(9), max_tokens=20, temperature=0)
        assert __name__ in readers and not any(x.startswith("vllm_mpk") for x in readers)


@pytest.mark.slow
def test_output_does_not_depend_on_the_cap(checkpoint, overlapped):
    outputs = []
    for cap in (1, 2, 7, 16):
        with bursting(checkpoint, overlapped, cap) as engine, expecting_bursts(engine, cap):
            each = [{"temperature": 0}, HOT, {**CHAT, "seed": 1}]
            outputs.append(seen(generate(engine, prompts(9, 14, 20), each, max_tokens=36)))
    assert all(output == outputs[0] for output in outputs)


@pytest.mark.smoke
@pytest.mark.parametrize(  # steps in flight
    "depth", [*(pytest.param(n, marks=pytest.mark.every_release) for n in (1, 2)), 3]
)
def test_a_small_pool_preempts_as_stock_does_and_survivors_match(checkpoint, depth):
    if depth > 2 and not hasattr(EngineArgs, "async_scheduling_depth"):
        pytest.skip("this vLLM keeps at most two steps in flight")
    options = {"num_gpu_blocks_override": 9, "disable_log_stats": False}
    options["async_scheduling_depth"] = depth if depth > 2 else None
    with bursting(checkpoint, depth > 1, **options) as engine:
        core = engine.llm.llm_engine

        def preemptions():
            metrics = {metric.name: metric for metric in engine.llm.get_metrics()}
            return metrics["vllm:num_preemptions"].value

        # The pool is full. The first row ends just in time for the others to take its blocks.
        each = [{"max_tokens": 3}, {}, {}, {}]
        single_stepped(engine, prompts(20, 27, 27, 20), each, max_tokens=10, temperature=0)
        assert_greedy_for(
            checkpoint,
            generate(engine, prompts(20, 27, 27, 20), each, max_tokens=10, temperature=0),
        )
        assert preemptions() == 0

        sampling = SamplingParams(temperature=0, max_tokens=36, ignore_eos=True)
        for index, prompt in enumerate(prompts(5, 9, 12, 14, 15, 20, seed=4)):
            core.add_request(str(index), {"prompt_token_ids": prompt}, sampling)
        finished, steps = [], 0
        with expecting_bursts(engine):
            while core.has_unfinished_requests():
                finished += [output for output in core.step() if output.finished]
                if (steps := steps + 1) in (4, 9):
                    core.abort_request([str(steps // 4)])
        drain(engine)
        assert preemptions() > 0
        assert sorted(request.request_id for request in finished) == ["0", "3", "4", "5"]
        assert all(len(request.outputs[0].token_ids) == 36 for request in finished)
        assert_greedy_for(checkpoint, finished)
