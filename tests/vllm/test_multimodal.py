"""Multimodal checkpoints in real engines: stock prefills the images, and the megakernel decodes."""

import json

import pytest
from bursts import bursting, drain, expecting_bursts, generate, scheduler_of, seen, single_stepped
from engines import FEW, ON_GPU, inspect_models_in_this_process, running
from models import OTHERS, SMALL
from multimodal import (
    CONFIGS,
    IMAGE,
    assert_greedy,
    config_of,
    error,
    image_prompt,
    save_multimodal,
)
from speculation import GREEDY, NGRAM, acceptance, in_rounds, runner_of, speculating, verified
from transformers import AutoConfig
from vllm import SamplingParams

from vllm_mpk.engines.vllm import releases
from vllm_mpk.targets.gpus import KNOWN

pytestmark = pytest.mark.skipif(
    releases.series() < releases.FIRST_MULTIMODAL, reason="this vLLM's are declined"
)

WITH_MROPE = ("qwen2_5_vl", "qwen3_vl")
LIMITS = {"max_model_len": 128, "max_num_seqs": 4, "limit_mm_per_prompt": {"image": 2, "video": 0}}


def back_ends(family):
    """For Gemma's bidirectional attention at this head size, a GPU would get FlashAttention 4."""
    decoder = "TRITON_ATTN" if ON_GPU and family == "gemma3" else None
    return {"attention_backend": decoder, "mm_encoder_attn_backend": "TORCH_SDPA"}


def clear_deepstack_before_each_step(model, monkeypatch):
    """Stock runs a lone prompt token in a CUDA graph, which leaves out the model's own clearing.

    It would then add an image token's deepstack inputs to the text that follows.
    """
    embed = model.embed_input_ids

    def clear_and_embed(ids, *args, **kwargs):
        model._clear_deepstack_input_embeds(len(ids))
        return embed(ids, *args, **kwargs)

    monkeypatch.setattr(model, "embed_input_ids", clear_and_embed)


def mixed_prompts(family):
    """With M-RoPE, each of these has another offset."""
    return [
        image_prompt(family, 5, [(32, 40)], 3),
        image_prompt(family, 9, [], 0),
        image_prompt(family, 2, [(24, 16), (16, 32)], 2, seed=1),
    ]


# The fast tier has a family with bidirectional attention, and one with M-RoPE and deepstack inputs.
@pytest.fixture(
    scope="module",
    params=[
        "gemma3",
        "qwen3_vl",
        pytest.param("mistral3", marks=pytest.mark.slow),
        pytest.param("qwen2_5_vl", marks=pytest.mark.slow),
    ],
)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def path(family, tmp_path_factory):
    return save_multimodal(family, tmp_path_factory.mktemp(family))


class TestWithImages:
    @pytest.fixture(scope="class")
    @staticmethod
    def engine(path, family):
        with bursting(path, overlapped=True, **LIMITS, **back_ends(family)) as engine:
            yield engine

    def test_the_logits_match(self, engine, family):
        inputs = mixed_prompts(family)
        with engine.counting() as counts:
            requests = engine.generate(inputs, 5)
        assert counts == {"tokens": 4 * len(inputs)}
        assert error(engine, inputs, requests) <= 1

    def test_bursts_match(self, engine, family):
        inputs = mixed_prompts(family)
        with engine.counting() as counts, expecting_bursts(engine):
            requests = generate(engine, inputs, max_tokens=18, temperature=0)
        assert counts == {"tokens": 17 * len(inputs)}
        assert_greedy(engine, inputs, requests)

    def test_a_request_may_be_preempted_and_change_paths(self, engine, family):
        core, prompt = engine.llm.llm_engine, image_prompt(family, 4, [(40, 32)], 2, seed=2)
        sampling = SamplingParams(temperature=0, max_tokens=36, ignore_eos=True)
        core.add_request("flipped", core.renderer.render_cmpl([prompt])[0], sampling)
        (request,), steps = scheduler_of(engine).requests.values(), 0
        with engine.counting() as counts, expecting_bursts(engine):
            while core.has_unfinished_requests():
                engine.enable(steps % 6 < 4)
                if steps == 3:
                    assert core.reset_prefix_cache(reset_running_requests=True)
                outputs, steps = core.step(), steps + 1
        engine.enable(True)
        drain(engine)
        assert request.num_preemptions == 1 and counts["disabled"] > 0
        assert_greedy(engine, [prompt], outputs[-1:])

    def test_a_prefix_hit_may_end_inside_an_image(self, engine, family):
        prompt = image_prompt(family, 8, [(32, 32)], 1, seed=3)
        generate(engine, [prompt], max_tokens=1)
        (request,) = engine.generate([prompt], 4)
        cached = request.num_cached_tokens
        assert request.prompt_token_ids[cached - 1 : cached + 1] == [IMAGE, IMAGE]
        assert error(engine, [prompt], [request]) <= 1

    def test_a_lone_image_token_is_left_to_stock(self, engine, family, monkeypatch):
        """Its id would give the megakernel the placeholder's embedding."""
        if family == "gemma3":
            pytest.skip("its image tokens see each other, so they cannot be prefilled one by one")
        if family == "qwen3_vl":
            clear_deepstack_before_each_step(runner_of(engine).model, monkeypatch)
        monkeypatch.setattr(scheduler_of(engine), "max_num_scheduled_tokens", 1)
        prompt = image_prompt(family, 1, [(16, 16)], 1, seed=4)
        with engine.counting() as counts:
            requests = engine.generate([prompt], 3)
        monkeypatch.undo()
        assert counts == {"tokens": 2}
        assert error(engine, [prompt], requests) <= 1

    def test_a_seed_gives_what_vllms_sampler_draws(self, engine, family):
        inputs, settings = mixed_prompts(family)[:1], {"max_tokens": 4, "temperature": 2, "seed": 5}
        before = engine.status()["bursts"]
        requests = generate(engine, inputs, **settings)
        assert (engine.status()["bursts"] == before) == (family in WITH_MROPE)
        assert seen(requests) == seen(single_stepped(engine, inputs, **settings))

    def test_an_offset_does_not_bring_back_the_noise_of_an_earlier_token(self, engine, family):
        """At this temperature the noise alone picks a token. Stock draws the first ones."""
        if family not in WITH_MROPE:
            pytest.skip("it has no offset")
        core, prompt = engine.llm.llm_engine, image_prompt(family, 2, [(16, 24)], 1, seed=5)
        lag = 2 * 3 - 3  # The image's 2 x 3 tokens take 3 positions.
        sampling = SamplingParams(temperature=2, max_tokens=4 * lag, ignore_eos=True)
        core.add_request("hot", core.renderer.render_cmpl([prompt])[0], sampling)
        (request,) = scheduler_of(engine).requests.values()
        request.sampling_params.temperature = 1e4  # A client may ask for 2 at most.
        with engine.counting() as counts:
            while core.has_unfinished_requests():
                engine.enable(request.num_output_tokens >= lag)
                outputs = core.step()
        drain(engine)
        tokens = outputs[-1].outputs[0].token_ids
        repeats = sum(x == y for x, y in zip(tokens, tokens[lag:], strict=False))
        assert counts["tokens"] >= lag > repeats


@pytest.mark.slow
def test_the_language_model_alone_matches(path, family):
    inputs = [image_prompt(family, length, [], 0) for length in (39, 3)]
    options = {"max_model_len": 128, "block_size": 16, **FEW, **back_ends(family)}
    with running(path, language_model_only=True, **options) as engine:
        with engine.counting() as counts:
            requests = engine.generate(inputs, 4)
        assert counts == {"tokens": 3 * len(inputs)}
        assert error(engine, inputs, requests) <= 1


@pytest.mark.slow
def test_n_gram_speculation_matches(family, tmp_path):
    """With so few words the text repeats, and some drafts are accepted."""
    path, inputs = save_multimodal(family, tmp_path, words=8), mixed_prompts(family)
    with speculating(path, NGRAM, overlapped=True, **LIMITS, **back_ends(family)) as engine:
        with acceptance(engine) as counts:
            requests = in_rounds(engine, inputs, max_tokens=16, **GREEDY)
        assert counts["accepted_tokens"][0] > 0
        assert_greedy(engine, inputs, requests)
        requests = verified(engine, inputs, logprobs=-1, max_tokens=8, **GREEDY)
        assert error(engine, inputs, requests, words=8) <= 1
        if family in WITH_MROPE:
            engine.llm.collective_rpc(assert_checked_drafts_have_their_positions)


def assert_checked_drafts_have_their_positions(worker):
    """The start-up check's drafts follow a prompt, at whose end vLLM's table of positions ends."""
    from vllm_mpk.engines.vllm.worker.checked_steps import CheckedSteps

    runner, launcher = worker.model_runner, worker._selector.launcher
    for name in list(runner.req_states.req_id_to_index):  # It has yet to hear that they finished.
        runner._remove_request(name)
    rows = len(CheckedSteps(worker, launcher).decode_on_stock(worker._decoder)["logits"])
    indices = runner.input_buffers.positions[:rows]
    assert rows > runner.model_state.input_batch.num_reqs
    assert runner.model_state.rope_state.get_positions(rows).tolist() == [indices.tolist()] * 3


@pytest.mark.skipif(ON_GPU, reason="it needs vLLM on its CPU platform, as the command has it")
class TestDryRun:
    @staticmethod
    def of(config, folder, flags=""):
        from vllm_mpk.engines.vllm.offline.dry_run import dry_run

        inspect_models_in_this_process()
        config.save_pretrained(folder)
        arguments = [str(folder), "--dtype", "bfloat16", *flags.split()]
        return dry_run(arguments, KNOWN["h100"]._replace(sms=6))

    @pytest.mark.parametrize("name", [x for x in CONFIGS if x != "gemma4"])
    @pytest.mark.parametrize("flags", ["", "--language-model-only"])
    def test_the_floor_is_the_text_decoders(self, name, flags, tmp_path):
        result = self.of(config := config_of(name), tmp_path, flags)
        text = config.text_config
        layer = 256 + 2 * 64 * text.num_key_value_heads + 256 + 3 * 512
        assert result.causes == []
        assert result.weight_bytes == 2 * 256 * (text.num_hidden_layers * layer + 1024)
        has_offsets = name in WITH_MROPE and not flags
        assert any("an image" in x for x in result.without_bursts) == has_offsets

    def test_video_pruning_is_declined(self, tmp_path):
        result = self.of(config_of("qwen3_vl"), tmp_path, "--video-pruning-rate 0.5")
        assert result.causes == ["video pruning is not supported (drop --video-pruning-rate)"]

    def test_only_n_grams_of_the_vocabulary_may_draft(self, tmp_path):
        def of(config, speculation):
            flag = "--speculative-config " + json.dumps(speculation, separators=(",", ":"))
            return self.of(config, tmp_path / "target", flag)

        config = config_of("gemma3")
        assert of(config, NGRAM).speculation["verification_only"] is None
        drafter = AutoConfig.for_model("llama", architectures=["LlamaForCausalLM"], **SMALL)
        drafter.save_pretrained(tmp_path)
        eagle = {"method": "eagle", "model": str(tmp_path), "num_speculative_tokens": 2}
        assert "other than by n-gram" in of(config, eagle).causes[0]
        config.image_token_index = config.text_config.vocab_size
        assert "past the vocabulary" in of(config, NGRAM).causes[0]

    def test_an_encoder_decoder_model_is_declined_by_name(self, tmp_path):
        config = AutoConfig.for_model("whisper", architectures=["WhisperForConditionalGeneration"])
        flags = "--language-model-only --skip-tokenizer-init"
        assert "encoder-decoder" in " ".join(self.of(config, tmp_path, flags).causes)

    def test_a_model_that_takes_media_while_it_decodes_is_declined(self, tmp_path, monkeypatch):
        from vllm.model_executor.models.mistral3 import Mistral3ForConditionalGeneration as Model

        monkeypatch.setattr(Model, "supports_realtime", True, raising=False)
        causes = self.of(config_of("mistral3"), tmp_path).causes
        assert causes == ["real-time input is not supported"]

    def test_a_composite_back_end_keeps_a_soft_cap(self, tmp_path, monkeypatch):
        from vllm.v1.attention.backends import composite

        from vllm_mpk.engines.vllm.worker.cpu.attention import Backend

        options = {**SMALL, **OTHERS["gemma2"], "final_logit_softcapping": None}
        config = AutoConfig.for_model("gemma2", architectures=["Gemma2ForCausalLM"], **options)
        alone = self.of(config, tmp_path).programs
        parts = [type("Part", (Backend,), {"get_impl_cls": Backend.get_impl_cls})] * 2
        joined = composite.create_composite_attention_backend(
            *parts,
            name="Joined",
            backend_name="JOINED",
            module=__name__,
            routing_policy=composite.MMPrefixAttentionRouting,
        )
        monkeypatch.setattr(Backend, "get_impl_cls", joined.get_impl_cls)
        for programs in (alone, self.of(config, tmp_path).programs):
            assert {getattr(x.body, "soft_cap", 0) for x in programs[0].variants} == {0, 2}
