"""Models with recurrent state in real engines, against transformers."""

from functools import partial
from itertools import product

import multimodal
import pytest
import vllm
from bursts import (
    K,
    assert_all_blocks_free,
    assert_greedy_for,
    assert_survivors_match,
    bursting,
    expecting_bursts,
    generate,
)
from engines import ON_GPU, logits_of, prompts, running, save
from fp8_engines import assert_matches, write
from harness.fp8_attention import fp8_attention_options
from hybrids import (
    OPTIONS,
    PUBLISHED_HEADS,
    block_size_of,
    make_hybrid,
    needs_hybrids,
    poison_free_blocks,
    run_steps,
    save_with_tower,
)
from models import rms
from speculation import GREEDY, runner_of

from vllm_mpk import UnsupportedError
from vllm_mpk.ops.delta_net import DeltaNet

pytestmark = needs_hybrids
slow = pytest.mark.slow
HOT = {"temperature": 2.0, "seed": 3}  # Tokens seldom repeat, so each can serve as a stop.


def assert_logits_match(engine, lengths=(39, 20, 1), tokens=6):
    engine.llm.reset_prefix_cache()
    with engine.counting() as counts:
        requests = engine.generate(prompts(*lengths), tokens)
    assert counts["tokens"] + counts.get("mixed", 0) == (tokens - 1) * len(lengths)
    assert counts["tokens"] >= (tokens - 2) * len(lengths) and engine.error(requests) <= 1


@pytest.mark.parametrize(
    ("family", "overrides", "options"),
    [
        ("lfm2", {}, {}),
        ("qwen3_next", {}, {"enable_prefix_caching": False}),
        pytest.param("qwen3_5_moe_text", PUBLISHED_HEADS, {"max_model_len": 1024}, marks=slow),
    ],
    ids=["lfm2", "qwen3-next without prefix caching", "qwen3.5 with experts and published heads"],
)
def test_a_hybrid_family_matches_and_bursts(family, overrides, options, tmp_path):
    path = save(make_hybrid(family, **overrides), tmp_path)
    with bursting(path, overlapped=True, **OPTIONS | options) as engine:
        assert_logits_match(engine)
        with expecting_bursts(engine):
            assert_greedy_for(path, generate(engine, prompts(3, 30), max_tokens=20, **GREEDY))
        errors = engine.status()["program"]["self_check"]
    assert errors.keys() == {"logits", "kv", "conv"} | ({"state"} if family != "lfm2" else set())


@slow
def test_a_convolutions_state_may_have_its_channels_first(tmp_path, monkeypatch):
    from vllm.model_executor.layers.mamba import mamba_utils

    monkeypatch.setattr(mamba_utils, "get_conv_state_layout", lambda: "DS")
    with running(save(make_hybrid("qwen3_5_text"), tmp_path), **OPTIONS) as engine:
        layer = runner_of(engine).model.model.layers[0].linear_attn
        assert layer.kv_cache[0].shape[1:] == (320, 3)
        assert_logits_match(engine)


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    return save(make_hybrid("qwen3_5_text"), tmp_path_factory.mktemp("qwen3_5"))


class TestWithPrefixCaching:
    """By default vLLM keeps only a request's last state. It can also keep one for each block."""

    @pytest.fixture(scope="class", params=["async", pytest.param("sync, dense", marks=slow)])
    @staticmethod
    def engine(request, qwen):
        options = {**OPTIONS, "num_gpu_blocks_override": 150}
        with pytest.MonkeyPatch.context() as patch:
            if "dense" in request.param:
                dense = {"prefix_cache_retention_interval": None, "prefix_match_unit": 16}
                patch.setattr(vllm, "LLM", partial(vllm.LLM, **dense))
            with bursting(qwen, request.param == "async", **options) as engine:
                yield engine

    def test_each_row_matches_over_stale_pages(self, engine):
        poison_free_blocks(engine)
        size = block_size_of(engine)
        assert_logits_match(engine, (size - 2, 1, size, 7, size - 1, 2, 5, 3, 9), tokens=4)

    def test_a_prefix_hit_has_the_state_at_its_blocks_end(self, engine):
        """The block ends at each offset of a burst."""
        size = block_size_of(engine)
        inputs = prompts(*range(size - K - 1, size, 1 if ON_GPU else 3))
        with expecting_bursts(engine):
            firsts = generate(engine, inputs, max_tokens=2 * K + 4, **GREEDY)
        assert_greedy_for(engine.path, firsts)
        seconds = engine.generate([x.prompt_token_ids + x.outputs[0].token_ids for x in firsts], 2)
        assert {x.num_cached_tokens for x in seconds} == {size} and engine.error(seconds) <= 1

    def test_no_state_from_past_a_stop_is_cached(self, engine):
        """The kernel sees only the first kind of stop, and a step in flight sees none."""
        stops = list(product(("token", "many tokens", "string"), (3, 4, 5)))
        inputs = prompts(*[(size := block_size_of(engine)) - 5] * len(stops))
        free = [x.outputs[0].token_ids for x in generate(engine, inputs, max_tokens=9, **HOT)]
        unused = sorted(set(range(1000)).difference(*free))[:100]
        stop_at = {
            "token": lambda token: {"stop_token_ids": [token]},
            "many tokens": lambda token: {"stop_token_ids": [*unused, token]},
            "string": lambda token: {"stop": [f" w{token}"]},
        }
        each = [stop_at[kind](x[n]) for x, (kind, n) in zip(free, stops, strict=True)]
        stopped = generate(engine, inputs, each, max_tokens=30, **HOT)
        assert [len(x.outputs[0].token_ids) - 1 for x in stopped] == [n for _, n in stops]
        again = engine.generate([x + y for x, y in zip(inputs, free, strict=True)], 2)
        assert again[-1].num_cached_tokens == size and engine.error(again) <= 1

    @pytest.mark.parametrize("period", [2, 3])
    def test_the_switch_may_flip_around_a_blocks_end(self, engine, period):
        """A burst that then runs on stock makes one token, so the next starts early."""
        inputs = prompts(*[block_size_of(engine) - x for x in (K + 1, 2 * K + 1)])
        with engine.counting() as counts:
            firsts = run_steps(engine, inputs, lambda step: engine.enable(step % period != 1), 20)
        engine.enable(True)
        assert counts.keys() == {"tokens", "disabled"}
        seconds = engine.generate([x.prompt_token_ids + x.outputs[0].token_ids for x in firsts], 1)
        assert all(x.num_cached_tokens for x in seconds) and engine.error(seconds) <= 1

    def test_a_request_may_be_preempted_in_mid_burst(self, engine):
        def preempt(step):
            if step in (3, 8):
                assert engine.llm.llm_engine.reset_prefix_cache(reset_running_requests=True)

        with expecting_bursts(engine):
            run_steps(engine, prompts(block_size_of(engine) - 20), preempt, tokens=45)
        assert_all_blocks_free(engine)

    def test_timing_the_paths_leaves_later_requests_right(self, engine):
        from vllm_mpk.engines.vllm.worker.memory import clear_pool
        from vllm_mpk.engines.vllm.worker.timed_steps import TimedSteps

        engine.llm.reset_prefix_cache()
        worker = engine.llm.llm_engine.model_executor.driver_worker.worker
        clear_pool(worker.model_runner)
        with pytest.MonkeyPatch.context() as patch:
            steps = TimedSteps(worker, worker._selector.launcher)
            patch.setattr(worker, "_selector", None)  # It is so at start-up.
            assert min(steps.time_shape(2, block_size_of(engine) - 9)) > 0
        assert_logits_match(engine, (5,), tokens=3)


@pytest.mark.parametrize("caching", [pytest.param(True, marks=pytest.mark.gpu), False])
def test_survivors_of_preemptions_and_aborts_match(caching, tmp_path):
    """Each page is soon reused by another request, as KV or as a state."""
    path = save(make_hybrid("lfm2"), tmp_path)
    options = {**OPTIONS, "max_model_len": 64, "enable_prefix_caching": caching}
    with bursting(path, True, num_gpu_blocks_override=18, **options) as engine:
        assert_survivors_match(engine)
        assert max(engine.status()["bursts"]) > 1


@slow
@pytest.mark.parametrize("alone", [False, True], ids=["with images", "--language-model-only"])
def test_the_published_form_of_qwen3_5_matches(alone, tmp_path):
    path, options = save_with_tower(tmp_path), {"mm_encoder_attn_backend": "TORCH_SDPA"}
    options |= {"language_model_only": alone, "limit_mm_per_prompt": {"image": 2, "video": 0}}
    images = [[], []] if alone else [[(32, 40)], [(24, 16), (16, 32)]]
    inputs = [multimodal.image_prompt("qwen3_vl", 5, x, 2, seed) for seed, x in enumerate(images)]
    with bursting(path, overlapped=True, **OPTIONS, **options) as engine:
        assert "nvidia" in type(runner_of(engine).model).__module__
        with engine.counting() as counts:
            requests = engine.generate(inputs, 5)
        assert counts == {"tokens": 8} and multimodal.error(engine, inputs, requests) <= 1
        with expecting_bursts(engine):
            requests = generate(engine, inputs, max_tokens=20, **GREEDY)
        multimodal.assert_greedy(engine, inputs, requests)


@slow
def test_fp8_weights_in_blocks_match(tmp_path):
    sizes = {"hidden_size": 256, "num_attention_heads": 4, "linear_num_key_heads": 4}
    sizes |= {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
    model = make_hybrid("qwen3_5_moe_text", linear_num_value_heads=8, **sizes)
    keep = "lm_head|gate$|in_proj_[ab]$"  # Qwen's own checkpoints leave these in 16 bits.
    path, options, truth = write(model, tmp_path, "fp8-block", keep=keep)
    with running(path, **OPTIONS | options | {"max_num_seqs": 8}) as engine:
        assert_matches(engine, truth)


@slow
@pytest.mark.cpu
def test_an_fp8_kv_cache_shares_the_pool_with_the_states(qwen):
    options = {**OPTIONS, **fp8_attention_options(), "max_num_seqs": 8}
    with running(qwen, kv_cache_dtype="fp8", **options) as engine:
        with engine.counting() as counts:
            (request,) = engine.generate(prompts(block_size_of(engine) - 2), 6)
        (exact,) = engine.exact_logits([request])
    assert counts == {"tokens": 5} and (rms(logits_of(request) - exact) / rms(exact)).max() < 0.1


@pytest.mark.cpu
def test_a_kernel_that_leaves_a_wrong_state_is_refused(qwen, monkeypatch):
    """This step's logits are right, and only the next one's would show it."""
    advance = DeltaNet.advance

    def halving(body, tile, request, tensors):
        output = advance(body, tile, request, tensors)
        tensors["state"][request.blocks[0], tile.begin * body.group_size] /= 2
        return output

    monkeypatch.setattr(DeltaNet, "advance", halving)
    refusal = pytest.raises(UnsupportedError, match=r"logits by 0\.0%.* state by [1-9]")
    with refusal, running(qwen, **OPTIONS):
        pass
