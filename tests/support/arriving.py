"""A paced server under random arrivals, with an H200's times and a host that jitters.

As under async scheduling, the host launches a step before it takes the last one's output.
"""

import random
from collections import defaultdict, deque
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from h200_times import ROUTING, STOCK

from vllm_mpk.engines.vllm.messages import BatchReader, WorkerStats

PROMPT, OUTPUT = 1024, 256


class Result(NamedTuple):
    p99_itl_ms: float
    median_ttft_ms: float


def times_of(batch, on_kernel, draw):
    """Returns the host's and the GPU's milliseconds. They are not the pacer's own prices."""
    prompt, kv_ms = batch.tokens - batch.decoding, 3.5e-5 * batch.total_length
    jitter = draw.lognormvariate(0, 0.28)  # On stock, a tenth take 13 ms and a hundredth 17.
    if not prompt:
        return 1.8 * jitter, 3.8 + 0.018 * batch.tokens + kv_ms
    if on_kernel:
        return 3 * jitter, 4.8 + 0.012 * batch.tokens + 1.8e-5 * batch.pairs + kv_ms
    return (9 if batch.tokens <= 512 else 26) * jitter, max(6, 0.025 * batch.tokens) + kv_ms


def under_arrivals(simulation, rate, requests, seed=0):
    draw, scheduler, batches = random.Random(seed), simulation.scheduler, BatchReader(False)
    arrivals = [*accumulate(draw.expovariate(rate) * 1e3 for _ in range(requests))]
    waiting, in_flight, tokens_at = deque(enumerate(arrivals)), deque(), defaultdict(list)
    now = gpu_free = 0.0
    while waiting or scheduler.requests:
        if not (scheduler.requests or in_flight):
            now = max(now, waiting[0][1])
        while waiting and waiting[0][1] <= now:
            simulation.add(str(waiting.popleft()[0]), PROMPT, OUTPUT)
        batch = batches.read(step := scheduler.schedule())
        if batch.requests:
            has_prompts = batch.tokens > batch.decoding
            on_kernel = has_prompts and not ROUTING.stock_reason(batch, step.mpk_for_kernel)
            simulation.worker = WorkerStats(
                step_costs=STOCK, prefill=ROUTING, took_prompts=on_kernel
            )
            host_ms, gpu_ms = times_of(batch, on_kernel, draw)
            is_one_launch = on_kernel or not has_prompts
            gpu_free = max(max(gpu_free, now + host_ms * is_one_launch) + gpu_ms, now + host_ms + 1)
            now += host_ms
            in_flight.append((*simulation.start(step)[:2], gpu_free))
        if in_flight and (len(in_flight) > 1 or not batch.requests):
            step, output, ready = in_flight.popleft()
            simulation.seconds = (now := max(now, ready)) / 1e3
            for name, made in zip(output.req_ids, output.sampled_token_ids, strict=True):
                tokens_at[name] += [now] * len(made)
            scheduler.update_from_output(step, output)
    gaps = [later - earlier for own in tokens_at.values() for earlier, later in pairwise(own)]
    waits = [tokens_at[str(index)][0] - arrived for index, arrived in enumerate(arrivals)]
    return Result(np.percentile(gaps, 99), np.median(waits))
