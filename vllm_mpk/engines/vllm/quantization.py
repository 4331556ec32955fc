"""Declines the quantisation that a configuration already shows to be unreadable.

This saves loading the weights, and `check` has no kernels to load them for. Whatever passes here is
judged again by its tensors, in worker/quantized.py and worker/repacking.py.
"""

from collections.abc import Iterator
from typing import Any

import torch

_ONLINE = ("online", "fp8_per_tensor", "fp8_per_channel", "fp8_per_block")
_MODELOPT_FP8 = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "FP8_BLOCK_SCALES")
_MODELOPT_FP4 = ("NVFP4", "W4A16_NVFP4")
_INTEGER_METHODS = (
    "gptq",
    "auto_gptq",
    "gptq_marlin",
    "awq",
    "auto_awq",
    "awq_marlin",
    "moe_wna16",
)
_INTEGER_GROUPS = (-1, None, 32, 64)  # Any multiple of 128 will do too.
_REPACKING = ("marlin", "humming")
_REPACKED = "the {} back end repacks online FP8 {} (use an FP8 checkpoint, or from sm_89 on {})"
_WEIGHT_ONLY = "weight-only FP8, which vLLM repacks for Marlin or Humming"


def causes(config: Any) -> Iterator[str]:
    method, settings = config.model_config.quantization, config.quant_config
    if not (method or settings):
        return
    if forms := sorted(set(_unreadable_forms(method, settings))):
        remedy = "use weights in 16 bits, FP8, W4A16, NVFP4 or MXFP4"
        yield f"the model uses quantization ({method}) with {' and '.join(forms)} ({remedy})"
    elif method in _ONLINE or not getattr(settings, "is_checkpoint_fp8_serialized", True):
        # Weights that vLLM quantises online have no checkpoint that we could copy.
        yield from (_REPACKED.format(*x) for x in _repacking_backends(config))


def is_w4a16(config: Any) -> bool:
    """Says whether all that is quantised are integer weights. The forms must be readable."""
    method, settings = config.model_config.quantization, config.quant_config
    if any(getattr(settings, x, None) for x in ("online_quantization_config", "kv_cache_scheme")):
        return False
    if method == "compressed-tensors":
        return all(x["weights"].type == "int" for x in settings.target_scheme_map.values())
    return method in _INTEGER_METHODS


def asks_for_repack(config: Any) -> bool:
    return any(_repacking_backends(config))


def _unreadable_forms(method: str, settings: Any) -> Iterator[str]:
    # A checkpoint's method may have online quantisation on top of it.
    online = getattr(settings, "online_quantization_config", None) or settings
    if method in ("fp8", *_ONLINE):
        if (stored := getattr(settings, "store_dtype", None)) not in (None, "fp8"):
            yield f"experts in {stored}"
        yield from _block_forms(getattr(settings, "weight_block_size", None))
    elif method == "compressed-tensors":
        for scheme in settings.target_scheme_map.values():
            yield from _compressed_tensors_forms(scheme["weights"], scheme["input_activations"])
    elif method in _INTEGER_METHODS:
        yield from _gptq_and_awq_forms(settings)
    elif method in ("modelopt", "modelopt_mixed", "modelopt_fp4"):
        by_layer = getattr(settings, "quantized_layers", {}).values()
        for algorithm in [x["quant_algo"].upper() for x in by_layer] or [settings.quant_method]:
            if algorithm not in _MODELOPT_FP8 + _MODELOPT_FP4:
                yield _WEIGHT_ONLY if algorithm == "W8A16_FP8" else f"weights in {algorithm}"
    elif method not in ("mxfp4", "gpt_oss_mxfp4"):
        yield "a method that is not fp8, gptq, awq, mxfp4, compressed-tensors or ModelOpt"
        return
    if arguments := getattr(online, "args", None):
        targets = getattr(arguments, "targets", None) or {}
        for spec in filter(None, [arguments.linear, arguments.moe, *targets.values()]):
            yield from _online_forms(spec)


def _block_forms(block: list[int] | None) -> Iterator[str]:
    if block and list(block) != [128, 128]:
        yield f"scales for blocks of {' x '.join(map(str, block))}, not of 128 x 128"


def _gptq_and_awq_forms(settings: Any) -> Iterator[str]:
    """GPTQ's `dynamic` rules give some layers other settings."""
    base = {"bits": settings.weight_bits, "group_size": settings.group_size}
    base["desc_act"] = getattr(settings, "desc_act", False)
    rules: list[Any] = [{}, *getattr(settings, "dynamic", {}).values()]
    for rule in rules:
        own = base | (rule or {})
        yield from _integer_forms(own["bits"], own["group_size"], own["desc_act"])


def _integer_forms(bits: int, group: int | None, is_reordered: bool) -> Iterator[str]:
    if bits != 4:
        yield f"{bits}-bit int weights"
    elif group not in _INTEGER_GROUPS and (group or 0) % 128:
        yield f"scales for groups of {group} weights"
    elif is_reordered and group not in (-1, None):
        yield "groups in the order of the activations (desc_act, or actorder: group)"


def _compressed_tensors_forms(weights: Any, activations: Any) -> Iterator[str]:
    if weights.type == "int":
        is_reordered = weights.actorder in ("group", "dynamic")
        yield from _integer_forms(weights.num_bits, weights.group_size, is_reordered)
        if weights.num_bits == 4 and activations is not None:
            yield f"4-bit int weights and {activations.num_bits}-bit activations"
    elif weights.num_bits == 4:
        if (weights.strategy, weights.group_size) not in (("tensor_group", 16), ("group", 32)):
            yield "4-bit float weights that are neither NVFP4 nor MXFP4"
    elif weights.num_bits != 8:
        yield f"{weights.num_bits}-bit {weights.type} weights"
    elif weights.strategy not in ("tensor", "channel", "block"):
        yield f"scales for groups of {weights.group_size} weights"
    elif activations is None:
        yield _WEIGHT_ONLY
    else:
        yield from _block_forms(weights.block_structure)


def _online_forms(spec: Any) -> Iterator[str]:
    if isinstance(spec, str):
        if spec not in _ONLINE:
            yield f"weights in {spec}"
    elif (key := spec.weight) is None:
        return
    elif (key.dtype, key.scale.dtype) != (torch.float8_e4m3fn, torch.float32):
        yield f"weights in {spec}"
    elif spec.activation is None and "activation" in getattr(spec, "fields_set", ()):
        yield _WEIGHT_ONLY


def _repacking_backends(config: Any) -> Iterator[tuple[str, str, str]]:
    """Yields each that the flags choose, with what it repacks and the flag that would not."""
    kernels = config.kernel_config
    overrides = getattr(kernels, "linear_backend_per_quant", None) or {}
    linear = {x for kind, x in overrides.items() if kind.startswith("fp8")}
    for backend in sorted(linear or {kernels.linear_backend}):
        if backend in _REPACKING:
            yield backend, "weights", "--linear-backend cutlass"
    if config.model_config.is_moe and kernels.moe_backend in _REPACKING:
        yield kernels.moe_backend, "experts", "--moe-backend triton"
