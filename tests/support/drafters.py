"""Small targets with drafters that partly agree with them. They are built, not trained.

A target mostly counts. The first channels of a token's embedding hold its code, the next token's
code is that one rolled by a channel, and the head looks for it. Random layers add enough noise to
break the count now and then. A drafter carries the last token's code to the head too, under noise
from its own random weights. That noise makes its drafts depend on its KV, positions and inputs.
"""

import json
from pathlib import Path
from typing import NamedTuple

import torch
from engines import save
from models import make_model
from safetensors.torch import load_file, save_file

METHODS = ("eagle3", "eagle", "mtp", "dflash")
SIZES = {
    "num_hidden_layers": 3,
    "hidden_size": 264,
    "intermediate_size": 336,
    "num_attention_heads": 6,  # DFlash needs a head for each draft that should ever be accepted.
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 1000,
}
MASK_TOKEN = 999
_CODE = 40  # A code has this many channels, so the count wraps at multiples of this.
_CONSTANT = _CODE  # This channel is the same for every token.


class Pair(NamedTuple):
    target: str
    drafter: str
    method: str

    def config(self, drafts=3, **options):
        """Returns vLLM's `speculative_config`."""
        model = {} if self.drafter == self.target else {"model": self.drafter}
        return {"method": self.method, "num_speculative_tokens": drafts, **model, **options}


def save_pair(method, folder, settings=None, family="qwen3", **overrides):
    """Saves a target and its drafter. MTP's are one MiMo checkpoint, whatever the family.

    `overrides` change both models' configurations, and `settings` only the drafter's.
    """
    whole_heads = {"hidden_size": 384} if method == "mtp" else {}  # vLLM 0.33's MiMo needs them.
    sizes = {**SIZES, **whole_heads, **overrides}
    model = make_target("qwen2" if method == "mtp" else family, **sizes)
    return save_with_drafter(model, method, folder, settings, sizes)


def save_with_drafter(model, method, folder, settings=None, sizes=SIZES):
    target = save(model, Path(folder) / "target")
    if method == "ngram":
        return Pair(target, target, method)
    build = {"eagle3": _eagle3, "eagle": _eagle, "mtp": _mtp, "dflash": _dflash}[method]
    config, weights = build(model, sizes)
    drafter = Path(target if method == "mtp" else Path(folder) / "drafter")
    drafter.mkdir(exist_ok=True)
    if method == "mtp":
        weights |= {name: x.clone() for name, x in load_file(drafter / "model.safetensors").items()}
    (drafter / "config.json").write_text(json.dumps(config | (settings or {})))
    save_file({name: x.contiguous() for name, x in weights.items()}, drafter / "model.safetensors")
    return Pair(target, str(drafter), method)


def make_target(family="qwen3", **sizes):
    return counting(make_model(family, **{**SIZES, **sizes}))


def counting(model, noise=0.62):
    model = _with_noise(model, noise)
    embeddings, head = model.model.embed_tokens.weight, model.lm_head.weight
    firsts = _random(-(-len(head) // _CODE), _CODE).sign()
    codes = torch.stack([firsts.roll(i, 1) for i in range(_CODE)], 1).flatten(0, 1)[: len(head)]
    head *= 0.5
    head[:, :_CODE] = codes.roll(-1, 1) / 4
    embeddings[:] = 0.8 * _random(*embeddings.shape, seed=1)
    embeddings[:, :_CODE], embeddings[:, _CONSTANT] = codes, 6
    embeddings[MASK_TOKEN, :_CODE] = 0
    return model


def _eagle3(target, sizes):
    """The first KV head attends to the newest token, and puts its code in the state."""
    config, weights = _layers("llama", sizes, 1, noise=0.7)
    width, size = sizes["hidden_size"], sizes["head_dim"]
    q, k, v, o = (f"layers.0.self_attn.{x}_proj.weight" for x in "qkvo")
    for seed, name in enumerate((q, k, v)):
        weights[name] = _projection(len(weights[name]), 2 * width, seed)
        weights[name][:size] = 0
        weights[name][:_CODE, :_CODE] = torch.eye(_CODE) * (1 if name == v else 2)
    weights[v][:_CODE, width : width + _CODE] = -0.6 * torch.eye(_CODE)
    weights[o][:, : size * sizes["num_attention_heads"] // sizes["num_key_value_heads"]] = 0
    weights[o][:_CODE, :_CODE] = torch.eye(_CODE)
    weights["layers.0.hidden_norm.weight"] = weights["norm.weight"].flip(0)
    weights["fc.weight"] = 0.8 * _projection(width, 3 * width)
    tokens = torch.tensor([x for x in range(sizes["vocab_size"]) if x % 23 != 4])
    weights["lm_head.weight"] = target.lm_head.weight[tokens]
    weights["d2t"] = tokens - torch.arange(len(tokens))
    config |= {
        "architectures": ["LlamaForCausalLMEagle3"],
        "draft_vocab_size": len(tokens),
        # These are the embeddings, a layer's input and the last layer's output.
        "eagle_aux_hidden_state_layer_ids": [0, 1, sizes["num_hidden_layers"]],
    }
    return config, weights


def _eagle(target, sizes):
    config, weights = _layers("llama", sizes, 1, noise=0.7)
    del weights["norm.weight"], weights["layers.0.input_layernorm.weight"]
    width = sizes["hidden_size"]
    weights["fc.weight"] = torch.cat([torch.eye(width), 0.6 * _projection(width, width)], 1)
    return config | {"architectures": ["LlamaForCausalLM"]}, weights


def _mtp(target, sizes):
    _, layer = _layers("qwen2", sizes, 1, noise=1.3)
    width, gains = sizes["hidden_size"], layer.pop("norm.weight")
    weights = {name.removeprefix("layers.0."): x for name, x in layer.items()}
    weights["input_proj.weight"] = torch.cat([0.6 * _projection(width, width), torch.eye(width)], 1)
    for shift, name in enumerate(("token", "hidden", "final")):
        weights[f"{name}_layernorm.weight"] = gains.roll(shift)
    config = {"architectures": ["MiMoForCausalLM"], "num_nextn_predict_layers": 1}
    weights = {f"model.mtp_layers.0.{name}": x for name, x in weights.items()}
    return target.config.to_dict() | config, weights


def _dflash(target, sizes):
    """In the first layer, head j looks j + 1 positions back, and rolls the code there by j.

    Only the new token has a code: masks have none, and `fc` passes on little of the context's.
    """
    config, weights = _layers("qwen3", sizes, 2, noise=1.1, rope_theta=100.0)
    width, size, planes = sizes["hidden_size"], sizes["head_dim"], 10
    first = "layers.0.self_attn"
    q, k, v = (weights[f"{first}.{x}_proj.weight"].view(-1, size, width) for x in "qkv")
    o = weights[f"{first}.o_proj.weight"].view(width, -1, size)
    q[:], k[:], v[:, :_CODE], o[:_CODE] = 0.05 * q, 0.05 * k, torch.eye(_CODE, width), 0
    k[:, :planes, _CONSTANT] = 1
    for head in range(len(q)):
        angles = -(head + 1) * 100.0 ** (-2 * torch.arange(planes) / size)
        q[head, :planes, _CONSTANT] = angles.cos()
        q[head, size // 2 : size // 2 + planes, _CONSTANT] = angles.sin()
        o[:_CODE, head, :_CODE] = torch.eye(_CODE).roll(head, 0)
    weights[f"{first}.q_norm.weight"][:] = 4
    weights[f"{first}.k_norm.weight"] = 1 + weights[f"{first}.k_norm.weight"] / 4
    weights["hidden_norm.weight"] = weights["norm.weight"].flip(0)
    weights["fc.weight"] = fc = _projection(width, 2 * width)
    fc[:_CODE] *= 0.25
    fc[_CONSTANT] = torch.eye(2 * width)[_CONSTANT]
    config |= {
        "architectures": ["DFlashDraftModel"],
        "dflash_config": {"mask_token_id": MASK_TOKEN, "target_layer_ids": [0, 1]},
    }
    return config, weights


def _layers(family, sizes, count, noise, **settings):
    """Returns the configuration and the weights of random layers, and of a last norm."""
    model = make_model(family, **{**sizes, "num_hidden_layers": count, **settings})
    weights = _with_noise(model, noise).model.state_dict()
    # Every model has one seed, so these would otherwise be the target's first layers.
    weights = {name: x.flip(0) for name, x in weights.items() if "embed_tokens" not in name}
    return model.config.to_dict() | {"tie_word_embeddings": False}, weights


def _with_noise(model, noise):
    """Scales what each layer adds to the residual stream."""
    for name, weight in model.named_parameters():
        if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight", "down_proj")):
            weight *= noise
    return model


def _projection(outputs, inputs, seed=0):
    return _random(outputs, inputs, seed=seed + 2) * inputs**-0.5


def _random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))
