"""Says which requests the kernel may sample. A setting that is not listed here rules it out."""

from types import NoneType
from typing import Any, NamedTuple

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
_LOGPROBS = ("logprobs", "logprob_token_ids")
_REASONS = {  # These are in `SAMPLER_REASONS`.
    **dict.fromkeys(_ADJUSTMENTS, "penalties"),
    **dict.fromkeys((*_LOGPROBS, "prompt_logprobs"), "logprobs"),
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


class Abilities(NamedTuple):
    """What the kernel's sampler can do on this server, beyond the safe settings."""

    seeds: bool = False
    adjustments: bool = False  # The kernels for those can also keep a burst's logits, for logprobs.
    logprobs_mode: str = "raw_logprobs"


def sampler_reason(request: Any, can: Abilities) -> str | None:
    """Says why vLLM must sample it. A setting that is not known to be safe must be its default."""
    settings = request.sampling_params
    used = [
        name
        for name, defaults in _OTHER_SETTINGS.items()
        if not (isinstance(value := getattr(settings, name), _COMPARABLE) and value in defaults)
    ]
    for name in used:
        is_known = name in _ADJUSTMENTS or (name in _LOGPROBS and _can_score(settings, used, can))
        if not (can.adjustments and is_known):
            return _REASONS.get(name, "other_setting")
    if settings.seed is not None and settings.temperature > 0 and not can.seeds:
        return "seed"
    return "other_setting" if request.resumable else None


def wants_logprobs(request: Any) -> bool:
    return any(getattr(request.sampling_params, name, None) is not None for name in _LOGPROBS)


def _can_score(settings: Any, used: list[str], can: Abilities) -> bool:
    """The kernel keeps raw logits, to which only the temperature is applied afterwards.

    vLLM's filters break ties otherwise than the kernel's, so they could mask the sampled token. The
    whole vocabulary's logprobs take the host far longer than a burst could save.
    """
    if settings.logprobs == -1:
        return False
    is_filtered = settings.top_k > 0 or settings.top_p < 1 or settings.min_p > 0
    is_processed = is_filtered or any(name in _ADJUSTMENTS for name in used)
    return can.logprobs_mode.startswith("raw") or not is_processed
