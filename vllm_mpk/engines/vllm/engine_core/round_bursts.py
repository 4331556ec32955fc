"""Plans the steps in which the kernel runs whole speculative rounds, and accounts for them.

vLLM takes a burst's first round as the output of its step. The later ones are added here, each as a
step of its own would have been.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from vllm_mpk.engines.vllm.engine_core.burst_outputs import add_later_iterations, split_by_round
from vllm_mpk.engines.vllm.engine_core.planner import COUNTS_STEPS, Planner, budget_of
from vllm_mpk.engines.vllm.engine_core.samplable import Abilities, sampler_reason
from vllm_mpk.engines.vllm.messages import TokenBudget
from vllm_mpk.engines.vllm.support import NGRAM_METHODS
from vllm_mpk.ops.body import ceil_div
from vllm_mpk.serving.path_choice import Batch, burst_on_one_path


class RoundPlanner(Planner):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        speculation = self.vllm_config.speculative_config
        self._drafts = speculation.num_speculative_tokens
        self._drafts_by_position = speculation.method not in NGRAM_METHODS
        self._queries = 1 + self._drafts
        # While an output is taken in, these hold each request's rounds: those that came after its
        # first, and those that it has kept, up to any stop.
        self._later: dict[str, list[list[int]]] = {}
        self._kept: dict[str, list[list[int]]] = {}
        self._accepted: list[int] = []  # There is a count of drafts for each later round kept.
        # vLLM calls `_mamba_block_aligned_split` only if this is set, which prefix caching does.
        self._caches_states = bool(vars(self).get("need_mamba_block_aligned_split"))
        self.need_mamba_block_aligned_split = bool(self._state_block_sizes)

    def _mamba_block_aligned_split(self, request: Any, tokens: int, *hits: int) -> int:
        """vLLM pads a prompt of one token with drafts, unless this shortens the step.

        Without a past it would then prefill them, and they would stay in the recurrent state.
        """
        if request.num_tokens == 1 and not request.num_computed_tokens:
            return 1
        if not self._caches_states:
            return tokens
        return super()._mamba_block_aligned_split(request, tokens, *hits)

    def _plan(self, step: Any, batch: Batch) -> tuple[dict[str, TokenBudget], int]:
        requests = [self.requests[name] for name in step.scheduled_cached_reqs.req_ids]
        # A round also needs positions for the next drafts.
        fitting = (self.max_model_len - batch.longest) // self._queries
        is_whole = batch.drafts == batch.requests * self._drafts
        if not (fitting and is_whole and all(map(self._may_take_rounds, requests))):
            return {}, 0
        in_block = 1 + min(map(self._slots_in_state_block, requests)) // self._queries
        rounds = min(fitting, in_block, self._useful_rounds(step, batch, requests))
        rounds = self._burst_that_fits(requests, rounds)
        self._extend(step, requests, [self._extra_slots(x, rounds) for x in requests])
        most = 1 + (rounds - 1) * self._queries  # No round would start after so many tokens.
        return {
            x.request_id: budget_of(x, min(most, x.max_tokens - x.num_output_tokens))
            for x in requests
        }, rounds

    def _may_take_rounds(self, request: Any) -> bool:
        """vLLM's rejection sampler draws other noise, so a seeded request always gets that one.

        vLLM gives its drafter unshifted positions, and the kernel would give it the target's.
        """
        is_shifted = self._drafts_by_position and self._has_shifted_positions(request)
        return not (sampler_reason(request, Abilities()) or is_shifted)

    def _useful_rounds(self, step: Any, batch: Batch, requests: list[Any]) -> int:
        """Earlier releases would take a burst's slots for tokens that are sure to come."""
        if not COUNTS_STEPS or step.num_spec_tokens_to_schedule != self._drafts:
            return 1
        left = ceil_div(max(map(self._tokens_left, requests)) - 1, self._queries)
        # The steps behind a burst are routed as if it had accepted all its drafts.
        behind = self._overlapping_steps * self._overlapped
        wanted = min(self._wanted_burst(), 1 + max(0, left)) + behind
        return max(1, burst_on_one_path(batch, self._worker.timings, wanted) - behind)

    def _extra_slots(self, request: Any, burst: int) -> int:
        return (burst - 1) * self._queries

    def update_from_output(self, step: Any, output: Any) -> Any:
        plan = self._receive(step, output)
        if not plan or plan.rounds < 2:
            return super().update_from_output(step, output)
        for name in filter(self.requests.__contains__, plan.budgets):
            self._give_back(self.requests[name], (plan.rounds - 1) * self._queries)
        # Stock reports no rounds, if the switch has put the step there.
        for index, accepted in enumerate(getattr(output, "mpk_accepted", ())):
            first, *later = _rounds_of(output.sampled_token_ids[index], accepted)
            output.sampled_token_ids[index], self._later[output.req_ids[index]] = first, later
        by_client = super().update_from_output(step, output)
        for outputs in by_client.values():
            outputs.outputs = list(split_by_round(outputs.outputs, self._kept))
            if outputs.scheduler_stats:
                self._add_later_rounds(outputs.scheduler_stats, step)
        self._later, self._kept, self._accepted = {}, {}, []
        return by_client

    def _give_back(self, request: Any, extra: int) -> None:
        """Leaves the request as if the step had been of one round."""
        request.num_in_flight_tokens -= extra
        if request.num_stale_output_tokens:  # A preemption has reset its other counts.
            request.num_stale_output_tokens -= extra
        elif not request.is_finished():
            self._book(request, -extra)

    def _update_request_with_output(self, request: Any, tokens: list[int], **kwargs: Any) -> Any:
        update = super()._update_request_with_output
        tokens, stopped = update(request, tokens, **kwargs)
        if not (later := self._later.get(request.request_id)):
            return tokens, stopped
        kept = self._kept[request.request_id] = [tokens]
        while later and not stopped:
            tokens = later.pop(0)
            self._observe(request, accepted=len(tokens) - 1)
            if not kwargs["is_stale"]:
                self._book(request, len(tokens))
            tokens, stopped = update(request, tokens, **kwargs)
            kept.append(tokens)
        return [token for tokens in kept for token in tokens], stopped

    def _observe(self, request: Any, accepted: int) -> None:
        self._accepted.append(accepted)
        if request.spec_decode_metrics is not None:
            request.spec_decode_metrics.observe(
                num_draft_tokens=self._drafts,
                num_accepted=accepted,
                detailed=self.spec_decode_metrics_level == "detailed",
                num_verified_tokens=self._drafts,
            )

    def _add_later_rounds(self, stats: Any, step: Any) -> None:
        for accepted in self._accepted:
            stats.spec_decoding_stats = self.make_spec_decoding_stats(
                stats.spec_decoding_stats, self._drafts, accepted, self._drafts
            )
        if stats.perf_stats and self._kept:
            made = {name: list(map(len, rounds)) for name, rounds in self._kept.items()}
            add_later_iterations(stats.perf_stats, self.perf_metrics, step, made)


def _rounds_of(tokens: list[int], accepted: list[int]) -> Iterator[list[int]]:
    """A round makes its accepted drafts and one more token. One that did not run has -1."""
    rest = iter(tokens)
    return (list(islice(rest, count + 1)) for count in accepted if count >= 0)
