"""Says which requests the kernel may sample. A setting that is not listed here rules it out."""

import random
from typing import Any

from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_context
from sglang.srt.sampling.sampling_params import TOP_K_ALL, SamplingParams

from vllm_mpk.ops.sampling import Sampling

_SAFE_SETTINGS = {
    # The kernel honours these, but for the cases in `sampler_reason`.
    *("temperature", "top_k", "top_p", "min_p", "sampling_seed", "max_new_tokens"),
    # SGLang applies these to each token as it arrives.
    *("n", "ignore_eos", "stop_token_ids", "stop", "stop_strs", "stop_str_max_len"),
    *("stop_regex", "stop_regex_strs", "stop_regex_max_len", "no_stop_trim", "stream_interval"),
    *("skip_special_tokens", "spaces_between_special_tokens", "is_normalized"),
    # These act only along with a grammar or a logit processor.
    *("ebnf_full_assistant", "custom_params"),
}
_PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")
_REASONS = {  # These are in `SAMPLER_REASONS`.
    **dict.fromkeys((*_PENALTIES, "logit_bias", "min_new_tokens"), "penalties"),
    **dict.fromkeys(("json_schema", "regex", "ebnf", "structural_tag"), "structured_output"),
}
_OTHER_SETTINGS = {
    name: getattr(SamplingParams(), name)
    for name in SamplingParams.__struct_fields__
    if name not in _SAFE_SETTINGS
}
_REQUEST_FEATURES = {
    "return_logprob": "logprobs",
    "return_sampling_mask": "logprobs",
    "grammar": "structured_output",
    **dict.fromkeys(("custom_logit_processor", "return_hidden_states", "session"), "other_setting"),
}


def server_samples(runner: Any) -> bool:
    """Says whether something in the server changes each draw, or must see each token's step."""
    given = get_context().resolved_server_args_dict()
    return bool(
        given["sampling_backend"] not in ("flashinfer", "pytorch")
        or given["enable_prefill_weight_versions"]
        or envs.SGLANG_SANITIZE_NAN_LOGITS.get()
        or runner.sampling_pipeline.watermark
        or runner.sampling_observer
        or runner.forward_observer
        or runner.canary_manager
    )


def sampler_reason(request: Any) -> str | None:
    """Says why SGLang must sample the request."""
    settings = request.sampling_params
    for name, reason in _REQUEST_FEATURES.items():
        if getattr(request, name):
            return reason
    for name, default in _OTHER_SETTINGS.items():
        if (value := getattr(settings, name)) != default and value != {}:
            return _REASONS.get(name, "other_setting")
    if settings.top_k == 1:  # SGLang spells greedy so.
        return None
    if settings.sampling_seed is not None:
        return "seed"
    # The kernel takes top-p of the mass that the others leave, and SGLang of all the mass.
    if settings.top_p < 1 and (settings.top_k < TOP_K_ALL or settings.min_p > 0):
        return "joint_filters"
    return None


def sampling_of(request: Any, tokens: int, seeds: random.Random) -> Sampling:
    settings = request.sampling_params
    if settings.top_k == 1:
        return Sampling(tokens)
    filters = settings.top_k, settings.top_p, settings.min_p
    return Sampling(tokens, settings.temperature, *filters, seed=seeds.getrandbits(63))
