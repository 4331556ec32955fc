"""Refuses a request whose lists overflow the tables of vLLM's sampler.

vLLM admits such a request. Its worker then raises in the middle of a step, which stops the engine.
"""

from typing import Any

from vllm.exceptions import VLLMValidationError


def require_fitting_lists(settings: Any) -> None:
    if not (settings.logit_bias or settings.allowed_token_ids or settings.min_tokens):
        return
    from vllm.v1.worker.gpu.sample import logit_bias as tables

    masked_stops = settings.all_stop_token_ids if settings.min_tokens else ()
    lists = {
        "logit_bias": (settings.logit_bias, tables.MAX_NUM_LOGIT_BIAS_TOKENS),
        "allowed_token_ids": (settings.allowed_token_ids, tables.MAX_NUM_ALLOWED_TOKEN_IDS),
        "stop_token_ids": (masked_stops, tables.MAX_NUM_STOP_TOKEN_IDS),
    }
    for name, (entries, limit) in lists.items():
        if len(entries or ()) > limit:
            message = f"{name} has {len(entries)} entries, and vLLM's sampler holds {limit}"
            raise VLLMValidationError(message, parameter=name)
