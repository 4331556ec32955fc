"""Scores a burst's tokens with vLLM's own functions, from the logits that the kernel kept."""

from typing import Any

import torch
from vllm.config.model import PROCESSED_LOGPROBS_MODES
from vllm.v1.worker.gpu.sample.logprob import compute_topk_scores

from vllm_mpk.runtime.executor import Burst


def burst_logprobs(sampler: Any, batch: Any, burst: Burst) -> Any:
    """Every request gets a row for each iteration. vLLM reads only those of its tokens.

    In a processed mode, a request that wants logprobs has no setting but its temperature that
    changes them (see `engine_core/samplable.py`).
    """
    assert burst.logits is not None
    requests, iterations, vocabulary = burst.logits.shape
    top, listed = sampler.get_logprobs_dims(batch.idx_mapping_np)
    logits = burst.logits.flatten(0, 1)
    indices = batch.idx_mapping.repeat_interleave(iterations, output_size=len(logits))
    if sampler.logprobs_mode in PROCESSED_LOGPROBS_MODES:
        logits = logits.to(torch.float32, copy=True)
        sampler.sampling_states.apply_temperature(logits, indices, batch.idx_mapping_np)
    return compute_topk_scores(
        logits,
        top,
        burst.tokens.flatten().clamp(0, vocabulary - 1),  # Past a row's stop, they are unwritten.
        list(range(0, (requests + 1) * iterations, iterations)),
        logprob_token_ids_state=sampler.logprob_token_ids_state,
        expanded_idx_mapping=indices,
        max_per_req_token_ids=listed,
        logits_mode=sampler.logprobs_mode.endswith("logits"),
    )
