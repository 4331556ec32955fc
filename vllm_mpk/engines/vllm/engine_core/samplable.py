"""Says which requests the kernel may sample. A setting that is not listed here rules it out."""

from types import NoneType
from typing import Any

from vllm import SamplingParams

_SAFE_SETTINGS = {
    # The kernel honours these.
    *("temperature", "top_k", "top_p", "min_p", "seed", "max_tokens", "ignore_eos"),
    *("stop_token_ids", "_stop_token_ids_set", "_all_stop_token_ids", "_eos_token_id"),
    # vLLM applies these to the text, and cuts off the tokens past a stop string.
    *("n", "stop", "include_stop_str_in_output", "output_text_buffer_length", "detokenize"),
    *("skip_special_tokens", "spaces_between_special_tokens", "output_kind", "stream_interval"),
    # These act on the prompt, or only along with a setting or sampler that is not listed.
    *("skip_clone", "skip_reading_prefix_cache", "flat_logprobs", "_detokenize_logprobs"),
    *("watermarking", "_watermarking_skipped"),
}
_ADJUSTMENTS = (
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
    "logit_bias",
    "min_tokens",
)
_REASONS = {  # These are in `SAMPLER_REASONS`.
    **dict.fromkeys(_ADJUSTMENTS, "penalties"),
    **dict.fromkeys(("logprobs", "prompt_logprobs", "logprob_token_ids"), "logprobs"),
    **dict.fromkeys(("bad_words", "_bad_words_token_ids", "allowed_token_ids"), "token_lists"),
    "structured_outputs": "structured_output",
}
_UNSET: tuple[object, ...] = (None, [], {})
_COMPARABLE = (NoneType, int, float, str, list, dict)  # An array cannot be compared.
_DEFAULTS = SamplingParams()
_OTHER_SETTINGS = {  # Each has the values that count as its default.
    name: _UNSET if getattr(_DEFAULTS, name) in _UNSET else (getattr(_DEFAULTS, name),)
    for name in SamplingParams.__struct_fields__
    if name not in _SAFE_SETTINGS
}


def is_samplable(request: Any, takes_seeds: bool, takes_adjustments: bool = False) -> bool:
    return not sampler_reason(request, takes_seeds, takes_adjustments)


def sampler_reason(request: Any, takes_seeds: bool, takes_adjustments: bool) -> str | None:
    """Says why vLLM must sample it. A setting that is not known to be safe must be its default."""
    settings = request.sampling_params
    for name, defaults in _OTHER_SETTINGS.items():
        is_default = isinstance(value := getattr(settings, name), _COMPARABLE) and value in defaults
        if not (is_default or (takes_adjustments and name in _ADJUSTMENTS)):
            return _REASONS.get(name, "other_setting")
    if settings.seed is not None and settings.temperature > 0 and not takes_seeds:
        return "seed"
    return "other_setting" if request.resumable else None
