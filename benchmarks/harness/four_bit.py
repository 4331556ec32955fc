"""Writes a 16-bit checkpoint in each 4-bit form that vLLM loads, and says what it means.

Weights are rounded to the nearest value, with no calibration. Nothing here comes from vLLM or the
plugin, so the truth is independent of both.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from harness import checkpoint_files as files
from harness.checkpoint_files import HEAD_AND_ROUTERS, Tensors

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])  # A code's fourth bit is its sign.
FP8_MAX = 448.0
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # A word's nibbles hold these of its eight outputs.
LARGEST_INPUT = 64.0  # A checkpoint's scales of activations allow for this.


class Form(NamedTuple):
    method: str  # It is the checkpoint's `quant_method`.
    values: str  # They are "int4", "nvfp4" or "mxfp4".
    group: int | None  # So many inputs share a scale. With None, all do.
    has_zeros: bool = False
    has_input_scales: bool = False  # Only GPUs that multiply in FP4 use them.


_INTEGERS = {
    "gptq": Form("gptq", "int4", None),
    "awq": Form("awq", "int4", None, has_zeros=True),
    "w4a16": Form("compressed-tensors", "int4", None),
    "w4a16-zeros": Form("compressed-tensors", "int4", None, has_zeros=True),
}
FORMS = {
    **{
        f"{name}-{group or 'channel'}": form._replace(group=group)
        for name, form in _INTEGERS.items()
        for group in (128, 64, 32, None)
    },
    "nvfp4-modelopt": Form("modelopt", "nvfp4", 16, has_input_scales=True),
    "nvfp4-compressed": Form("compressed-tensors", "nvfp4", 16, has_input_scales=True),
    "nvfp4a16-compressed": Form("compressed-tensors", "nvfp4", 16),
    "mxfp4": Form("mxfp4", "mxfp4", 32),  # As in gpt-oss, only the experts are quantised.
    "mxfp4-compressed": Form("compressed-tensors", "mxfp4", 32),
}


class Rounded(NamedTuple):
    """One module's weight, with the outputs first."""

    meaning: torch.Tensor
    codes: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor | None = None
    global_scale: torch.Tensor | None = None


def write_checkpoint(
    source: Path | str, target: Path | str, form: str, keep: str = HEAD_AND_ROUTERS
) -> None:
    """Modules that match `keep` stay in 16 bits, and so do those whose sizes do not suit."""
    tensors, kind = files.read(source), FORMS[form]
    rounded = dict(_rounded_modules(tensors, kind, keep))
    settings = _quantization_config(kind, files.ignored(tensors, [*rounded]), [*rounded])
    for module, weight in rounded.items():
        del tensors[f"{module}.weight"]
        tensors |= {f"{module}.{x}": y.contiguous() for x, y in _stored(weight, kind).items()}
    files.write(source, target, tensors, settings)


def write_truth(
    source: Path | str, target: Path | str, form: str, keep: str = HEAD_AND_ROUTERS
) -> None:
    """Writes a plain checkpoint, in which float32 weights are what the codes stand for."""
    tensors = files.read(source)
    rounded = _rounded_modules(tensors, FORMS[form], keep)
    files.write(source, target, tensors | {f"{x}.weight": y.meaning for x, y in rounded})


def _rounded_modules(tensors: Tensors, kind: Form, keep: str) -> Iterator[tuple[str, Rounded]]:
    for modules in files.joined_modules(tensors, keep):
        weights = [tensors[f"{module}.weight"].float() for module in modules]
        if not _can_run(modules[0], weights[0].shape[1], kind):
            continue
        largest = max(x.abs().max() for x in weights)
        for module, weight in zip(modules, weights, strict=True):
            groups = weight.unflatten(1, (-1, kind.group or weight.shape[1]))
            if kind.values == "int4":
                rounded = _to_int4(groups, kind.has_zeros)
            elif kind.values == "nvfp4":
                rounded = _to_nvfp4(groups, largest)
            else:
                rounded = _to_mxfp4(groups)
            meaning, codes = rounded.meaning.flatten(1), rounded.codes.flatten(1)
            yield module, rounded._replace(meaning=meaning, codes=codes)


def _can_run(module: str, inputs: int, kind: Form) -> bool:
    if ".experts." in module:
        return kind.group is not None or kind.method == "gptq"
    return kind.method != "mxfp4" and inputs % (kind.group or 64) == 0


def _to_int4(groups: torch.Tensor, has_zeros: bool) -> Rounded:
    """The scales are exact in both 16-bit dtypes."""
    low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    span = high - low if has_zeros else 2 * torch.maximum(high, -low)
    scales = (span / 15).clamp(min=1e-4).bfloat16().float()
    zeros = (-low / scales).round().clamp(0, 15) if has_zeros else torch.full_like(scales, 8)
    codes = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, 15)
    meaning = (codes - zeros[..., None]) * scales[..., None]
    return Rounded(meaning, codes.int(), scales.bfloat16(), zeros.int())


def _to_nvfp4(groups: torch.Tensor, largest: torch.Tensor) -> Rounded:
    """Joined matrices share their global scale, as vLLM expects."""
    global_scale = largest / (E2M1[-1] * FP8_MAX)
    scales = groups.abs().amax(-1) / E2M1[-1] / global_scale
    scales = scales.clamp(2**-6, FP8_MAX).to(torch.float8_e4m3fn)
    return Rounded(*_to_e2m1(groups, scales.float() * global_scale), scales, None, global_scale)


def _to_mxfp4(groups: torch.Tensor) -> Rounded:
    exponents = (groups.abs().amax(-1) / E2M1[-1]).log2().ceil().clamp(min=-30)
    return Rounded(*_to_e2m1(groups, exponents.exp2()), (exponents + 127).to(torch.uint8))


def _to_e2m1(groups: torch.Tensor, scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    sizes = torch.bucketize(groups.abs() / scales[..., None], (E2M1[1:] + E2M1[:-1]) / 2)
    return E2M1[sizes].copysign(groups) * scales[..., None], (sizes + 8 * groups.signbit()).int()


def _words(codes: torch.Tensor, order: list[int] | None = None) -> torch.Tensor:
    """Puts each eight codes of a row in an int32, the first in its lowest bits."""
    eights = codes.unflatten(1, (-1, 8))[..., order or slice(None)]
    return (eights << torch.arange(0, 32, 4)).sum(-1).int()


def _stored(weight: Rounded, kind: Form) -> Tensors:
    _, codes, scales, zeros, global_scale = weight
    if zeros is None:
        return _stored_floats(_words(codes).view(torch.uint8), scales, global_scale, kind)
    if kind.method == "awq":
        words, zeros = _words(codes.T, AWQ_ORDER), _words(zeros.T, AWQ_ORDER)
        return {"qweight": words, "qzeros": zeros, "scales": scales.T.half()}
    if kind.method == "gptq":  # It stores one less than each zero point.
        groups = torch.arange(codes.shape[1]).int() // (kind.group or codes.shape[1])
        stored = {"qzeros": _words(zeros.T - 1), "scales": scales.T.half(), "g_idx": groups}
        return {"qweight": _words(codes).T, **stored}
    stored = {"weight_packed": _words(codes), "weight_scale": scales}
    stored["weight_shape"] = torch.tensor(codes.shape)
    return stored | ({"weight_zero_point": _words(zeros.T).T} if kind.has_zeros else {})


def _stored_floats(
    values: torch.Tensor, scales: torch.Tensor, global_scale: torch.Tensor | None, kind: Form
) -> Tensors:
    is_compressed = kind.method == "compressed-tensors"
    stored = {"weight_packed" if is_compressed else "weight": values, "weight_scale": scales}
    if global_scale is None:
        return stored
    input_scale = LARGEST_INPUT / (E2M1[-1] * FP8_MAX)
    if not is_compressed:
        return stored | {"weight_scale_2": global_scale, "input_scale": input_scale}
    stored["weight_global_scale"] = 1 / global_scale.view(1)
    if kind.has_input_scales:
        stored["input_global_scale"] = 1 / input_scale.view(1)
    return stored


def _quantization_config(kind: Form, ignored: list[str], quantized: list[str]) -> dict[str, Any]:
    has_head = "lm_head" not in ignored
    integers = {"bits": 4, "group_size": kind.group or -1, "lm_head": has_head}
    config: dict[str, Any] = {}
    if kind.method == "gptq":
        config = {**integers, "sym": True, "desc_act": False}
        # vLLM's Qwen3 mixture looks for a dense layer's joined matrix only by its own name.
        joined = {x.replace("mlp.gate_proj", "mlp.gate_up_proj") for x in quantized}
        config["modules_in_block_to_quantize"] = sorted({*quantized, *joined})
    elif kind.method == "awq":
        config = {**integers, "zero_point": True, "version": "gemm"}
        config["modules_to_not_convert"] = ignored
    elif kind.method == "modelopt":
        config = {"quant_algo": "NVFP4", "group_size": kind.group, "ignore": ignored}
    elif kind.method == "compressed-tensors":
        strategy = {"nvfp4": "tensor_group"}.get(kind.values, "group" if kind.group else "channel")
        number = "int" if kind.values == "int4" else "float"
        weights: dict[str, Any] = {"num_bits": 4, "type": number}
        weights |= {"strategy": strategy, "group_size": kind.group, "symmetric": not kind.has_zeros}
        inputs = {**weights, "dynamic": "local"} if kind.has_input_scales else None
        targets = ["Linear", "lm_head"] if has_head else ["Linear"]
        group = {"targets": targets, "weights": weights, "input_activations": inputs}
        config = {
            "format": f"{kind.values}-pack-quantized".removeprefix("int4-"),
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": ignored,
        }
    return {"quant_method": kind.method, **config}
