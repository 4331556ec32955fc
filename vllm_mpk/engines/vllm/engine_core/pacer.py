"""Feeds prompts in chunks that keep a step within `--mpk-itl-target`, while requests decode.

vLLM still chooses the requests and their order, and owns their blocks. It passes each request's
tokens through two methods: one before it plans encoder inputs, where a chunk is shortened here, and
one after, where the chunk is added to the step's load. Only there is a prefix hit known.
"""

from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from vllm.v1.core.sched.request_queue import SchedulingPolicy
from vllm.v1.request import RequestStatus

from vllm_mpk.engines.vllm.engine_core.planner import Planner
from vllm_mpk.engines.vllm.messages import BurstPlan, PacingStats, needs_stock
from vllm_mpk.engines.vllm.settings import Settings
from vllm_mpk.engines.vllm.support import has_unsplittable_media
from vllm_mpk.serving.chunk_sizer import ChunkSizer
from vllm_mpk.serving.prefill_routing import PrefillRouting
from vllm_mpk.serving.step_costs import MIN_CHUNK, Load

PATIENCE = 7  # After so many steps that passed a prompt over, the oldest such prompt gets one.
Span = tuple[int, int]


@dataclass
class _Step:
    """What is known of the step that vLLM is scheduling."""

    decoding: set[Any]
    priority: float  # This is the highest among the decoding requests, so the lowest number.
    load: Load
    kernel: PrefillRouting | None = None  # It is None once the step cannot be the megakernel's.
    fed: set[Any] = field(default_factory=set)
    shortened: set[Any] = field(default_factory=set)
    refused: set[Any] = field(default_factory=set)


class Pacer(Planner):
    max_num_scheduled_tokens: int

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        target_ms = Settings.of(self.vllm_config).itl_target
        assert target_ms is not None
        self._target_ms = target_ms
        # vLLM calls the first of the two methods only if this is set.
        self._aligns_chunks: bool = vars(self)["need_mamba_block_aligned_split"]
        self.need_mamba_block_aligned_split = True
        self._keeps_media_whole = has_unsplittable_media(self.vllm_config)
        # vLLM would round a shorter chunk down to nothing.
        self._min_chunk = max(
            MIN_CHUNK, self.prefill_chunk_alignment + 1, 2 * self.num_prefill_lookahead
        )
        self._sizer: ChunkSizer | None = None
        self._last_output: float | None = None
        self._step = _Step(set(), float("inf"), Load())
        self._next_in_line: Any = None  # Of the prompts that were held back, this one goes first.
        self._steps_passing_over = 0
        self._is_launching_on_stock = False  # The latest step has prompts for stock.
        self._stats = PacingStats()

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        decoding = {
            x for x in self.running if not (x.is_prefill_chunk or self._needs_no_more_steps(x))
        }
        tokens = sum(1 + len(x.spec_token_ids) for x in decoding)
        load = Load(tokens, sum(x.num_computed_tokens for x in decoding))
        priority = min(map(self._priority, decoding), default=float("inf"))
        kernel = None if any(x.lora_request for x in decoding) else self._worker.prefill
        self._step = paced = _Step(decoding, priority, load, kernel)
        step = super().schedule(*args, **kwargs)
        # A prompt that was offered tokens may still have found no blocks.
        fed = {x for x in paced.fed if x.request_id in step.num_scheduled_tokens}
        if held := paced.refused | (paced.shortened & fed):
            self._stats = self._stats._replace(held=self._stats.held + 1)
        self._choose_next_in_line(held, fed)
        step.mpk_load = paced.load if decoding and fed else None
        step.mpk_for_kernel = bool(
            step.mpk_load and self._sizer and self._sizer.prefers_kernel(paced.load, paced.kernel)
        )
        self._is_launching_on_stock = bool(fed) and not step.mpk_for_kernel
        step.mpk_pacing = self._stats
        return step

    def _mamba_block_aligned_split(self, request: Any, tokens: int, *hits: int) -> int:
        start, budget = request.num_computed_tokens + sum(hits), self.max_num_scheduled_tokens
        allowed = self._allowed(request, start, tokens)
        if allowed < tokens:
            (self._step.shortened if allowed else self._step.refused).add(request)
            # With a budget below a block, vLLM advances within the block and stops at its end.
            self.max_num_scheduled_tokens = allowed
        try:
            if allowed and self._aligns_chunks:
                return super()._mamba_block_aligned_split(request, allowed, *hits)
            return allowed
        finally:
            self.max_num_scheduled_tokens = budget

    def _clip_prefill_chunk_end(self, request: Any, start: int, tokens: int) -> int:
        tokens, step = super()._clip_prefill_chunk_end(request, start, tokens), self._step
        if tokens and request not in step.decoding:
            step.load = step.load.with_chunk(start, tokens)
            step.kernel = self._kernel_with(request)
            step.fed.add(request)
        return tokens

    def _allowed(self, request: Any, start: int, wanted: int) -> int:
        """The step's first prompt always advances, so none can starve."""
        step = self._step
        has_fallen_back = self._last_output is not None and not self._sizer
        if request in step.decoding or self._priority(request) < step.priority or has_fallen_back:
            return wanted
        if self._must_give_way(request):
            return 0
        spans = self._unsplittable(request, start)
        least = min(wanted, _round_up(start + self._min_chunk, spans) - start)
        must_advance = not step.fed or (self._is_overdue and request is self._next_in_line)
        tokens = floor = least if must_advance else 0
        if self._sizer:  # The costs come with the first output.
            kernel = self._kernel_with(request)
            tokens = self._sizer.fitting(step.load, start, wanted, floor, kernel)
        if tokens < wanted:
            tokens = max(floor, _round_down(start + tokens, spans) - start)
        return tokens if tokens >= least else 0

    def _kernel_with(self, request: Any) -> PrefillRouting | None:
        return None if request.lora_request or needs_stock(request) else self._step.kernel

    def _priority(self, request: Any) -> int:
        return request.priority if self.policy == SchedulingPolicy.PRIORITY else 0

    @property
    def _is_overdue(self) -> bool:
        return self._steps_passing_over >= PATIENCE

    def _must_give_way(self, request: Any) -> bool:
        """vLLM takes running prompts in order of admission, and only then looks at its queue."""
        other = self._next_in_line
        if other is None or other is request or other in self._step.fed or other.is_finished():
            return False
        is_outranked = self._is_overdue or self._priority(other) < self._priority(request)
        return is_outranked and request.status == RequestStatus.RUNNING

    def _choose_next_in_line(self, held: set[Any], fed: set[Any]) -> None:
        best = min(map(self._priority, fed), default=float("inf"))
        passed_over = [x for x in held - fed if self._priority(x) > best]
        is_counting = passed_over and not self._is_overdue
        self._steps_passing_over = self._steps_passing_over + 1 if is_counting else 0
        if self._is_overdue:
            self._next_in_line = min(passed_over, key=lambda x: x.arrival_time)
        else:
            self._next_in_line = min(held, default=None)  # Requests sort by priority, then by age.

    def _unsplittable(self, request: Any, start: int) -> list[Span]:
        """Lists the spans that a chunk must not end strictly inside, in order.

        A prompt's last piece, or the last of a state's block, is kept longer than a decode step's.
        vLLM would run it on the kernels for decoding, where it has faults with prompts.
        """
        ends, block = [request.num_tokens], self.cache_config.block_size
        if self._aligns_chunks:
            ends.append((start // block + 1) * block)
        spans = [(end - 2 - self.num_spec_tokens, end) for end in ends]
        if self._keeps_media_whole:  # A drafter reads ahead of the chunk.
            places = (item.mm_position for item in request.mm_features)
            spans += [(x.offset - self.num_prefill_lookahead, x.offset + x.length) for x in places]
        return sorted(spans)

    def _wanted_burst(self) -> int:
        """A burst's tokens arrive together, so the whole burst must fit the target."""
        wanted, worker = super()._wanted_burst(), self._worker
        if not worker.token_seconds:
            return wanted
        seconds = self._target_ms / 1e3 - (0 if self._overlapped else self._usual_host_seconds())
        return max(1, min(wanted, int(seconds / worker.token_seconds)))

    def _receive(self, step: Any, output: Any) -> BurstPlan | None:
        """The time between two outputs is what a decoding request waits, even with overlap."""
        if not (plan := super()._receive(step, output)):
            return None
        earlier, self._last_output = self._last_output, perf_counter()
        if not self._sizer and self._worker.step_costs:
            self._sizer = ChunkSizer(self._target_ms, self._worker.step_costs)
        if self._sizer and step.mpk_load and earlier is not None:
            self._observe(self._sizer, step, 1e3 * (self._last_output - earlier))
        return plan

    def _observe(self, sizer: ChunkSizer, step: Any, ms: float) -> None:
        """With overlap, an output waits for the next step's launch, which is slow on stock."""
        kernel = self._worker.prefill if self._worker.took_prompts else None
        was_delayed = kernel and self._overlapped and self._is_launching_on_stock
        if not (was_delayed or step.scheduled_encoder_inputs):  # Those say nothing about chunks.
            sizer.observe(step.mpk_load, ms, kernel)
        self._stats = self._stats._replace(
            mixed=self._stats.mixed + 1,
            missed=self._stats.missed + (ms > self._target_ms),
            correction=sizer.on_stock.factor,
            kernel_correction=sizer.on_kernel.factor,
        )


def _round_up(end: int, spans: list[Span]) -> int:
    for first, last in spans:
        end = last if first < end < last else end
    return end


def _round_down(end: int, spans: list[Span]) -> int:
    for first, last in reversed(spans):
        end = first if first < end < last else end
    return end
