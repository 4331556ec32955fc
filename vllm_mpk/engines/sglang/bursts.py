"""Extends a step that SGLang has scheduled into a burst, and hands its tokens back one at a time.

SGLang counts a step's slots as filled from the moment that it allocates them. So every row runs to
the burst's end, even past a stop token, and each length is known without waiting for the tokens.
"""

import statistics
import time
from collections import deque
from dataclasses import replace
from typing import Any

import torch
from sglang.srt.mem_cache.allocation import alloc_paged_token_slots_extend, alloc_token_slots
from sglang.srt.mem_cache.capacity import check_decode_capacity

from vllm_mpk import _C
from vllm_mpk.ops.body import ceil_div
from vllm_mpk.runtime.decoder import Decoder
from vllm_mpk.serving.path_choice import wanted_burst


class BurstLength:
    """Follows the host's time for a step: from one burst's arrival to the next one's launch."""

    def __init__(self, decoder: Decoder, cap: int | None, overlapped: bool) -> None:
        self._decoder, self._cap, self._overlapped = decoder, cap, overlapped
        self._arrived: float | None = None
        self._host_seconds: deque[float] = deque([0.0], maxlen=15)

    def note_arrival(self) -> None:
        self._arrived = time.perf_counter()

    def note_launch(self, is_burst: bool) -> None:
        """Call it for every step, since the gap before a prompt may be idle time."""
        arrived, self._arrived = self._arrived, None
        if arrived and is_burst:
            self._host_seconds.append(time.perf_counter() - arrived)

    def wanted(self) -> int:
        if self._cap and not self._decoder.is_timed:
            return self._cap
        host_seconds = statistics.median(self._host_seconds)
        wanted = wanted_burst(host_seconds, self._decoder.token_seconds, self._overlapped)
        return min(wanted, self._cap or _C.MAX_BURST)


def burst_that_fits(batch: Any, wanted: int) -> int:
    """A request's last token gets a step of its own, by which SGLang foresees the request's end.

    The pool must hold the next step too. Otherwise that could retract where stock would not have.
    """
    burst = min(wanted, min(map(_tokens_left, batch.reqs)) - 1)
    if burst <= 1:
        return 1
    allocator = batch.token_to_kv_pool_allocator
    slots = len(batch.reqs) * ceil_div(burst, allocator.page_size) * allocator.page_size
    fits = check_decode_capacity(
        batch.tree_cache,
        allocator,
        num_tokens=slots,
        requests=batch.reqs,
        spec_algorithm=batch.spec_algorithm,
    )
    return burst if fits else 1


def _tokens_left(request: Any) -> int:
    """This counts the scheduled step's token, whose input is the last of those committed."""
    made = request.kv.kv_committed_len - len(request.origin_input_ids)
    return request.sampling_params.max_new_tokens - made


def allocate(batch: Any, extra: int) -> None:
    """Gives each request so many slots after that of its scheduled step."""
    lengths, on_host, count = batch.seq_lens, batch.seq_lens_cpu, extra * len(batch.reqs)
    if batch.token_to_kv_pool_allocator.page_size == 1:
        slots = alloc_token_slots(batch.tree_cache, count)
    else:
        spans = lengths, on_host, lengths + extra, on_host + extra
        slots = alloc_paged_token_slots_extend(
            batch.tree_cache, *spans, batch.out_cache_loc, count, batch.req_pool_indices, batch
        )
    positions = lengths[:, None] + torch.arange(extra, device=lengths.device)
    places = batch.req_pool_indices[:, None], positions
    batch.req_to_token_pool.write(places, slots.view(-1, extra).int())
    for request in batch.reqs:
        request.kv.allocate_decode(extra)
        request.decode_batch_idx += extra


def advance(batch: Any, extra: int) -> None:
    """Call it after the launch, which may still be reading the tensors that this replaces."""
    batch.seq_lens = batch.seq_lens + extra
    batch.seq_lens_cpu = batch.seq_lens_cpu + extra
    batch.orig_seq_lens = batch.orig_seq_lens + extra
    batch.seq_lens_sum = None


def process_all_but_last(scheduler: Any, batch: Any, result: Any, tokens: torch.Tensor) -> None:
    """SGLang takes each iteration for a step, so it stops and streams exactly as on stock."""
    for column in tokens.T[:-1].tolist():
        if all(request.finished() for request in batch.reqs):
            break
        step = replace(result, next_token_ids=column, output_ids=None)
        scheduler.batch_result_processor.process_batch_result_decode(batch, step)
