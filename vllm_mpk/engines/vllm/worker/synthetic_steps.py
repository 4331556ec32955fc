"""Runs made-up requests through a worker at start-up, over KV blocks that no request holds yet."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import accumulate
from typing import Any

import torch
from vllm import SamplingParams
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput

from vllm_mpk import _C
from vllm_mpk.engines.vllm.worker import memory
from vllm_mpk.engines.vllm.worker.runner import Launcher
from vllm_mpk.frontend.trace_patches import TracePatches

Path = Callable[[], AbstractContextManager[None]]  # A step inside it runs on that path.


class SyntheticSteps:
    """All of an engine's workers must make the same calls, since they run each step together."""

    def __init__(self, worker: Any, launcher: Launcher) -> None:
        self._worker, self._runner, self._launcher = worker, worker.model_runner, launcher
        self._graph, self._groups = launcher.decoders[0].graph, len(self._tables)
        sizes = memory.attention_block_sizes(self._runner, self._graph)
        self._block_size = math.lcm(*sizes.values())
        # An attention group with shorter blocks has so many of its own for each of that size.
        self._pieces = {group: self._block_size // size for group, size in sizes.items()}
        self._queries = launcher.max_queries
        self._draft_slots = int(bool(self._runner.speculator))  # A draft model adds a token.
        fitting = self._runner.max_num_tokens // (self._queries + self._draft_slots)
        self._max_requests = min(self._runner.max_num_reqs, fitting)
        self._share_out_blocks()
        self._vocabulary = range(self._runner.model_config.get_vocab_size())
        self._random = random.Random(0)

    @property
    def _tables(self) -> list[torch.Tensor]:
        return self._runner.block_tables.input_block_tables

    def _share_out_blocks(self) -> None:
        """Gives each KV group a range of blocks. A request's state takes one for each query."""
        free = self._runner.kv_cache_config.num_blocks - 1  # Block 0 is the null block.
        pieces = sum(self._pieces.values())
        if state_blocks := (self._groups - len(self._pieces)) * self._queries:
            fitting = max(1, free // (state_blocks + pieces))
            self._max_requests = min(self._max_requests, fitting, _C.MAX_ROWS)
        self._blocks = (free - self._max_requests * state_blocks) // pieces
        ranges = {group: count * self._blocks for group, count in self._pieces.items()}
        sizes = (ranges.get(x, self._max_requests * self._queries) for x in range(self._groups))
        self._first_blocks = list(accumulate(sizes, initial=1))

    def _tokens(self, count: int) -> list[int]:
        return self._random.choices(self._vocabulary, k=count)

    def _request(
        self, index: int, prompt: list[int], computed: int, blocks: list[int], settings: Any = None
    ) -> Any:
        """`blocks` hold its KV. Any run of columns in a table of states has its own, by `index`."""

        def block_ids(group: int) -> list[int]:
            first, columns = self._first_blocks[group], self._tables[group].shape[1]
            if pieces := self._pieces.get(group):
                return [first + x * pieces + i for x in blocks for i in range(pieces)][:columns]
            return [first + index * self._queries + x % self._queries for x in range(columns)]

        return NewRequestData(
            req_id=f"_mpk_{index}",
            prompt_token_ids=prompt,
            prefill_token_ids=prompt,
            mm_features=[],
            # With a seed, vLLM draws nothing from the generator that seeds the real requests.
            sampling_params=settings or SamplingParams(max_tokens=1, temperature=0, seed=0),
            pooling_params=None,
            block_ids=tuple(map(block_ids, range(self._groups))),
            num_computed_tokens=computed,
            lora_request=None,
        )

    def _run_once(self, step: Any, path: Path = nullcontext) -> None:
        with self._holding(step.scheduled_new_reqs):
            self._wait(self._submit(step, path))

    @contextmanager
    def _holding(self, requests: list[Any]) -> Iterator[None]:
        """Hides the requests from any KV connector, and removes them from the runner at the end."""
        runner = self._runner
        runner.kv_connector.set_disabled(True)
        try:
            with TracePatches() as patches:
                if runner.speculator:  # All drafts are verified, as in vLLM's own warm-up.
                    patches.replace_attribute(runner, "adaptive_verification", None)
                    patches.wrap(runner, "add_requests", self._add_with_drafts)
                yield
        finally:
            end = SchedulerOutput.make_empty()
            end.finished_req_ids = {request.req_id for request in requests}
            self._worker.execute_model(end)
            runner.kv_connector.set_disabled(False)

    def _add_with_drafts(self, add_requests: Callable[[Any], None], step: Any) -> None:
        """The runner takes drafts from its drafter, which has yet to see a new request."""
        add_requests(step)
        states = self._runner.req_states
        for request in step.scheduled_new_reqs:
            if drafts := step.scheduled_spec_decode_tokens.get(request.req_id):
                index = states.req_id_to_index[request.req_id]
                states.draft_tokens[index, : len(drafts)] = torch.tensor(drafts)
                if self._runner.model_config.uses_mrope:
                    self._extend_positions(index, len(request.prompt_token_ids) + len(drafts))

    def _extend_positions(self, index: int, length: int) -> None:
        """A step that starts in the prompt reads M-RoPE's positions from a table of the prompt's.

        Past the prompt's end, that holds what an earlier request left there.
        """
        rope = self._runner.model_state.rope_state
        rope.update_prefill_positions(index, torch.arange(length).expand(rope.num_dims, -1), 0)

    def _submit(self, step: Any, path: Path = nullcontext) -> Any:
        step.total_num_scheduled_tokens = sum(step.num_scheduled_tokens.values())
        step.num_common_prefix_blocks = [0] * self._groups
        with path():
            self._worker.execute_model(step)
        return self._worker.sample_tokens(None)

    def _wait(self, output: Any) -> None:
        """A later step reuses this one's staging buffers."""
        if self._runner.is_last_pp_rank:
            output.get_output()
        elif self._runner.device.type == "cuda":
            torch.cuda.current_stream().synchronize()


def prompt_step(requests: list[Any], drafts: Sequence[list[int]] = (), to_draft: int = 0) -> Any:
    """Takes the rest of each request's prompt, and then its drafts, if any are given."""
    step = SchedulerOutput.make_empty()
    step.num_spec_tokens_to_schedule = to_draft
    step.scheduled_new_reqs = requests
    step.num_scheduled_tokens = {
        x.req_id: len(x.prompt_token_ids) - x.num_computed_tokens for x in requests
    }
    for request, own in zip(requests, drafts, strict=False):
        if own:
            step.scheduled_spec_decode_tokens[request.req_id] = own
            step.num_scheduled_tokens[request.req_id] += len(own)
    return step
