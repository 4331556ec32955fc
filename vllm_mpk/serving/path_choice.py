"""Chooses a step's path, the megakernel or stock, and the length of its burst."""

import math
from dataclasses import dataclass

from vllm_mpk import _C
from vllm_mpk.serving.path_timing import PathTimings

# A burst lasts this many times the host's step. Async scheduling overlaps the two, so it needs
# only a margin for jitter. Without it the host's time can only be diluted, here to a fifth.
OVERLAPPED_MARGIN = 1.5
SERIAL_MARGIN = 4.0
REASONS = {  # These say why a step runs on stock. The supervisor gives the last two.
    "prefill": "it has only prompt tokens",
    "mixed": "it has prompt tokens beside decoding requests",
    "prompt_logprobs": "its prompt tokens would fit, but a prompt asks for logprobs",
    "media": "its prompt tokens would fit, but a prompt has media or a token past the vocabulary",
    "batch_size": "it has more tokens than the megakernel takes",
    "lora": "it has a LoRA adapter, and no kernel for adapters takes so many tokens",
    "kv_connector": "the KV connector works layer by layer, so this is every step",
    "beam_search": "it has a request with SGLang's beam search",
    "slower": "stock was timed as faster for its batch and context",
    "disabled": "the switch is off",
    "unsupported": "--mpk-fallback put the server on stock",
}
SAMPLER_REASONS = {  # These say why the engine samples a step that the megakernel ran.
    "logprobs": "a request asks for logprobs that this kernel cannot give",
    "structured_output": "a request has structured output",
    "token_lists": "a request has bad_words or allowed_token_ids",
    "penalties": "a request has penalties, logit_bias or min_tokens, which this kernel lacks",
    "seed": "a request has a seed, and the kernel would draw other noise than the engine",
    "joint_filters": "a request has top-p with top-k or min-p, which SGLang applies jointly",
    "other_setting": "a request has another setting that the kernel does not know",
    "prompt": "the step has prompt tokens",
    "speculation": "the step cannot be a whole round",
    "server": "the server always samples so",
}


@dataclass(frozen=True)
class Batch:
    """The shape of a step. Lengths include the step's own tokens."""

    requests: int
    decoding: int  # So many requests are past their prompt.
    tokens: int
    drafts: int = 0  # So many of the tokens are drafts.
    longest: int = 0
    total_length: int = 0
    has_lora: bool = False
    has_layerwise_connector: bool = False
    pairs: int = 0  # This sums each prompt's tokens times its length.
    unfit_prompt: str | None = None  # A prompt needs stock for this reason (see `REASONS`).


def stock_reason(batch: Batch, timings: PathTimings, max_tokens: int = _C.MAX_ROWS) -> str | None:
    """Returns why the step runs on stock, or None if the megakernel takes it.

    The answer depends on nothing but the arguments, so a request that runs alone repeats.
    """
    if not batch.decoding:
        return "prefill"
    if batch.decoding + batch.drafts < batch.tokens:
        return "mixed"
    if batch.tokens > max_tokens:
        return "batch_size"
    if batch.has_lora and batch.tokens > timings.adapted_rows:
        return "lora"
    if batch.has_layerwise_connector:
        return "kv_connector"
    return "slower" if _stock_wins(batch, timings) else None


def _stock_wins(batch: Batch, timings: PathTimings, steps_later: int = 0) -> bool:
    own = timings.adapted if batch.has_lora and timings.adapted else timings
    return own.stock_wins(batch.requests, batch.total_length + steps_later * batch.tokens)


def wanted_burst(host_seconds: float, token_seconds: float | None, overlapped: bool) -> int:
    """Returns the burst length that just hides the host's part of a step."""
    if not token_seconds:
        return 1
    margin = OVERLAPPED_MARGIN if overlapped else SERIAL_MARGIN
    return min(max(1, math.ceil(margin * host_seconds / token_seconds)), _C.MAX_BURST)


def burst_on_one_path(batch: Batch, timings: PathTimings, wanted: int) -> int:
    """Cuts a burst short of the first token that a single step would decode on stock.

    Burst lengths follow the clock, so otherwise a token's path would too.
    """
    for burst in range(1, wanted):
        if _stock_wins(batch, timings, burst):
            return burst
    return wanted
