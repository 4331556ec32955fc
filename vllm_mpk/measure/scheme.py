"""Reads from a checkpoint's `quantization_config` which weights vLLM would hold in which format."""

import re
from collections.abc import Sequence
from fnmatch import translate
from typing import Any, NamedTuple

import torch

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.formats import FP8_BLOCKS, FP8_ROWS, Fp8, WeightFormat
from vllm_mpk.ir.fp4 import MXFP4, NVFP4
from vllm_mpk.ir.int4 import Int4, Machete

_EVERY_MODULE = ".*"
_ROUTERS = ("gate", "router", "router.proj")
_MODELOPT_FORMATS = {
    **dict.fromkeys(["FP8", "FP8_PER_CHANNEL_PER_TOKEN"], FP8_ROWS),
    **dict.fromkeys(["FP8_PB_WO", "FP8_BLOCK_SCALES"], FP8_BLOCKS),
    **dict.fromkeys(["NVFP4", "W4A16_NVFP4"], NVFP4),
}


class W4A16(NamedTuple):
    """Its format depends on the weight, since Machete takes only some."""

    group: int | None  # It is None for a whole row.
    has_zeros: bool

    def format_for(self, weight: torch.Tensor, in_place: bool) -> WeightFormat:
        if in_place and Machete.takes(weight.shape, self.group):
            return Machete.of(self.group, self.has_zeros)
        return Int4.of(self.group, self.has_zeros, weight.dtype)


Form = WeightFormat | W4A16
Rules = list[tuple[str, Form | None]]


class Scheme(NamedTuple):
    # A module has the form of the first pattern that matches its whole name. None is 16 bits.
    rules: Sequence[tuple[str, Form | None]] = ()
    has_fp8_kv: bool = False

    @staticmethod
    def of(settings: dict[str, Any] | None) -> "Scheme":
        """Declines by name what has no format."""
        if not settings:
            return Scheme()
        readers = {"fp8": _fp8, "compressed-tensors": _compressed_tensors, "mxfp4": _mxfp4}
        readers |= {"modelopt": _modelopt, "modelopt_fp4": _modelopt, "awq": _awq, "gptq": _gptq}
        method = str(settings.get("quant_method")).removesuffix("_mixed")
        if method not in readers:
            raise _declined(f"the method {method}")
        try:
            return readers[method](settings)
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"the model's quantization_config is malformed: {error!r}") from None

    def format_of(self, weight: str) -> Form | None:
        """Takes a weight's path in transformers. Routers and the LM head keep their 16 bits."""
        module = weight.rpartition(".")[0]
        if module == "lm_head" or module.endswith(_ROUTERS):
            return None
        names = [module]
        if module.endswith(".experts"):  # A checkpoint names each expert's projections.
            layer = module.rsplit(".", 2)[0]
            names += [f"{module}.0.gate_proj", f"{layer}.block_sparse_moe.experts.0.w1"]
        names += [x.replace("model.", "model.language_model.", 1) for x in names]  # if multimodal
        matches = (x for pattern, x in self.rules for name in names if re.fullmatch(pattern, name))
        return next(matches, None)


def _declined(form: str) -> UnsupportedError:
    return UnsupportedError(f"the model uses quantization with {form}, which is not supported")


def _format_for(block: Sequence[int] | None) -> Fp8:
    if block and list(block) != [FP8_BLOCKS.block_outputs, FP8_BLOCKS.block_inputs]:
        raise _declined(f"blocks of {' x '.join(map(str, block))}")
    return FP8_BLOCKS if block else FP8_ROWS


def _fp8(settings: dict[str, Any]) -> Scheme:
    if (experts := settings.get("store_dtype") or settings.get("expert_dtype")) not in (
        None,
        "fp8",
    ):
        raise _declined(f"experts in {experts}")
    ignored = settings.get("ignored_layers") or settings.get("modules_to_not_convert") or []
    rest = _EVERY_MODULE, _format_for(settings.get("weight_block_size"))
    return Scheme([*((re.escape(name), None) for name in ignored), rest])


def _w4a16(bits: int, group: int | None, has_zeros: bool) -> W4A16:
    if bits != 4:
        raise _declined(f"{bits}-bit int weights")
    if group in (None, -1):
        return W4A16(None, has_zeros)
    if not Int4.takes(group):
        raise _declined(f"groups of {group} inputs")
    return W4A16(group, has_zeros)


def _all_but(ignored: Sequence[str] | None, form: Form, modules: str = _EVERY_MODULE) -> Scheme:
    return Scheme([*((translate(f"*{x}*"), None) for x in ignored or []), (modules, form)])


def _awq(settings: dict[str, Any]) -> Scheme:
    bits = settings.get("bits") or settings["w_bit"]
    group = settings.get("group_size") or settings["q_group_size"]
    form = _w4a16(bits, group, settings["zero_point"])
    return _all_but(settings.get("modules_to_not_convert"), form)


def _gptq(settings: dict[str, Any]) -> Scheme:
    form = _w4a16(settings["bits"], settings["group_size"], not settings.get("sym", True))
    if settings.get("desc_act") and form.group:
        raise _declined("inputs that desc_act reorders")
    return _all_but(None, form)


def _mxfp4(settings: dict[str, Any]) -> Scheme:
    return _all_but(settings.get("modules_to_not_convert"), MXFP4, r".*\.experts")


def _form_of_group(weights: dict[str, Any]) -> Form:
    kind, bits, group = weights["type"], weights["num_bits"], weights.get("group_size")
    if kind == "int":
        return _w4a16(bits, group, not weights.get("symmetric", True))
    if bits == 4 and group in (MXFP4.group, NVFP4.group):
        return MXFP4 if group == MXFP4.group else NVFP4
    if bits != 8:
        raise _declined(f"{bits}-bit {kind} weights in groups of {group}")
    if weights["strategy"] not in ("tensor", "channel", "block"):
        raise _declined(f"scales for each {weights['strategy']}")
    return _format_for(weights.get("block_structure"))


def _compressed_tensors(settings: dict[str, Any]) -> Scheme:
    def pattern(target: str) -> str:
        return f"(?:{target[3:]}).*" if target.startswith("re:") else re.escape(target)

    rules: Rules = [(pattern(x), None) for x in settings.get("ignore") or []]
    by_class = []  # These apply only to modules that no group names.
    for group in (settings.get("config_groups") or {}).values():
        format = _form_of_group(group["weights"])
        rules += [(pattern(target), format) for target in group["targets"]]
        if "Linear" in group["targets"]:
            by_class.append((_EVERY_MODULE, format))
    return Scheme([*rules, *by_class], bool(settings.get("kv_cache_scheme")))


def _modelopt(settings: dict[str, Any]) -> Scheme:
    def format_for(algorithm: str) -> WeightFormat:
        if algorithm.upper() not in _MODELOPT_FORMATS:
            raise _declined(f"weights in {algorithm}")
        return _MODELOPT_FORMATS[algorithm.upper()]

    settings = settings.get("quantization", settings)  # The older layout is nested.
    ignored = settings.get("ignore") or settings.get("exclude_modules") or []
    rules: Rules = [(translate(f"*{x}*"), None) for x in ignored]
    if layers := settings.get("quantized_layers"):
        rules += [(re.escape(name), format_for(x["quant_algo"])) for name, x in layers.items()]
    else:
        rules.append((_EVERY_MODULE, format_for(settings["quant_algo"])))
    return Scheme(
        rules, bool(settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo"))
    )
