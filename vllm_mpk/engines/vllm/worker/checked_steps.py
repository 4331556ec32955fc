"""The start-up check's step, on stock and through the runner's hooks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from vllm_mpk.engines.vllm.worker import memory
from vllm_mpk.engines.vllm.worker.checked_state import SeededState
from vllm_mpk.engines.vllm.worker.synthetic_steps import Path, SyntheticSteps, prompt_step
from vllm_mpk.frontend.trace_patches import TracePatches
from vllm_mpk.ops.body import ceil_div
from vllm_mpk.runtime.decoder import Decoder
from vllm_mpk.runtime.startup_check import CheckBatch, CheckedState, Results


class CheckedSteps(SyntheticSteps):
    _step: Any

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._state = SeededState(self._runner, self._graph)
        self.state = CheckedState(self._state.layers, self._state.restore)

    def decode_on_stock(self, decoder: Decoder) -> Results:
        """Returns what `_recording` gives. The step's inputs and its KV stay where they are."""
        if self._graph.states:  # vLLM's warm-up has left states, whose bits may be NaN as KV.
            memory.clear_pool(self._runner)
        queries = self._ragged_queries(decoder)
        requests = self._prefilled(decoder, len(queries))
        drafts = [self._tokens(rows - 1) for rows in queries[: len(requests)]]
        self._step = prompt_step(requests, drafts)
        return self.repeat_on_stock()

    def repeat_on_stock(self) -> Results:
        """Runs only the checked step, on whatever the cache now holds of its past."""
        rows = sum(self._step.num_scheduled_tokens.values())
        with self._keeping_received(rows), self._recording() as recorded:
            self._run_checked(self._step)
        return {name: x[:rows] for name, x in recorded.items()}

    def decode_on_megakernel(self) -> Results | None:
        """Repeats that step through the runner's hooks. Returns None if it bypassed them."""
        longest = max(len(request.prompt_token_ids) for request in self._step.scheduled_new_reqs)
        with self._recording() as recorded:
            self._run_checked(self._step, lambda: self._launcher.step(longest, {}))
        return recorded if self._launcher.launches and recorded else None

    def _run_checked(self, step: Any, path: Path = nullcontext) -> None:
        with self._state.before_the_step():
            self._run_once(step, path)

    def _ragged_queries(self, decoder: Decoder) -> list[int]:
        """Returns each request's rows, in vLLM's order. The smallest kernel takes the first."""
        limits, most = decoder.row_limits, self._queries
        # vLLM puts requests with all their drafts first, then the shortest, then those with none.
        usual = most if most <= min(limits) else most - 1
        queries = [min(most, max(2, min(most, *limits) - 1))]
        while len(queries) < self._max_requests and (left := max(limits) - sum(queries)):
            queries.append(min(usual, left))
        return sorted(queries, key=lambda rows: (rows == 1, rows != most, rows))

    def _prefilled(self, decoder: Decoder, count: int, chunk: int = 1) -> list[Any]:
        """Returns up to `count` requests whose prompts are cached, but for their last tokens.

        Each has room for a `chunk` of so many tokens.
        """
        size, runner = self._block_size, self._runner
        room = 2 * self._queries if runner.speculator else 1  # A drafter writes past the drafts.
        room += chunk - 1
        max_past, own = runner.max_model_len - 1 - room, ceil_div(1 + room, size)
        count, shared = batch = CheckBatch.plan(decoder, count, max_past, size, self._blocks, own)
        tokens = self._tokens(shared * size + count)
        most_tokens = runner.max_num_tokens - self._draft_slots
        for start in range(0, shared * size, most_tokens):
            prompt = tokens[: min(start + most_tokens, shared * size)]
            self._run_once(prompt_step([self._request(0, prompt, start, [*range(shared)])]))
        pasts = [tokens[: whole * size] for whole in batch.past_blocks]
        if not shared and max_past > 0:  # No whole block fits, so a past is in its own block.
            pasts = [[token] for token in reversed(tokens)]
            firsts = [self._request(x, past, 0, [x * own]) for x, past in enumerate(pasts)]
            self._run_once(prompt_step(firsts))
        requests = []
        for index, past in enumerate(pasts):
            prompt, first = [*past, tokens[shared * size + index]], shared + index * own
            blocks = [*range(len(past) // size), *range(first, first + own)]
            requests.append(self._request(index, prompt, len(past), blocks))
        return requests

    @contextmanager
    def _recording(self) -> Iterator[dict[str, torch.Tensor]]:
        """Yields a dict that gains the logits, or the hidden states if the kernel ends at those.

        On a pipeline stage before the last it gains the sum of what the stage hands on. It also
        gains a drafter's inputs. The drafter does not run, since it would overwrite the slots.
        """
        runner, recorded = self._runner, {}

        def record_sent(execute: Callable[..., Any], *args: Any) -> Any:
            if sent := getattr(output := execute(*args), "tensors", None):
                recorded["hidden"] = torch.stack(list(sent.values())).sum(0)
            return output

        def record_head(hidden: torch.Tensor, logits: torch.Tensor) -> None:
            name, result = ("logits", logits) if self._launcher.has_head else ("hidden", hidden)
            recorded[name] = result.clone()

        def record_states(
            batch: Any, metadata: Any, slots: Any, hidden: Any, aux: Any, *_: Any, **__: Any
        ) -> torch.Tensor:
            recorded["hidden"] = hidden.clone()
            recorded.update({f"aux_{index}": x.clone() for index, x in enumerate(aux or ())})
            return runner.req_states.draft_tokens[batch.idx_mapping]

        with TracePatches() as patches:
            if runner.is_last_pp_rank:
                patches.replace_attribute(runner.model_state, "observer", record_head)
            else:
                patches.wrap(runner, "execute_model", record_sent)
            if runner.speculator:
                patches.replace_attribute(runner.speculator, "propose", record_states)
            yield recorded

    @contextmanager
    def _keeping_received(self, rows: int) -> Iterator[None]:
        """Stock's first norm overwrites what the previous stage sent, so that is put back."""
        runner, kept = self._runner, {}

        def keep(execute: Callable[..., Any], step: Any, sent: Any = None) -> Any:
            if sent is not None:
                names = memory.received(runner)
                kept.update({name: sent.tensors[name][:rows].clone() for name in names})
            return execute(step, sent)

        with TracePatches() as patches:
            patches.wrap(runner, "execute_model", keep)
            yield
        with torch.inference_mode():
            for name, tensor in kept.items():
                memory.received(runner)[name][:rows] = tensor
