"""Small transformers models with seeded weights, and the meaning of "matches"."""

import functools
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec, module_from_spec

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

from vllm_mpk.compiler.tuning import Tuning

SPLIT_FROM = Tuning().split_from
# No block divides these, and a weight row ends in the middle of 16 bytes.
ODD = {"hidden_size": 1096, "intermediate_size": 2184, "vocab_size": 1001}
BATCHES = [[50], [3, 70, 9], [4 + 5 * row for row in range(8)], [7, 30] * 6, [20, 3] * 11]
FLOAT32_NOISE = 1e-4  # Two orders of summation differ by less than this share of the values' RMS.
# Router logits that are closer than this may swap places when they are rounded.
NEAR_TIE = {torch.float32: 1e-4, torch.float16: 1 / 64, torch.bfloat16: 1 / 16}
FAMILIES = ["qwen3", "qwen2", "llama"]
SMALL = {
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 1000,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
}
_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}  # The defaults are past 1,000.
_GEMMA = {"head_dim": 256, "query_pre_attn_scalar": 144, "sliding_window": 24}
# Each of the other families has what is particular to it, at values that make every detail count.
OTHERS = {
    "mistral": {"sliding_window": 24},
    "phi3": {**_IDS, "hidden_size": 384, "head_dim": 96, "sliding_window": 500},
    "phi3 with partial RoPE": {
        **_IDS,
        "hidden_size": 512,
        "head_dim": 128,
        "partial_rotary_factor": 0.75,
    },
    "gemma2": {
        **_GEMMA,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
        "tie_word_embeddings": True,
    },
    "gemma3_text": {
        **_GEMMA,
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "num_key_value_heads": 1,
    },
    "granite": {
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22,
        "attention_multiplier": 0.2,
        "logits_scaling": 8.0,
    },
    "olmo2": _IDS,
    "smollm3": {**_IDS, "no_rope_layers": [1, 0]},
    "glm4": {**_IDS, "head_dim": 96},
    "ministral3": {
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e4,
            "llama_4_scaling_beta": 0.3,
            "original_max_position_embeddings": 20,
        },
        "llama_4_scaling": {"beta": 0.3, "original_max_position_embeddings": 20},  # vLLM's name
    },
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 96}
MIXTURES = {
    "qwen3_moe": {
        **_EXPERTS,
        "num_experts": 16,
        "num_experts_per_tok": 4,
        "norm_topk_prob": True,
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
    },
    "qwen2_moe": {**_EXPERTS, "num_experts": 6, "shared_expert_intermediate_size": 160},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "olmoe": {**_IDS, "num_experts": 8, "num_experts_per_tok": 3, "intermediate_size": 64},
    "gpt_oss": {
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "hidden_size": 288,
        "intermediate_size": 192,
        "num_attention_heads": 6,
        "sliding_window": 24,
        "max_position_embeddings": 131072,  # Its YaRN asks for this.
    },
}
# Older releases of vLLM and transformers lack Gemma 4, so it is in neither table above.
GEMMA4 = {
    "hidden_size": 264,
    "intermediate_size": 328,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 24,
    "num_attention_heads": 6,
    "head_dim": 256,
    "num_key_value_heads": 2,
    "global_head_dim": 512,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
}
GEMMA4_EDGE = {  # E2B and E4B have an embedding for each layer, and their last layers share KV.
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "attention_k_eq_v": False,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "hidden_size_per_layer_input": 72,
    "vocab_size_per_layer_input": 1000,
}
GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 7,
    "top_k_experts": 3,
    "moe_intermediate_size": 80,
}


@functools.cache
def unpatched(model_class):
    """vLLM alters the transformers classes that it serves, so this is a fresh copy. Before vLLM
    0.35, an altered class cannot even be built outside an engine."""
    spec = find_spec(model_class.__module__)
    spec.loader.exec_module(module := module_from_spec(spec))
    return getattr(module, model_class.__name__)


def make_other(name, *args, **overrides):
    return make_model(name.split()[0], *args, **{**{**OTHERS, **MIXTURES}[name], **overrides})


def make_biased_mixture(*args, **overrides):
    """Only an engine's adapter can describe this router, so it is not among `MIXTURES`."""
    layers = {"num_hidden_layers": 1, "layer_types": ["sliding_attention"]}
    routing = {"num_experts": 12, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 0}
    model = make_model(
        "exaone_moe", *args, **{**_IDS, **_EXPERTS, **layers, **routing, **overrides}
    )
    router = model.model.layers[0].mlp.gate
    bias = 0.1 * torch.randn(len(router.weight), generator=torch.Generator().manual_seed(1))
    router.e_score_correction_bias = bias.to(model.device)
    return model


def make_gemma4(*args, **overrides):
    return seed_gemma4(make_model("gemma4_text", *args, **{**GEMMA4, **overrides}))


def seed_gemma4(model):
    """Its norms add nothing to their weights, and nothing else scales its scores."""
    generator = torch.Generator().manual_seed(1)
    for name, weight in (*model.named_parameters(), *model.named_buffers()):
        values = 1 + 0.25 * torch.randn(weight.shape[-1:], generator=generator)
        if name.endswith("q_norm.weight"):
            values *= 1.5 * len(values) ** -0.5
        elif name.endswith("router.scale"):
            values *= len(values) ** 0.5
        elif not ("norm" in name or name.endswith(("layer_scalar", "per_expert_scale"))):
            continue
        weight.copy_(values.bfloat16())
    return model


def make_model(family="qwen3", device="cpu", dtype=None, fresh_class=False, **overrides):
    """Weights are large enough for errors to show: attention is sharp, and a few channels are
    outliers. They are exact in bf16, so every dtype gets the same model."""
    dtype = dtype or (torch.float32 if device == "cpu" else torch.bfloat16)
    config = AutoConfig.for_model(family, **{**SMALL, **overrides})
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if fresh_class:
        model_class = unpatched(model_class)
    with torch.device(device):
        model = model_class._from_config(config, dtype=dtype, **attention_for(config))
    model.eval().requires_grad_(False)
    generator = torch.Generator(device).manual_seed(0)
    for name, weight in model.named_parameters():
        values = torch.randn(weight.shape, generator=generator, device=device)
        if "embed" in name and "norm" not in name:
            values *= 0.1
            values[:, 5::97] *= 8
        elif "norm" in name:
            values = (0.2 if "gemma" in family else 1.2) + 0.2 * values  # Gemma adds 1 itself.
        elif "sinks" in name:
            values = 2 + 2 * values
        elif name.endswith("gate_up_proj_bias"):  # Some gates and ups pass a SwiGLU's limit.
            values *= torch.where(values.abs() > 1.5, 4, 0.3)
        elif "bias" in name:
            values *= 0.3
        else:
            values *= weight.shape[-1] ** -0.5
        weight.copy_(values.bfloat16())
    for experts in (x for x in model.modules() if getattr(x, "is_transposed", False)):
        for weight in (experts.gate_up_proj, experts.down_proj):  # The kernel reads by output.
            weight.data = weight.mT.contiguous().mT
        experts.down_proj.mul_(0.25)
    return model


def with_negative_logits(model):
    """Makes every logit far below the 0 that a padding row gives, and the last token the best."""
    model.model.embed_tokens.weight[:, 3] = 64
    model.lm_head.weight[:, 3] = -4
    model.lm_head.weight[-1, 3] = -1
    return model


def attention_for(config):
    """transformers' default attention ignores a soft cap, and has no sinks."""
    is_special = getattr(config, "attn_logit_softcapping", None) or config.model_type == "gpt_oss"
    return {"attn_implementation": "eager" if is_special else "sdpa"}


@contextmanager
def recording_routers(model):
    """Yields a list that gains the logits of each router that runs."""
    recorded = []

    def record(module, args, output):
        recorded.append(output if torch.is_tensor(output) else output[0])

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if name.endswith((".mlp.gate", "moe.gate", ".mlp.router", ".router.proj")):
                hooks.enter_context(module.register_forward_hook(record))
        yield recorded


def top_k_of(config):
    return getattr(config, "top_k_experts", None) or config.num_experts_per_tok


def is_clear(logits, top_k, dtype):
    """Says whether rounding cannot swap a row's last chosen expert for the next."""
    best = logits.float().topk(top_k + 1).values
    return best[..., -2] - best[..., -1] > NEAR_TIE[dtype]


def rms(x):
    return x.float().square().mean(-1).sqrt()


def error_ratio(ours, exact, stock=None):
    """Returns the worst row's RMS error over its allowance. At most 1 matches; NaN never does.

    `exact` is from transformers in float32. The allowance is twice the error of `stock` in bf16,
    or without one, float32's noise.
    """
    allowed = FLOAT32_NOISE * rms(exact) if stock is None else 2 * rms(stock - exact)
    return (rms(ours - exact) / allowed).nan_to_num(torch.inf).max().item()


def with_uneven_blocks(model):
    """Gives each block and each output its own magnitude, so that a misread scale shows."""
    from vllm_mpk.measure.quantizing import matrices  # A test checks that `compile` needs none.

    generator = torch.Generator(model.device).manual_seed(1)
    for _, module, name in matrices(model):
        weight = getattr(module, name)
        *experts, outputs, inputs = weight.shape
        draw = {"generator": generator, "device": model.device}
        blocks = torch.rand(*experts, -(-outputs // 128), -(-inputs // 128), **draw) + 0.4
        weight *= blocks.repeat_interleave(128, -1).repeat_interleave(128, -2)[
            ..., :outputs, :inputs
        ]
        weight *= torch.rand(*experts, outputs, 1, **draw) + 0.5
    return model
