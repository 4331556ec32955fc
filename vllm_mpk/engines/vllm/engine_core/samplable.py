"""When the kernel may sample in place of vLLM. Whatever is not listed here says no."""

from types import NoneType
from typing import Any

from vllm import SamplingParams
from vllm.v1.worker.gpu.sample.sampler import Sampler

from vllm_mpk.engines.vllm.versions import release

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
_COMPARABLE = (NoneType, int, float, str, list, dict)  # an array, for one, is not
_DEFAULTS = SamplingParams()
_OTHER_SETTINGS = {  # and the values that count as each one's default
    name: _UNSET if getattr(_DEFAULTS, name) in _UNSET else (getattr(_DEFAULTS, name),)
    for name in SamplingParams.__struct_fields__
    if name not in _SAFE_SETTINGS
}


def is_samplable(request: Any) -> bool:
    """Every setting that is not known to be safe must be at its default."""
    settings = request.sampling_params
    return not (request.resumable or release().needs_own_sampler(settings)) and all(
        isinstance(value := getattr(settings, name), _COMPARABLE) and value in alike
        for name, alike in _OTHER_SETTINGS.items()
    )


def has_ordinary_sampler(runner: Any) -> bool:
    sampler = runner.sampler
    return (
        type(sampler) is Sampler
        and not runner.use_pp  # the first stage would need each token of a burst
        and not (sampler.use_fp64_gumbel or sampler.compute_nans)
        and not release().changes_sampling(runner)
        and runner.vllm_config.kv_transfer_config is None  # connectors count scheduled tokens
    )
