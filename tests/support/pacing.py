"""vLLM's real scheduler without a worker, on a clock that given step times advance."""

from collections import deque
from itertools import count
from typing import NamedTuple

import torch
from vllm import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup, ManagerConfig
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from vllm_mpk.engines.vllm.engine_core import pacer
from vllm_mpk.engines.vllm.messages import WorkerStats
from vllm_mpk.engines.vllm.worker.outputs import OutputWithStats
from vllm_mpk.serving.step_costs import SIZES, StepCosts

BLOCK, TARGET = 16, 12
POSITION_MS, PAIR_MS = 4e-5, 2e-6


def tokens_ms(tokens):
    return 4 + tokens / 32


COSTS = StepCosts(SIZES, tuple(map(tokens_ms, SIZES)), POSITION_MS, PAIR_MS)


class Step(NamedTuple):
    chunks: dict[str, int]
    decoding: dict[str, int]  # Each request gets so many tokens.
    ms: float


class Simulation:
    def __init__(self, config, monkeypatch, blocks=4000, worker=None):
        config.cache_config.num_gpu_blocks = blocks
        spec = AttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=1, dtype=torch.float32)
        manager = ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
        self.scheduler = config.scheduler_config.get_scheduler_cls()(
            vllm_config=config,
            kv_cache_config=KVCacheConfig(
                blocks, [], [KVCacheGroup({"layer": spec}, manager, BLOCK)]
            ),
            structured_output_manager=StructuredOutputManager(config),
            block_size=BLOCK,
        )
        init_none_hash(sha256)
        monkeypatch.setattr(pacer, "perf_counter", lambda: self.seconds)
        self.worker = worker or WorkerStats(step_costs=COSTS)
        self.slowdown, self.steps, self.stats = 1, [], None
        self._overlaps = config.scheduler_config.async_scheduling
        self.seconds, self._pending, self._serial = 0.0, deque(), count(1)

    def add(self, name, prompt, tokens=1, priority=0, word=None):
        """Prompts that are given the same word share a prefix."""
        serial, settings = next(self._serial), SamplingParams(max_tokens=tokens, ignore_eos=True)
        request = Request(
            name,
            [word or serial] * prompt,
            settings,
            None,
            arrival_time=serial,
            priority=priority,
            block_hasher=get_request_block_hasher(BLOCK, sha256),
        )
        self.scheduler.add_request(request)

    def stream(self, name="stream", priority=0):
        """Adds a request that decodes for longer than any test."""
        self.add(name, 4, 5000, priority)
        self.step()
        self.step()

    def step(self):
        self._pending.append(self.start(self.scheduler.schedule()))
        if len(self._pending) > self._overlaps:
            step, output, ms = self._pending.popleft()
            self.seconds += ms / 1e3
            self.scheduler.update_from_output(step, output)
        return self.steps[-1]

    def finish(self, *names):
        """Returns the steps until these requests, or all, have ended."""
        first, live = len(self.steps), self.scheduler.requests
        while any(name in live for name in names or live):
            assert len(self.steps) - first < 3000, "a request starves"
            self.step()
        return self.steps[first:]

    def start(self, step):
        scheduled, cached = step.num_scheduled_tokens, step.scheduled_cached_reqs
        starts = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        starts |= {x.req_id: x.num_computed_tokens for x in step.scheduled_new_reqs}
        budgets = step.mpk_plan.budgets if hasattr(step, "mpk_plan") else {}
        chunks, decoding, sampled, ms = {}, {}, [], tokens_ms(sum(scheduled.values()))
        for name, tokens in scheduled.items():
            request = self.scheduler.requests[name]
            made = budgets[name].tokens if name in budgets else int(not request.is_prefill_chunk)
            sampled.append([0] * made)
            if made and tokens == 1 and name in cached.req_ids:
                decoding[name], ms = made, ms + starts[name] * POSITION_MS
            else:
                chunks[name], ms = tokens, ms + starts[name] * tokens * PAIR_MS
        self.steps.append(Step(chunks, decoding, ms * self.slowdown))
        self.stats = getattr(step, "mpk_pacing", None)
        output = OutputWithStats(list(scheduled), sampled_token_ids=sampled, mpk_stats=self.worker)
        return step, output, self.steps[-1].ms
