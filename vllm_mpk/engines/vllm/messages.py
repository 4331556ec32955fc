"""What the scheduler and the worker tell each other, on vLLM's own step and output."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm_mpk import _C
from vllm_mpk.serving.path_choice import Batch
from vllm_mpk.serving.path_timing import PathTimings
from vllm_mpk.serving.prefill_routing import PrefillRouting
from vllm_mpk.serving.step_costs import StepCosts


class TokenBudget(NamedTuple):
    """A request may decode this many tokens in a burst. Their KV slots are reserved.

    With speculation, it starts no further round once it has made so many.
    """

    tokens: int
    stop_tokens: tuple[int, ...]


class BurstPlan(NamedTuple):
    """The scheduler sets this on every step that has tokens, as `mpk_plan`."""

    budgets: dict[str, TokenBudget]  # It is empty if vLLM's sampler must sample the step.
    steps_in_flight: int  # The scheduler has yet to see the output of so many earlier steps.
    rounds: int = 0  # The kernel runs up to so many whole speculative rounds.
    sampler_reason: str = "server"  # Without budgets, this is why (see `SAMPLER_REASONS`).


class PacingStats(NamedTuple):
    """With a latency target, the scheduler sets this on every step, as `mpk_pacing`."""

    mixed: int = 0  # So many steps had prompt tokens beside decoding requests.
    missed: int = 0  # So many of those took longer than the target.
    held: int = 0  # So many steps held back some of a prompt.
    correction: float = 1.0  # Real steps on stock take this many times what start-up measured.
    kernel_correction: float = 1.0


@dataclass(frozen=True)
class WorkerStats:
    """The worker sets this on each step's output, as `mpk_stats`."""

    can_burst: bool = False  # The switch is on, and the kernel can stand in for the sampler.
    can_adjust: bool = False  # It can apply penalties, logit_bias and min_tokens too.
    is_reference: bool = False  # The reference executor's times mean nothing.
    token_seconds: float | None = None  # With speculation, this is a round's time.
    host_seconds: float = 0.0
    max_tokens: int = _C.MAX_ROWS  # The megakernel takes no step with more.
    timings: PathTimings = field(default_factory=PathTimings)
    step_costs: StepCosts | None = None  # These are measured only for a latency target.
    # With a latency target, this prices steps with prompt tokens while the kernel takes those.
    prefill: PrefillRouting | None = None
    took_prompts: bool = False  # The kernel ran this step, which has prompt tokens.


class BatchReader:
    """Reads the shape of each step. A request's prompt is sent only once, so this remembers it."""

    def __init__(self, has_layerwise_connector: bool, vocabulary: int | None = None) -> None:
        """Given the size of the `vocabulary`, it also finds the prompts that need stock."""
        self._vocabulary = vocabulary
        self._has_layerwise_connector = has_layerwise_connector
        self._prompt_lengths: dict[str, int] = {}
        self._unfit: dict[str, str] = {}
        self._with_lora: set[str] = set()

    def read(self, step: Any) -> Batch:
        """It must see every step in order, those without tokens too."""
        for name in step.finished_req_ids:
            self._prompt_lengths.pop(name, None)
            self._unfit.pop(name, None)
            self._with_lora.discard(name)
        cached, scheduled = step.scheduled_cached_reqs, step.num_scheduled_tokens
        computed = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        for new in step.scheduled_new_reqs:
            # A resumed request computes its earlier output again, as part of its prompt.
            prompt = new.prefill_token_ids or new.prompt_token_ids or ()
            self._prompt_lengths[new.req_id] = len(prompt)
            computed[new.req_id] = new.num_computed_tokens
            if self._vocabulary and (reason := _unfit_reason(new, prompt, self._vocabulary)):
                self._unfit[new.req_id] = reason
            if new.lora_request:
                self._with_lora.add(new.req_id)
        lengths = [computed[name] + tokens for name, tokens in scheduled.items()]
        prompts = [x for x in scheduled if computed[x] < self._prompt_lengths.get(x, 0)]
        return Batch(
            requests=len(scheduled),
            decoding=len(scheduled) - len(prompts),
            tokens=step.total_num_scheduled_tokens,
            drafts=sum(map(len, step.scheduled_spec_decode_tokens.values())),
            longest=max(lengths, default=0),
            total_length=sum(lengths),
            has_lora=not self._with_lora.isdisjoint(scheduled),
            has_layerwise_connector=self._has_layerwise_connector,
            pairs=sum(scheduled[x] * (computed[x] + scheduled[x]) for x in prompts),
            unfit_prompt=next(filter(None, map(self._unfit.get, prompts)), None),
        )


def needs_stock(request: Any) -> str | None:
    """Says why the kernel cannot take this prompt. Both of vLLM's forms of a request will do."""
    settings = request.sampling_params
    if settings.prompt_logprobs is not None or settings.prompt_logprob_token_ids is not None:
        return "prompt_logprobs"
    return "media" if request.mm_features else None


def _unfit_reason(request: Any, prompt: Sequence[int], vocabulary: int) -> str | None:
    """vLLM admits any token that the tokenizer has, and the kernel would look it up unchecked."""
    highest = max(prompt[request.num_computed_tokens :], default=0)
    return needs_stock(request) or ("media" if highest >= vocabulary else None)
