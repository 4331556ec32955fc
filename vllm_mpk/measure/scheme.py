"""Reads from a checkpoint's `quantization_config` which weights vLLM would hold in which format."""

import re
from collections.abc import Sequence
from fnmatch import translate
from typing import Any, NamedTuple

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.formats import FP8_BLOCKS, FP8_ROWS, Fp8

_EVERY_MODULE = ".*"
_MODELOPT_FORMATS = {
    **dict.fromkeys(["FP8", "FP8_PER_CHANNEL_PER_TOKEN"], FP8_ROWS),
    **dict.fromkeys(["FP8_PB_WO", "FP8_BLOCK_SCALES"], FP8_BLOCKS),
}


class Scheme(NamedTuple):
    # A module has the format of the first pattern that matches its whole name. None is 16 bits.
    rules: Sequence[tuple[str, Fp8 | None]] = ()
    has_fp8_kv: bool = False

    @staticmethod
    def of(settings: dict[str, Any] | None) -> "Scheme":
        """Declines by name what is not FP8."""
        if not settings:
            return Scheme()
        readers = {"fp8": _fp8, "compressed-tensors": _compressed_tensors, "modelopt": _modelopt}
        method = str(settings.get("quant_method")).removesuffix("_mixed")
        if method not in readers:
            raise _declined(f"the method {method}")
        try:
            return readers[method](settings)
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"the model's quantization_config is malformed: {error!r}") from None

    def format_of(self, weight: str) -> Fp8 | None:
        """Takes a weight's path in transformers. Routers and the LM head keep their 16 bits."""
        module = weight.rpartition(".")[0]
        if module == "lm_head" or module.endswith(("gate", "router")):
            return None
        names = [module]
        if module.endswith(".experts"):  # A checkpoint names each expert's projections.
            layer = module.rsplit(".", 2)[0]
            names += [f"{module}.0.gate_proj", f"{layer}.block_sparse_moe.experts.0.w1"]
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


def _compressed_tensors(settings: dict[str, Any]) -> Scheme:
    def pattern(target: str) -> str:
        return f"(?:{target[3:]}).*" if target.startswith("re:") else re.escape(target)

    rules: list[tuple[str, Fp8 | None]] = [(pattern(x), None) for x in settings.get("ignore") or []]
    by_class = []  # These apply only to modules that no group names.
    for group in (settings.get("config_groups") or {}).values():
        weights = group["weights"]
        if (weights["type"], weights["num_bits"]) != ("float", 8):
            raise _declined(f"{weights['num_bits']}-bit {weights['type']} weights")
        if weights["strategy"] not in ("tensor", "channel", "block"):
            raise _declined(f"scales for each {weights['strategy']}")
        format = _format_for(weights.get("block_structure"))
        rules += [(pattern(target), format) for target in group["targets"]]
        if "Linear" in group["targets"]:
            by_class.append((_EVERY_MODULE, format))
    return Scheme([*rules, *by_class], bool(settings.get("kv_cache_scheme")))


def _modelopt(settings: dict[str, Any]) -> Scheme:
    def format_for(algorithm: str) -> Fp8:
        if algorithm.upper() not in _MODELOPT_FORMATS:
            raise _declined(f"weights in {algorithm}")
        return _MODELOPT_FORMATS[algorithm.upper()]

    settings = settings.get("quantization", settings)  # The older layout is nested.
    ignored = settings.get("ignore") or settings.get("exclude_modules") or []
    rules: list[tuple[str, Fp8 | None]] = [(translate(f"*{x}*"), None) for x in ignored]
    if layers := settings.get("quantized_layers"):
        rules += [(re.escape(name), format_for(x["quant_algo"])) for name, x in layers.items()]
    else:
        rules.append((_EVERY_MODULE, format_for(settings["quant_algo"])))
    return Scheme(
        rules, bool(settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo"))
    )
