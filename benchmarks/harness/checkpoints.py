"""Writes a 16-bit checkpoint in each FP8 form that vLLM loads on Hopper, and says what it means.

Nothing here comes from vLLM or the plugin, so the truth is independent of both. DeepGEMM would
requantise blocks to other scales, so compare under VLLM_USE_DEEP_GEMM_E8M0=0 where it is installed.
"""

import re
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad, silu

from harness import checkpoint_files as files
from harness.checkpoint_files import HEAD_AND_ROUTERS, Tensors

FP8_MAX, BLOCK = 448.0, 128


class Form(NamedTuple):
    method: str  # It is the checkpoint's `quant_method`, or "online" if vLLM does the quantising.
    scales: str  # A weight scale covers a "tensor", a "channel" or a "block".
    is_static: bool = False  # The checkpoint has scales for the activations too.


FORMS = {
    "online": Form("online", "tensor"),
    "online-channel": Form("online", "channel"),
    "online-block": Form("online", "block"),
    "fp8-static": Form("fp8", "tensor", is_static=True),
    "fp8-dynamic": Form("fp8", "tensor"),
    "fp8-block": Form("fp8", "block"),
    "compressed-tensor": Form("compressed-tensors", "tensor", is_static=True),
    "compressed-channel": Form("compressed-tensors", "channel"),
    "compressed-block": Form("compressed-tensors", "block"),
    "modelopt-tensor": Form("modelopt", "tensor", is_static=True),
    "modelopt-channel": Form("modelopt", "channel"),
    "modelopt-block": Form("modelopt", "block"),
}


def write_fp8(
    source: Path | str,
    target: Path | str,
    form: str,
    kv_scales: Sequence[tuple[Any, Any]] = (),
    keep: str = HEAD_AND_ROUTERS,
) -> dict[str, Any]:
    """Returns the options that an engine needs for `target`, which only the online forms have.

    `kv_scales` has each layer's scales of keys and of values: numbers, or for compressed-tensors
    a tensor with one for each KV head. Modules that match the pattern `keep` stay in 16 bits, and
    so does whatever vLLM cannot run in this form.
    """
    tensors, kind = files.read(source), FORMS[form]
    modules = [x for group in _fused_groups(tensors, kind, keep) for x in group]
    ignored = files.ignored(tensors, modules)
    if kind.method == "online":
        if kv_scales:
            raise ValueError(f"the form {form} has no FP8 checkpoint to hold KV scales")
        files.write(source, target, tensors)
        if kind.scales == "tensor" and ignored == ["lm_head"]:
            return {"quantization": "fp8"}
        return {
            "quantization": f"fp8_per_{kind.scales}",
            "quantization_config": {"ignore": ignored},
        }

    largest_inputs = _calibrate(source) if kind.is_static else {}
    for module in modules:
        values, scales = _quantize(tensors[f"{module}.weight"], kind.scales)
        tensors[f"{module}.weight"] = values
        tensors.update(_stored_scales(module, scales, kind))
        if kind.is_static:  # The factor leaves room for inputs that calibration did not see.
            tensors[f"{module}.input_scale"] = 2 * largest_inputs[_input_of(module)] / FP8_MAX
    per_head = False
    for layer, pair in enumerate(kv_scales):
        for part, scale in zip("kv", map(torch.as_tensor, pair), strict=True):
            owner = f".{part}_proj" if kind.method == "modelopt" else ""
            tensors[f"model.layers.{layer}.self_attn{owner}.{part}_scale"] = scale.float().clone()
            per_head |= scale.numel() > 1
    kv_scheme = _fp8_scheme("attn_head" if per_head else "tensor") if kv_scales else None
    files.write(source, target, tensors, _quantization_config(kind, ignored, kv_scheme))
    return {}


def write_truth(
    source: Path | str, target: Path | str, form: str, keep: str = HEAD_AND_ROUTERS
) -> None:
    """Writes a plain checkpoint, in which float32 weights are what vLLM holds after loading."""
    tensors, kind = files.read(source), FORMS[form]
    for group in _fused_groups(tensors, kind, keep):
        names = [f"{module}.weight" for module in group]
        tensors.update(zip(names, _as_loaded([tensors[x] for x in names], kind), strict=True))
    files.write(source, target, tensors)


def load_truth(source: Path | str, form: str, keep: str = HEAD_AND_ROUTERS) -> torch.nn.Module:
    """Returns the transformers model of `write_truth`, in float32 on the CPU."""
    with tempfile.TemporaryDirectory() as folder:
        write_truth(source, folder, form, keep)
        return files.load_model(folder)


def calibrate_kv(model: Any, tokens: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Returns each layer's scales for each KV head. They leave room for other tokens."""
    layers = model(tokens, use_cache=True).past_key_values.layers
    halves = ((layer.keys, layer.values) for layer in layers)
    return [(_head_scales(keys), _head_scales(values)) for keys, values in halves]


def _head_scales(half: torch.Tensor) -> torch.Tensor:
    return 2 * half.abs().amax((0, 2, 3)).float().cpu() / FP8_MAX


def _fused_groups(tensors: Tensors, kind: Form, keep: str) -> Iterator[list[str]]:
    for group in files.joined_modules(tensors, keep):
        if _can_run(group[0], [tensors[f"{module}.weight"].shape for module in group], kind):
            yield group


def _can_run(module: str, shapes: Sequence[torch.Size], kind: Form) -> bool:
    is_expert = ".experts." in module
    if module == "lm_head" and kind.method in ("fp8", "online"):
        return False
    if is_expert and kind.method == "modelopt" and kind.scales != "tensor":
        return False
    if kind.scales != "block":
        return True
    # Stock quantises activations in whole blocks, and no block may span two joined matrices.
    outputs, inputs = shapes[0][0], shapes[0][1]
    if is_expert:
        return outputs % BLOCK == inputs % BLOCK == 0
    if outputs % 16:
        return False
    return inputs % BLOCK == 0 and all(shape[0] % BLOCK == 0 for shape in shapes[:-1])


def _to_fp8(x: torch.Tensor) -> torch.Tensor:
    return x.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)


def _scales(weight: torch.Tensor, span: str) -> torch.Tensor:
    """Returns a matrix of scales, each of which makes its largest value FP8's largest."""
    sizes = weight.float().abs()
    if span == "block":
        sizes = pad(sizes, (0, -sizes.shape[1] % BLOCK, 0, -len(sizes) % BLOCK))
        largest = sizes.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK)).amax((1, 3))
    else:
        largest = sizes.amax(1 if span == "channel" else (0, 1), keepdim=True)
    return largest.clamp(min=1e-4) / FP8_MAX


def _spread(scales: torch.Tensor, span: str, shape: torch.Size) -> torch.Tensor:
    if span == "block":
        scales = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
    return scales[: shape[0], : shape[1]]


def _quantize(weight: torch.Tensor, span: str) -> tuple[torch.Tensor, torch.Tensor]:
    scales = _scales(weight, span)
    if span == "tensor":  # vLLM multiplies by this in float16, which a GPU rounds it to first.
        scales = scales.bfloat16().half().float()
    return _to_fp8(weight.float() / _spread(scales, span, weight.shape)), scales


def _as_loaded(group: list[torch.Tensor], kind: Form) -> Sequence[torch.Tensor]:
    """Values often lie halfway between two in FP8, so the order of operations here is vLLM's."""
    if kind.method == "online":
        whole = torch.cat(group).float()
        scales = _spread(_scales(whole, kind.scales), kind.scales, whole.shape)
        values = whole / scales if kind.scales == "channel" else whole * (1 / scales)
        return [x.clone() for x in (_to_fp8(values).float() * scales).split([*map(len, group)])]
    stored = [_quantize(weight, kind.scales) for weight in group]
    weights = [x.float() * _spread(scales, kind.scales, x.shape) for x, scales in stored]
    if kind.scales != "tensor":
        return weights
    largest = max(scales for _, scales in stored)  # A joined matrix is requantised to one scale.
    return [_to_fp8(x.half().float() * (1 / largest)).float() * largest for x in weights]


def _stored_scales(module: str, scales: torch.Tensor, kind: Form) -> Tensors:
    if kind.method == "fp8" and kind.scales == "block":
        return {f"{module}.weight_scale_inv": scales}
    if kind.scales == "tensor":
        scales = scales.view(1 if kind.method == "compressed-tensors" else ())
    elif kind.method == "modelopt":
        scales = scales.flatten() if kind.scales == "channel" else scales[:, None, :, None]
    return {f"{module}.weight_scale": scales}


def _input_of(module: str) -> str:
    """All experts of a layer share their two scales of activations."""
    if match := re.fullmatch(r"(.*\.\d+)\.\w+\.experts\.\d+\.(\w+)", module):
        return f"{match[1]}.{files.FUSED.get(match[2], 'down')}"
    return module


def _calibrate(source: Path | str) -> Tensors:
    """Returns the largest input of each projection, over some seeded tokens."""
    model, largest = files.load_model(source), {}

    def record(name: str, module: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        if isinstance(module, torch.nn.Linear):
            largest[name] = inputs[0].abs().max()
        else:
            layer = name.rsplit(".", 2)[0]
            gate, up = (inputs[0] @ module.gate_up_proj.mT).chunk(2, -1)
            largest[f"{layer}.gate_up"] = inputs[0].abs().max()
            largest[f"{layer}.down"] = (silu(gate) * up).abs().max()

    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) or name.endswith(".experts"):
            module.register_forward_pre_hook(partial(record, name))
    seeded = torch.Generator().manual_seed(0)
    model(torch.randint(model.config.vocab_size, (4, 32), generator=seeded))
    return largest


def _fp8_scheme(strategy: str, dynamic: bool = False, **more: Any) -> dict[str, Any]:
    kind = {"num_bits": 8, "type": "float", "symmetric": True}
    return {**kind, "strategy": strategy, "dynamic": dynamic, **more}


def _quantization_config(
    kind: Form, ignored: list[str], kv_scheme: dict[str, Any] | None
) -> dict[str, Any]:
    config: dict[str, Any]
    if kind.method == "fp8":
        config = {
            "activation_scheme": "static" if kind.is_static else "dynamic",
            "weight_block_size": [BLOCK, BLOCK] if kind.scales == "block" else None,
            "ignored_layers": ignored,
        }
    elif kind.method == "modelopt":
        names = {"tensor": "FP8", "channel": "FP8_PER_CHANNEL_PER_TOKEN", "block": "FP8_PB_WO"}
        config = {"quant_algo": names[kind.scales], "ignore": ignored, "kv_cache_scheme": kv_scheme}
    else:
        weights, activations = {
            "tensor": (_fp8_scheme("tensor"), _fp8_scheme("tensor")),
            "channel": (_fp8_scheme("channel"), _fp8_scheme("token", True)),
            "block": (
                _fp8_scheme("block", block_structure=[BLOCK, BLOCK]),
                _fp8_scheme("group", True, group_size=BLOCK),
            ),
        }[kind.scales]
        targets = ["Linear"] if "lm_head" in ignored else ["Linear", "lm_head"]
        group = {"targets": targets, "weights": weights, "input_activations": activations}
        config = {
            "format": "float-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": ignored,
            "kv_cache_scheme": kv_scheme,
        }
    return {"quant_method": kind.method, **config}
