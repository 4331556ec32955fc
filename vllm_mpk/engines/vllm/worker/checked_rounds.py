"""The start-up check of the kernels that run whole speculative rounds.

Rounding may give two runs different tokens, and all that follows a token would then differ. So a
kernel goes first, and stock is made to take the tokens and the drafts that it chose.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch

from vllm_mpk.engines.vllm.messages import TokenBudget
from vllm_mpk.engines.vllm.worker import memory
from vllm_mpk.engines.vllm.worker.checked_steps import CheckedSteps
from vllm_mpk.engines.vllm.worker.synthetic_steps import prompt_step
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.frontend.trace_patches import TracePatches
from vllm_mpk.runtime import startup_check
from vllm_mpk.runtime.decoder import Decoder
from vllm_mpk.runtime.executor import Rounds
from vllm_mpk.runtime.startup_check import NewEntries, Noise, Spread

ACCEPTANCE = 0.7  # The drafts are random, so synthetic acceptance makes the requests' counts vary.


class CheckedRounds(CheckedSteps):
    _written: NewEntries
    _ours: Rounds
    _made_right_tokens: bool  # Those are the accepted drafts, and then the best of the logits.

    @torch.inference_mode()
    def check(self, decoder: Decoder, noise: Noise | None) -> dict[str, float]:
        """Returns the worst errors, or raises UnsupportedError with them."""
        limits, self._made_right_tokens = decoder.row_limits, True
        counts = {min(max(1, rows // self._queries), self._max_requests) for rows in limits}
        requests = self._prefilled(decoder, max(counts))
        runs = [  # All runs come first, since peers wait for each.
            self._sample_errors(decoder, requests[:count], longest, min(limits))
            for longest in (0, sys.maxsize)  # These pick each of the programs.
            for count in sorted(counts)
        ]
        if noise:  # It was not measured in the drafter, which reads what the target's layers give.
            kv = Spread(noise["kv"].typical.amax(), noise["kv"].worst.amax())
            noise = {**noise, "kv": kv, "drafts": noise["logits"]}
        for errors in runs:
            startup_check.require_close(decoder, errors, noise, "a round's ")
        if not self._made_right_tokens:
            raise UnsupportedError("the start-up check failed: a round made the wrong tokens")
        return startup_check.worst_of(runs)

    def _sample_errors(
        self, decoder: Decoder, requests: list[Any], longest: int, rows: int
    ) -> dict[str, torch.Tensor]:
        """Repeats a round on new tokens until it has kept enough rows for a median to count."""
        repeats: list[dict[str, torch.Tensor]] = []
        while sum(errors["kv"].shape[-1] for errors in repeats) < rows:
            for request in requests:
                request.prompt_token_ids[-1:] = self._tokens(1)
            drafts = [self._tokens(self._queries - 1) for _ in requests]
            step = prompt_step(requests, drafts, to_draft=self._queries - 1)
            repeats.append(self._compare(decoder, step, longest))
        return {name: torch.cat([x[name] for x in repeats], -1) for name in repeats[0]}

    def _compare(self, decoder: Decoder, step: Any, longest: int) -> dict[str, torch.Tensor]:
        ours = self._on_megakernel(decoder, step, longest)
        our_kv, logits = self._written.read(), ours.last.logits
        our_state = startup_check.state_left(self.state, self._written)
        self._written.clear()
        stock_logits, shortfalls = self._on_stock(step, ours)
        # A rejected row's KV is never read, and a drafter may write over it.
        kept = (torch.arange(self._queries, device=logits.device) < ours.counts[:, None]).flatten()
        errors = startup_check.result_errors({"logits": logits}, {"logits": stock_logits})
        errors["kv"] = self._written.errors(our_kv[:, kept], self._written.read()[:, kept])
        stock_state = startup_check.state_left(self.state, self._written)
        errors |= startup_check.state_errors(our_state, stock_state, len(logits))
        errors["drafts"] = shortfalls
        best = logits.argmax(-1).view(-1, self._queries).tolist()
        drafts = step.scheduled_spec_decode_tokens.values()
        for made, count, given, top in zip(
            ours.tokens.tolist(), ours.counts.tolist(), drafts, best, strict=True
        ):
            self._made_right_tokens &= made[:count] == [*given[: count - 1], top[count - 1]]
        return errors

    def _on_megakernel(self, decoder: Decoder, step: Any, longest: int) -> Rounds:
        runner, graph = self._runner, decoder.graph

        def launch(speculate: Callable[..., Rounds], *args: Any, **kwargs: Any) -> Rounds:
            caches, inputs = memory.layer_caches(runner, graph), memory.step_inputs(runner, graph)
            self._written = NewEntries(caches, inputs, step.total_num_scheduled_tokens)
            self._written.clear()
            self._ours = speculate(*args, **kwargs | {"acceptance": [ACCEPTANCE] * graph.drafts})
            return self._ours

        budgets = dict.fromkeys(step.num_scheduled_tokens, TokenBudget(1, ()))
        with TracePatches() as patches:
            patches.wrap(decoder, "speculate", launch)
            self._run_checked(step, lambda: self._launcher.step(longest, budgets))
        return self._ours

    def _on_stock(self, step: Any, ours: Rounds) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the logits, and how far each of our drafts falls short of the drafter's best.

        That is a share of the way from its best logit to its mean, so a random draft has about 1.
        """
        runner, speculator = self._runner, self._runner.speculator
        recorded: dict[str, torch.Tensor] = {}
        shortfalls: list[torch.Tensor] = []

        def follow_tokens(sample: Callable[..., Any], hidden: torch.Tensor, *args: Any) -> Any:
            recorded["logits"] = runner.model.compute_logits(hidden[: len(ours.last.logits)])
            runner.pending_burst = ours
            return sample(hidden, *args)

        def follow_drafts(hidden: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            """A drafter asks for one draft of each request at a time, or for all at once."""
            count = len(hidden) // len(ours.drafts)
            drafts = ours.drafts[:, len(shortfalls) :][:, :count].contiguous().view(-1)
            logits = speculator.model.compute_logits(hidden).float()
            best, mean = logits.amax(-1), logits.nan_to_num(neginf=torch.nan).nanmean(-1)
            chosen = logits.gather(1, drafts.clamp(0, logits.shape[1] - 1)[:, None])[:, 0]
            shortfalls.append((best - chosen) / (best - mean + torch.finfo(hidden.dtype).tiny))
            return drafts

        def propose_eagerly(propose: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            """The drafter's CUDA graphs would not call `follow_drafts`."""
            recorded["drafts"] = drafts = propose(*args, **kwargs, is_profile=True)
            return drafts

        with TracePatches() as patches:
            patches.wrap(runner, "sample", follow_tokens)
            patches.wrap(speculator, "propose", propose_eagerly)
            patches.replace_attribute(speculator, "sample_draft", follow_drafts)
            self._run_checked(step)
        # A drafter without a model has no logits, and no rounding.
        shortfalls = shortfalls or [(recorded["drafts"] != ours.drafts).flatten().float()]
        return recorded["logits"], torch.cat(shortfalls).nan_to_num(torch.inf, torch.inf)
