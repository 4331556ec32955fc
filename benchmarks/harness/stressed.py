"""The kinds of launch that `stress.py` repeats. A row's bits must not depend on its batch."""

import copy
from dataclasses import replace
from itertools import accumulate, cycle, takewhile
from typing import Any, NamedTuple

import torch

from vllm_mpk.frontend.rounds import autoregressive_round
from vllm_mpk.frontend.trace import trace
from vllm_mpk.frontend.transformers import copy_to_trace
from vllm_mpk.ir.graph import Graph, Rank
from vllm_mpk.measure.case import Case
from vllm_mpk.measure.workload import BLOCK_SIZE, Context, random_context
from vllm_mpk.ops.sampling import Sampling
from vllm_mpk.runtime.executor import Executor, RoundSettings, StepInputs

BURSTS = (1, 4, 16)
CHUNKS = (1, 9, 1, 1, 17, 2, 1, 40, 1, 23)  # The requests of a mixed step have so many tokens.
ACCEPTANCE = 0.7  # A random drafter is never right, so the kernel is told to accept at this rate.


class Launch(NamedTuple):
    executor: int  # This indexes the decoder's.
    requests: int
    iterations: int


def with_own_drafter(model: Any, drafts: int) -> Graph:
    """Traces a round in which the model drafts for itself, over KV caches of its own."""
    both: list[Any] = [copy_to_trace(model), copy_to_trace(copy.deepcopy(model))]
    target, drafter = both
    drafter.config.layer_types = 2 * drafter.config.layer_types
    for layer in drafter.model.layers:
        layer.self_attn.layer_idx += len(target.model.layers)

    def run(own: Any, ids: torch.Tensor, positions: torch.Tensor, state: Any = None) -> Any:
        x = own.model.embed_tokens(ids)
        x = x if state is None else x + state
        output = own.model(inputs_embeds=x[None], position_ids=positions[None], use_cache=False)
        return own.lm_head(hidden := output.last_hidden_state[0]), hidden

    def forward(ids: torch.Tensor, positions: torch.Tensor) -> dict[str, torch.Tensor]:
        logits, hidden = run(target, ids, positions)
        autoregressive_round(logits, hidden, lambda *x: run(drafter, *x), drafts)
        return {"hidden": hidden, "logits": logits}

    return trace(torch.nn.ModuleList(both), forward, {}, Rank())


class Launches:
    """Bursts, rounds or mixed steps, as the graph has them, over one ragged batch."""

    def __init__(self, graph: Graph, max_rows: int) -> None:
        """The graph is that of all ranks together."""
        chunks = cycle(CHUNKS if graph.prefills else [graph.max_queries])
        self._ends = list(takewhile(lambda end: end <= max_rows, accumulate(chunks)))
        self.requests, self.bursts = len(self._ends), (1,) if graph.prefills else BURSTS
        self.context = _ragged_context(graph, self._ends)

    def run(self, executor: Executor, launch: Launch) -> torch.Tensor:
        """Returns the last iteration's results, which depend on every token before."""
        program, (_, requests, iterations) = executor.program, launch
        if program.prefills:
            return executor.step(self._ends[requests - 1], requests).hidden
        samplings = [
            Sampling(iterations * program.max_queries, temperature=x % 2, top_k=x % 3 * 20, seed=x)
            for x in range(requests)
        ]
        if not program.drafts:
            return executor.burst(samplings).last.logits
        settings = RoundSettings(samplings, iterations, [ACCEPTANCE] * program.drafts, ())
        return executor.speculate(settings).last.logits


def _ragged_context(graph: Graph, ends: list[int]) -> Context:
    """The pasts differ, so attention is dispatched dynamically. Each has room for a burst."""
    spread = 19 if graph.takes_wide_steps else 11  # Wide steps split only longer pasts.
    pasts = [64 * (request * 7 % spread) + request for request in range(1, len(ends) + 1)]
    counts = torch.tensor([0, *ends]).diff()
    room = max(CHUNKS) if graph.prefills else (max(BURSTS) + 2) * graph.max_queries
    case = Case(tuple((1, past + room) for past in pasts))
    context = random_context(replace(graph, max_queries=1), case)
    table, requests = context.inputs.block_table, torch.repeat_interleave(counts)
    rows, starts = torch.arange(ends[-1]), torch.tensor([0, *ends])
    positions = torch.tensor(pasts)[requests] + rows - starts[requests]
    slots = table.cpu()[requests, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
    lengths = torch.tensor(pasts) + counts
    tensors = rows.int(), positions, lengths.int(), slots, table, starts.int()
    inputs = StepInputs._make(x.to(graph.device) for x in tensors)
    is_plain = graph.max_queries == 1
    return context._replace(inputs=inputs._replace(query_starts=None) if is_plain else inputs)
