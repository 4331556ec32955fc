"""Small checkpoints of the models that keep recurrent state, and the options of their engines."""

import copy
import importlib.util
import json
from pathlib import Path

import multimodal
import pytest
import torch
import transformers
from bursts import assert_greedy_for, drain
from drafters import Pair, counting
from engines import save
from harness.stock_kernels import delta_net_options
from models import make_model, unpatched
from safetensors.torch import load_file, save_file
from speculation import runner_of
from vllm import SamplingParams

from vllm_mpk.engines.vllm import releases

needs_hybrids = pytest.mark.skipif(
    not releases.takes_hybrid_models(), reason="this vLLM's are declined"
)
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
_QWEN = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "hidden_size": 264,
    "intermediate_size": 336,
    "num_attention_heads": 6,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": _ROPE,
}
_EXPERTS = {  # Each token takes them all, so rounding cannot give it another.
    "num_experts": 4,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 96,
    "shared_expert_intermediate_size": 160,
}
HYBRIDS = {
    "qwen3_5_text": {**_QWEN, "mamba_ssm_dtype": "float32"},
    "qwen3_5_moe_text": {**_QWEN, **_EXPERTS, "mamba_ssm_dtype": "float32"},
    "qwen3_next": {**_QWEN, **_EXPERTS, "mlp_only_layers": [1, 2, 3], "linear_key_head_dim": 64},
    "lfm2": {
        "num_hidden_layers": 4,
        "layer_types": ["conv", "conv", "full_attention", "conv"],
        **dict.fromkeys(("hidden_size", "block_dim", "conv_dim"), 384),
        "num_attention_heads": 6,
        "block_multiple_of": 24,
        "conv_bias": True,
        "tie_word_embeddings": True,  # vLLM takes that for granted.
    },
}
PUBLISHED_HEADS = {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
# vLLM makes the blocks longer, until one holds a state. It also wants a block for each request.
OPTIONS = {"block_size": 16, "max_model_len": 256, "max_num_seqs": 12, **delta_net_options()}


def make_hybrid(family, **overrides):
    """Its heads forget at rates from one token to a hundred, so any fault in a state lasts."""
    options = copy.deepcopy(HYBRIDS[family] | overrides)  # transformers alters what it is given.
    model = make_model(family, fresh_class=True, **options)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.copy_(torch.linspace(-4.5, 0, len(weight)).bfloat16())
        elif name.endswith("conv1d.weight"):
            weight *= 4  # Or a head's output may cancel, and its norm would magnify a rounding.
        elif "norm" in name and "qwen" in family and "linear_attn" not in name:
            weight.copy_((weight - 1).bfloat16())  # These norms add 1 themselves.
        elif "embedding_norm" in name:
            weight /= 4  # A tied head then gives logits of the usual size.
    return model


def make_counting(family="qwen3_5_text", **overrides):
    """Its drafters are often right."""
    return counting(make_hybrid(family, **overrides))


def save_with_tower(folder):
    """Saves Qwen3.5 as it is published, with a vision tower and M-RoPE."""
    rope = {**_ROPE, "mrope_section": [3, 3, 2], "mrope_interleaved": True}
    text = make_counting(rope_parameters=rope, vocab_size=multimodal.VOCABULARY)
    parts = copy.deepcopy(multimodal.CONFIGS["qwen3_vl"]) | {"text_config": text.config.to_dict()}
    parts["vision_config"] |= {"out_hidden_size": 264, "deepstack_visual_indexes": []}
    config = transformers.AutoConfig.for_model("qwen3_5", **parts)
    model = unpatched(transformers.Qwen3_5ForConditionalGeneration)._from_config(config)
    generator = torch.Generator().manual_seed(0)
    for weight in model.requires_grad_(False).model.visual.parameters():
        values = torch.randn(weight.shape, generator=generator) * weight[0].numel() ** -0.5
        weight.copy_(values.bfloat16())
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.weight.copy_(text.lm_head.weight)[multimodal.START :] = 0
    model.save_pretrained(folder)
    multimodal._processor("qwen3_vl").save_pretrained(folder)
    return str(folder)


def with_mtp(path, family="qwen3_5_text", **overrides):
    """Adds an MTP layer to a counting checkpoint. It passes the last token's code on."""
    layer = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "mlp_only_layers": []}
    donor = save(make_counting(family, **overrides | layer), Path(path, "donor"))
    weights = load_file(file := Path(path, "model.safetensors"))
    for name, weight in load_file(Path(donor, "model.safetensors")).items():
        if ".layers.0." in name:  # With one seed, these would be like the target's own.
            weights["mtp.layers.0." + name.partition(".layers.0.")[2]] = weight.flip(0)
    gains = weights["mtp.layers.0.input_layernorm.weight"]
    for shift, name in enumerate(("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")):
        weights[f"mtp.{name}.weight"] = gains.roll(1 + shift)
    noise = torch.randn(len(gains), len(gains), generator=torch.Generator().manual_seed(1))
    weights["mtp.fc.weight"] = torch.cat([torch.eye(len(gains)), (noise / 24).bfloat16()], 1)
    save_file(weights, file)
    config = json.loads((file := Path(path, "config.json")).read_text())
    config.get("text_config", config).update(mtp_num_hidden_layers=1, num_nextn_predict_layers=1)
    file.write_text(json.dumps(config))
    return Pair(str(path), str(path), "mtp")


def convolution_on_cuda():
    """On a CPU, vLLM's module replaces its own function as it is imported."""
    from vllm.platforms import current_platform

    spec = importlib.util.find_spec("vllm.model_executor.layers.mamba.ops.causal_conv1d")
    module = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(current_platform), "is_cpu", lambda platform: False)
        spec.loader.exec_module(module)
    return module.causal_conv1d_update


def block_size_of(engine):
    return engine.llm.llm_engine.vllm_config.cache_config.block_size


@torch.inference_mode()
def poison_free_blocks(engine):
    """No request is running. All bits set are NaN in every dtype, as KV and as a state."""
    engine.llm.reset_prefix_cache()
    for cache in runner_of(engine).kv_caches_by_layer.values():
        cache[1:].view(torch.uint8).fill_(0xFF)


def run_steps(engine, inputs, before_step, tokens, **settings):
    """Decodes greedily, calls `before_step` with each step's number, and checks the tokens."""
    core, finished, steps = engine.llm.llm_engine, [], 0
    engine.llm.reset_prefix_cache()
    sampling = SamplingParams(max_tokens=tokens, ignore_eos=True, temperature=0, **settings)
    for index, prompt in enumerate(inputs):
        core.add_request(str(index), {"prompt_token_ids": prompt}, sampling)
    while core.has_unfinished_requests():
        before_step(steps)
        finished += [output for output in core.step() if output.finished]
        steps += 1
    drain(engine)
    assert [len(x.outputs[0].token_ids) for x in finished] == [tokens] * len(inputs)
    assert_greedy_for(engine.path, finished)
    return finished
