"""Speculation on models with recurrent state, where a rejected draft has already advanced it."""

import multimodal
import pytest
from bursts import assert_all_blocks_free, assert_greedy_for, drain, generate
from drafters import save_with_drafter
from emulator import emulating
from engines import prompts, save
from hybrids import (
    OPTIONS,
    PUBLISHED_HEADS,
    block_size_of,
    make_counting,
    make_hybrid,
    needs_hybrids,
    poison_free_blocks,
    run_steps,
    save_with_tower,
    with_mtp,
)
from speculation import (
    GREEDY,
    NGRAM,
    ROUNDS,
    acceptance,
    assert_as_stock,
    assert_partly_accepted,
    in_rounds,
    speculating,
    verified,
)
from vllm import SamplingParams

pytestmark = needs_hybrids
slow = pytest.mark.slow
PATHS = {"verified": verified, "rounds": in_rounds}
each_path = pytest.mark.parametrize("decode", PATHS.values(), ids=PATHS)


def assert_both_paths_are_as_stock(engine, inputs, tokens=16):
    for decode in PATHS.values():
        assert_partly_accepted(assert_as_stock(engine, decode, inputs, max_tokens=tokens))


def assert_a_lone_token_may_join(engine):
    """vLLM would pad this prompt with drafts, and then prefill those too."""
    engine.llm.reset_prefix_cache()
    core, finished = engine.llm.llm_engine, []
    for name, prompt in zip("ab", prompts(5, 1), strict=True):
        settings = SamplingParams(max_tokens=12, ignore_eos=True, logprobs=-1, **GREEDY)
        core.add_request(name, {"prompt_token_ids": prompt}, settings)
        finished += core.step()
    while core.has_unfinished_requests():
        finished += core.step()
    drain(engine)
    finished = [x for x in finished if x.finished]
    assert len(finished) == 2 and engine.error(finished) <= 1


@slow
class TestQwensOwnMtp:
    @pytest.fixture(scope="class")
    @staticmethod
    def engine(tmp_path_factory):
        pair = with_mtp(save(make_counting(), tmp_path_factory.mktemp("mtp")))
        options = {**OPTIONS, "num_gpu_blocks_override": 200}
        with speculating(pair.target, pair.config(3), overlapped=True, **options) as engine:
            yield engine

    def test_tokens_and_acceptance_are_stocks_over_stale_pages(self, engine):
        poison_free_blocks(engine)
        assert_both_paths_are_as_stock(engine, prompts(3, block_size_of(engine) - 9))

    def test_a_launch_of_several_rounds_leaves_the_last_ones_slot(self, engine):
        before = engine.status()["bursts"].get(ROUNDS, 0)
        assert_greedy_for(engine.path, in_rounds(engine, prompts(2, 3), max_tokens=24, **GREEDY))
        assert engine.status()["bursts"][ROUNDS] > before

    def test_every_verified_rows_logits_match(self, engine):
        engine.llm.reset_prefix_cache()
        assert engine.error(engine.generate(prompts(block_size_of(engine) - 4), 10)) <= 1

    @each_path
    def test_a_prefix_hit_never_has_a_rejected_drafts_state(self, engine, decode):
        """The block ends at each row of a round."""
        size = block_size_of(engine)
        firsts = decode(engine, prompts(*range(size - 9, size - 5)), max_tokens=14, **GREEDY)
        seconds = engine.generate([x.prompt_token_ids + x.outputs[0].token_ids for x in firsts], 1)
        assert {x.num_cached_tokens for x in seconds} == {size} and engine.error(seconds) <= 1

    def test_the_switch_may_flip_and_a_request_be_preempted(self, engine):
        def disturb(step):
            engine.enable(step % 3 != 2)
            if step == 7:
                assert engine.llm.llm_engine.reset_prefix_cache(reset_running_requests=True)

        with engine.counting() as counts:
            run_steps(engine, prompts(2, block_size_of(engine) - 14), disturb, tokens=36)
        engine.enable(True)
        assert counts.keys() >= {"tokens", "disabled"}
        assert_all_blocks_free(engine)

    def test_a_prompt_of_one_token_may_join_a_running_request(self, engine):
        assert_a_lone_token_may_join(engine)

    def test_the_start_up_check_covers_a_rounds_states(self, engine):
        speculation = engine.status()["program"]["speculation"]
        assert speculation["verification_only"] is None
        assert speculation["round"]["self_check"].keys() >= {"conv", "state", "drafts"}


@slow
@pytest.mark.parametrize(
    ("family", "heads", "drafts", "caching"),
    [
        ("qwen3_5_moe_text", PUBLISHED_HEADS, 3, False),
        pytest.param("qwen3_next", {}, 1, True, marks=pytest.mark.cpu),
    ],
    ids=["qwen3.5 with published heads", "qwen3-next"],
)
def test_mtp_with_experts(family, heads, drafts, caching, tmp_path):
    pair = with_mtp(save(make_counting(family, **heads), tmp_path), family, **heads)
    options = {**OPTIONS, "enable_prefix_caching": caching, "max_num_seqs": 2}
    with speculating(pair.target, pair.config(drafts), not caching, **options) as engine:
        assert_both_paths_are_as_stock(engine, prompts(5, 13), tokens=12)
        if not caching:
            assert_a_lone_token_may_join(engine)


@slow
@pytest.mark.cpu
@pytest.mark.parametrize(("method", "drafts"), [("eagle3", 2), ("dflash", 7)])
def test_other_drafters(method, drafts, tmp_path):
    pair, options = save_with_drafter(make_counting(), method, tmp_path), {"max_num_seqs": 2}
    with speculating(pair.target, pair.config(drafts), **OPTIONS | options) as engine:
        assert_both_paths_are_as_stock(engine, prompts(block_size_of(engine) - 9))


@slow
@pytest.mark.cpu
def test_n_grams_on_short_convolutions(tmp_path):
    """Its drafts are wrong, but vLLM accepts some all the same. The logits must follow those."""
    config = NGRAM | {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2.5}
    path = save(make_hybrid("lfm2"), tmp_path)
    with speculating(path, config, overlapped=True, **OPTIONS) as engine:
        with acceptance(engine) as counts:
            firsts = in_rounds(engine, [[*range(1000)][:: 1000 // 5] * 2], max_tokens=30, **GREEDY)
        assert_partly_accepted(counts)
        seconds = engine.generate([x.prompt_token_ids + x.outputs[0].token_ids for x in firsts], 8)
        assert seconds[0].num_cached_tokens == 32 and engine.error(seconds) <= 1


@slow
@pytest.mark.cpu
def test_a_request_with_an_image_gets_verification_and_one_without_gets_rounds(tmp_path):
    pair, options = with_mtp(save_with_tower(tmp_path)), {"mm_encoder_attn_backend": "TORCH_SDPA"}
    options["limit_mm_per_prompt"] = {"image": 1, "video": 0}
    with speculating(pair.target, pair.config(3), True, **OPTIONS, **options) as engine:
        for images in ([(32, 40)], []):
            inputs, before = [multimodal.image_prompt("qwen3_vl", 5, images, 2)], engine.status()
            with engine.counting() as counts, acceptance(engine) as drafts:
                requests = generate(engine, inputs, max_tokens=20, **GREEDY)
            assert_partly_accepted(drafts)
            assert counts.keys() == {"tokens"}
            assert (engine.status()["bursts"] == before["bursts"]) == bool(images)
            multimodal.assert_greedy(engine, inputs, requests)


@slow
@pytest.mark.cpu
def test_the_cuda_source_runs_rounds_on_vllms_pages(tmp_path):
    """The emulator stands in for the GPU, so the start-up check judges the kernels too."""
    pair = with_mtp(save(make_counting(), tmp_path))
    options = {**OPTIONS, "dtype": "bfloat16", "max_num_seqs": 2, "max_model_len": 128}
    with emulating(), speculating(pair.target, pair.config(3), True, **options) as engine:
        with acceptance(engine) as counts:
            inputs = prompts(block_size_of(engine) - 20)
            (first,) = in_rounds(engine, inputs, max_tokens=26, **GREEDY)
        assert_partly_accepted(counts)
        second = engine.generate([first.prompt_token_ids + first.outputs[0].token_ids], 5)
        assert second[0].num_cached_tokens and engine.error(second) <= 1
