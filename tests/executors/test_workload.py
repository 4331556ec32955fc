"""The random models that `tune`, `profile` and the benchmarks time."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from harness.checkpoints import FORMS, HEAD_AND_ROUTERS, write_fp8
from models import GEMMA4_EXPERTS, error_ratio, make_gemma4, make_model, make_other
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from vllm_mpk import UnsupportedError
from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.ir.formats import FP8, FP8_BLOCKS, FP8_ROWS
from vllm_mpk.measure.case import Case
from vllm_mpk.measure.precision import Precision
from vllm_mpk.measure.scheme import Scheme
from vllm_mpk.measure.workload import random_context, random_graph, random_model
from vllm_mpk.runtime.decoder import Decoder
from vllm_mpk.runtime.executor import StepInputs

MODELS = Path(__file__).parents[2] / "benchmarks/models"
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
INT8 = {"weights": {"type": "int", "num_bits": 8}}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}


def formats_in(model):
    modules = [x for x in model.modules() if hasattr(x, "quantized")]
    return {x.name: x.format for module in modules for x in module.quantized.values()}


def saved(config, folder, **settings):
    config.update(settings)
    config.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def mixture(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    sizes = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
    make_other("qwen2_moe", dtype=torch.bfloat16, num_experts=2, **sizes).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("form", [name for name, x in FORMS.items() if x.method != "online"])
def test_the_weights_that_a_checkpoint_has_in_fp8_are_held_in_its_format(form, mixture, tmp_path):
    keep = rf"{HEAD_AND_ROUTERS}|0\.self_attn\.o_proj|1\.mlp\.experts"
    write_fp8(mixture, tmp_path, form, keep=keep)
    stored = {x for x, y in load_file(tmp_path / "model.safetensors").items() if y.dtype == FP8}
    expected = {x for x in stored if ".experts." not in x}
    if experts := "model.layers.0.mlp.experts" * any(".experts." in x for x in stored):
        expected |= {f"{experts}.gate_up_proj", f"{experts}.down_proj"}
    format = FP8_BLOCKS if FORMS[form].scales == "block" else FP8_ROWS
    assert formats_in(random_model(str(tmp_path), "meta")) == dict.fromkeys(expected, format)


def test_a_multimodal_checkpoint_gives_its_text_decoder_in_the_formats_that_it_names(tmp_path):
    text = make_gemma4(**GEMMA4_EXPERTS).config
    ignored = ["model.language_model.layers.1.self_attn.o_proj"]
    settings = {"quant_method": "fp8", "ignored_layers": ignored}
    name = saved(
        AutoConfig.for_model("gemma4", text_config=text), tmp_path, quantization_config=settings
    )
    model = random_model(name, "meta")
    plain = {path for path, x in model.named_parameters() if x.dim() > 1 and ".layers." in path}
    expected = "0.router.proj", "1.router.proj", "1.self_attn.o_proj"
    assert plain == {f"model.layers.{x}.weight" for x in expected}
    assert [x.down_format for x in trace_causal_lm(model).mixtures] == [FP8_ROWS] * 2


def test_modelopts_own_file_gives_wildcards_and_the_kv_dtype(tmp_path):
    name = saved(make_model("llama").config, tmp_path)
    settings = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["*.mlp*"]}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    paths = formats_in(random_model(name, "meta"))
    assert len(paths) == 2 * 4 and all("self_attn" in path for path in paths)
    assert random_graph(name, "meta", Precision()).kv_dtype("1") == FP8


def test_a_multimodal_checkpoint_names_the_modules_of_its_text_decoder():
    kept = ["model.language_model.layers.0.linear_attn.in_proj_b"]
    scheme = Scheme.of({**BLOCKS, "modules_to_not_convert": kept})
    paths = (f"model.layers.0.linear_attn.in_proj_{x}.weight" for x in "bz")
    assert list(map(scheme.format_of, paths)) == [None, FP8_BLOCKS]


def test_a_group_that_names_a_module_wins_over_one_for_its_class():
    def group(targets, **more):
        return {"targets": targets, "weights": {"type": "float", "num_bits": 8, **more}}

    groups = {
        "a": group(["Linear"], strategy="channel"),
        "b": group(["re:.*mlp"], strategy="block", block_structure=[128, 128]),
    }
    settings = {"config_groups": groups, "ignore": [r"re:.*\.experts\.\d+\.w\d$"]}
    scheme = Scheme.of({"quant_method": "compressed-tensors", **settings})
    paths = ["self_attn.q_proj.weight", "mlp.up_proj.weight", "mlp.experts.down_proj"]
    assert [scheme.format_of(f"model.layers.0.{x}") for x in paths] == [FP8_ROWS, FP8_BLOCKS, None]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "the method bitsandbytes"),
        ({**GPTQ, "desc_act": True}, "desc_act"),
        ({**GPTQ, "group_size": 16}, "groups of 16"),
        ({**BLOCKS, "weight_block_size": [1, 32]}, "blocks of 1 x 32"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "weights in W4A8_AWQ"),
        ({"quant_method": "compressed-tensors", "config_groups": {"a": INT8}}, "8-bit int"),
    ],
)
def test_other_quantization_is_declined_by_name(settings, cause):
    with pytest.raises(UnsupportedError, match=cause):
        Scheme.of(settings)


@pytest.mark.parametrize("family", ["gemma2", "gemma3_text", "phi3 with partial RoPE", "mixtral"])
def test_the_rest_is_initialised_as_transformers_would(family, tmp_path):
    config = make_other(family).config
    ours = random_model(saved(config, tmp_path), "cpu")
    theirs = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    torch.testing.assert_close(dict(ours.named_buffers()), dict(theirs.named_buffers()))
    ours, theirs = (
        {name: x.float().square().mean().sqrt() for name, x in model.named_parameters()}
        for model in (ours, theirs)
    )
    torch.testing.assert_close(ours, theirs, rtol=0.15, atol=0)


def test_fp8_weights_and_kv_decode_and_their_bytes_are_counted(tmp_path):
    name = saved(make_other("mixtral").config, tmp_path)
    graph = random_graph(name, "cpu", Precision("fp8", "fp8"))
    attention, expert = 256 * (512 + 256) + 4 * (512 + 256), 3 * 256 * 512 + 4 * (2 * 512 + 256)
    assert graph.weight_bytes == 2 * (attention + 2 * expert + 2 * 256 * 4) + 2 * 256 * 1000
    caches, inputs, kv_bytes, *_ = random_context(graph, Case.parse("2x70"))
    assert kv_bytes == 140 * 2 * 2 * 64 * 2
    (decoder := Decoder(graph)).bind(caches, inputs)
    assert 0.1 < decoder.step(2, 70).logits.float().std() < 1


@pytest.mark.parametrize("name", ["qwen3-8b-fp8-channel", "qwen3-30b-a3b-fp8-block"])
def test_only_embeddings_and_routers_are_ever_held_in_16_bits(name):
    model = random_model(str(MODELS / name), "meta", num_hidden_layers=1)
    plain = {path.split(".")[-2] for path, x in model.named_parameters() if x.dim() > 1}
    assert plain - {"gate"} == {"embed_tokens", "lm_head"}


@pytest.mark.parametrize(
    ("settings", "projections", "experts"),
    [
        (GPTQ, "MacheteGroups128", "Int4Groups128"),
        ({**GPTQ, "group_size": -1, "desc_act": True}, "MacheteRows", "Int4Groups128"),
        (
            {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True},
            *["Int4Groups32Zeros"] * 2,
        ),
        ({"quant_method": "mxfp4"}, None, "Mxfp4"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "Nvfp4", "Nvfp4"),
    ],
)
def test_four_bit_weights_have_the_formats_of_an_engine(settings, projections, experts, tmp_path):
    name = saved(make_other("mixtral").config, tmp_path, quantization_config=settings)
    formats = formats_in(random_model(name, "meta", num_hidden_layers=1))
    found = {("experts" in path, format.name) for path, format in formats.items()}
    assert found == {(True, experts), (False, projections)} - {(False, None)}


@pytest.mark.parametrize("settings", [None, {"quant_method": "mxfp4"}])
def test_a_random_gpt_oss_decodes_as_its_own_modules_compute(settings, tmp_path):
    name = saved(make_other("gpt_oss").config, tmp_path, quantization_config=settings)
    model = random_model(name, "cpu", experts_implementation="batched_mm", initializer_range=0.1)
    assert {x.name for x in formats_in(model).values()} == ({"Mxfp4"} if settings else set())
    graph = trace_causal_lm(model.float())
    caches, inputs, *_ = random_context(graph, Case.parse("3x1"))
    (decoder := Decoder(graph)).bind(caches, inputs)
    exact = model(torch.arange(3)[:, None]).logits[:, 0]
    assert error_ratio(decoder.step(3, 1).logits, exact) <= 1


@pytest.mark.parametrize(
    ("name", "precision", "gigabytes"),
    [
        ("qwen3-8b-w4a16", Precision(), 4.83),
        ("qwen3-8b-w4a16", Precision(copy_weights=True), 4.83),
        ("qwen3-8b", Precision(pack_weights=True), 11.41),
    ],
)
@pytest.mark.slow
def test_floors_count_narrow_weights(name, precision, gigabytes):
    graph = random_graph(str(MODELS / name), "meta", precision)
    assert round(graph.weight_bytes / 1e9, 2) == gigabytes


@pytest.mark.gpu
def test_profile_takes_an_fp8_mixture_with_fp8_kv(tmp_path):
    name = saved(make_other("mixtral").config, tmp_path, quantization_config=BLOCKS)
    command = [sys.executable, "-m", "vllm_mpk", "profile", name, "--kv-cache-dtype", "fp8"]
    output = subprocess.check_output([*command, "--output", tmp_path], text=True)
    assert "experts' down" in output and "chose 2.0 distinct experts a layer" in output


def test_a_random_context_holds_drafts_where_one_token_steps_would_find_them():
    plain = trace_causal_lm(make_model())
    caches, inputs, *_ = random_context(graph := replace(plain, max_queries=3), Case.parse("2x65"))
    (verifier := Decoder(graph)).bind(caches, inputs)
    last_rows = verifier.step(6, 65, 2).logits[2::3]
    ids, positions, lengths, slots, table, _ = inputs
    last = ids[2::3].contiguous(), positions[2::3].contiguous(), lengths, slots[2::3].contiguous()
    (decoder := Decoder(plain)).bind(caches, StepInputs(*last, table))
    torch.testing.assert_close(decoder.step(2, 65).logits, last_rows, rtol=0, atol=1e-4)
