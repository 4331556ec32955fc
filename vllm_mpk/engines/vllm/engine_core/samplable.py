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
_UNSET: tuple[object, ...] = (None, [], {})
_COMPARABLE = (NoneType, int, float, str, list, dict)  # An array cannot be compared.
_DEFAULTS = SamplingParams()
_OTHER_SETTINGS = {  # Each has the values that count as its default.
    name: _UNSET if getattr(_DEFAULTS, name) in _UNSET else (getattr(_DEFAULTS, name),)
    for name in SamplingParams.__struct_fields__
    if name not in _SAFE_SETTINGS
}


def is_samplable(request: Any, takes_seeds: bool) -> bool:
    """Every setting that is not known to be safe must be at its default."""
    settings = request.sampling_params
    is_seeded = settings.seed is not None and settings.temperature > 0
    if request.resumable or (is_seeded and not takes_seeds):
        return False
    return all(
        isinstance(value := getattr(settings, name), _COMPARABLE) and value in defaults
        for name, defaults in _OTHER_SETTINGS.items()
    )
