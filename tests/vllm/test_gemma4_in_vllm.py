"""Gemma 4 in real engines. Its two kinds of layer get KV blocks of different sizes."""

import json

import four_bit_engines
import fp8_engines
import multimodal
import pytest
import torch
from bursts import (
    assert_greedy_for,
    bursting,
    expecting_bursts,
    generate,
    seen,
    single_stepped,
)
from engines import FEW, ON_GPU, inspect_models_in_this_process, prompts, running, save
from harness import checkpoint_files
from harness.checkpoints import write_fp8, write_truth
from models import GEMMA4_EDGE, GEMMA4_EXPERTS, make_gemma4
from speculation import GREEDY, NGRAM, in_rounds, runner_of, speculating

from vllm_mpk.engines.vllm import releases
from vllm_mpk.targets.gpus import KNOWN

pytestmark = pytest.mark.skipif(
    releases.series() < releases.FIRST_MULTIMODAL, reason="it is tested from the same release on"
)

# For heads of 512, vLLM's own choice on a GPU would be FlashAttention 4.
OPTIONS = {"attention_backend": "TRITON_ATTN" if ON_GPU else None, **FEW}
# As in the 26B and the 31B, a position of a sliding layer has twice the bytes of a full one's.
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 4}
MODELS = {"dense": HEADS, "per-layer embeddings and shared KV": GEMMA4_EDGE}


def saved(folder, **options):
    return save(make_gemma4(fresh_class=True, **options), folder)


@pytest.mark.parametrize("name", MODELS)
def test_logits_bursts_and_a_prefix_hit_match(name, tmp_path):
    path = saved(tmp_path, **MODELS[name])
    options = {"max_model_len": 500, "prefix_cache_retention_interval": 32, **OPTIONS}
    with bursting(path, overlapped=True, **options) as engine:
        assert set(runner_of(engine).block_tables.block_sizes) == {16, 32}
        with engine.counting() as counts:
            requests = engine.generate(prompts(29, 46, 450), 6)
        assert counts == {"tokens": 5 * 3} and engine.error(requests) <= 1

        with expecting_bursts(engine):
            (request,) = generate(engine, prompts(43), max_tokens=24, temperature=0)
        assert_greedy_for(path, [request])
        # Stock now reads the KV that the burst wrote.
        later = engine.generate([[*request.prompt_token_ids, *request.outputs[0].token_ids]], 2)
        assert later[0].num_cached_tokens == 64 and engine.error(later) <= 1


def test_experts_match(tmp_path):
    with running(path := saved(tmp_path, **GEMMA4_EXPERTS), max_model_len=64, **OPTIONS) as engine:
        four_bit_engines.assert_matches(engine, path)
        assert engine.status()["experts"] > 0


def write_in_fp8(source, path, truth):
    """transformers stacks the experts, and an FP8 checkpoint has each one's matrices apart."""
    tensors, stacked = checkpoint_files.read(source), {}
    for name in [x for x in tensors if ".experts." in x]:
        layer, _, kind = name.rpartition(".")
        parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        weight = tensors.pop(name)
        apart = [f"{layer}.{i}.{part}.weight" for i in range(len(weight)) for part in parts]
        tensors |= zip(apart, map(torch.clone, weight.flatten(0, 1).chunk(len(apart))), strict=True)
        stacked[name] = apart, weight.shape
    checkpoint_files.write(source, apart_source := path / "source", tensors)
    write_fp8(apart_source, path, "compressed-channel", keep="router|lm_head")
    write_truth(apart_source, truth, "compressed-channel", keep="router|lm_head")
    tensors = checkpoint_files.read(truth)
    for name, (apart, shape) in stacked.items():
        tensors[name] = torch.cat([tensors.pop(x) for x in apart]).view(shape)
    checkpoint_files.write(source, truth, tensors)


@pytest.mark.slow
def test_fp8_projections_and_experts_match(tmp_path):
    sizes = {"hidden_size": 272, "intermediate_size": 336}  # CUTLASS takes multiples of 16.
    path, truth = tmp_path / "fp8", tmp_path / "truth"
    write_in_fp8(saved(tmp_path / "source", **GEMMA4_EXPERTS, **sizes), path, truth)
    with running(str(path), max_model_len=64, **OPTIONS) as engine:
        graph = four_bit_engines.worker_of(engine)._decoder.graph
        assert {x.down_format.name for x in graph.mixtures} == {"Fp8Rows"}
        fp8_engines.assert_matches(engine, truth)


@pytest.mark.slow
def test_an_fp8_cache_gives_what_stock_gets_from_it(tmp_path):
    with bursting(saved(tmp_path, **HEADS), False, kv_cache_dtype="fp8", **OPTIONS) as engine:
        errors = engine.status()["program"]["self_check"]
        assert errors["logits"] < 0.15 and errors["kv"] < 0.15
        with expecting_bursts(engine):
            burst = generate(engine, prompts(28), max_tokens=12, **GREEDY)
        assert seen(burst) == seen(single_stepped(engine, prompts(28), max_tokens=12, **GREEDY))


@pytest.mark.slow
def test_n_gram_rounds_match(tmp_path):
    path = saved(tmp_path, **GEMMA4_EDGE)
    with speculating(path, NGRAM, **OPTIONS | {"max_num_seqs": 2}) as engine:
        assert_greedy_for(path, in_rounds(engine, [[5, 6, 7] * 9], max_tokens=12, **GREEDY))


@pytest.mark.slow
def test_a_request_with_an_image_decodes_on_the_megakernel(tmp_path):
    path = multimodal.save_multimodal("gemma4", tmp_path)
    inputs = [multimodal.image_prompt("gemma4", 5, sizes, 3) for sizes in ([(24, 96)], [])]
    options = {"limit_mm_per_prompt": {"image": 1, "video": 0}, **OPTIONS}
    with running(path, max_model_len=128, **options) as engine:
        with engine.counting() as counts:
            requests = engine.generate(inputs, 5)
        assert counts == {"tokens": 4 * 2} and multimodal.IMAGE in requests[0].prompt_token_ids
        assert multimodal.error(engine, inputs, requests) <= 1


@pytest.mark.skipif(ON_GPU, reason="it needs vLLM on its CPU platform, as the command has it")
@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        ({}, "", None),
        ({"vocab_size_per_layer_input": 1000}, "", "a table for part of its vocabulary"),
        ({}, "--kv-sharing-fast-prefill", "--kv-sharing-fast-prefill"),
        ({}, "--generation-config {}", "suppress_tokens"),
    ],
)
def test_check_takes_a_multimodal_checkpoint_or_names_the_cause(text, flags, cause, tmp_path):
    from vllm_mpk.engines.vllm.offline.dry_run import dry_run

    inspect_models_in_this_process()
    config = multimodal.config_of("gemma4")
    config.text_config.update({"hidden_size_per_layer_input": 72, **text})
    config.save_pretrained(tmp_path)
    (other := tmp_path / "other").mkdir()
    (other / "generation_config.json").write_text(json.dumps({"suppress_tokens": [7]}))
    flags = f"--dtype bfloat16 --language-model-only --skip-tokenizer-init {flags.format(other)}"
    causes = dry_run([str(tmp_path), *flags.split()], KNOWN["h100"]._replace(sms=6)).causes
    assert [cause in x for x in causes] == [True] * bool(cause), causes
