"""The recurrent state that the start-up check's steps start from.

A step cannot be undone, and a copy of 32 requests' states could take gigabytes that vLLM has not
left free. So the states are drawn from a seed, and drawn again before each run.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from vllm_mpk.engines.vllm.worker import memory
from vllm_mpk.frontend.trace_patches import TracePatches
from vllm_mpk.ir.graph import Graph


class SeededState:
    def __init__(self, runner: Any, graph: Graph) -> None:
        self._runner, self._slots = runner, graph.max_queries
        self.layers = memory.layer_states(runner, graph)
        self._requests = 0
        self._sizes: list[torch.Tensor] = []

    def before_the_step(self) -> TracePatches:
        """A step inside this starts from the seeded state, on either path."""
        patches = TracePatches()
        if self.layers:
            patches.wrap(self._runner.model_state, "preprocess_state", self._prepare)
        return patches

    @torch.inference_mode()
    def restore(self) -> None:
        seeded = torch.Generator(self._runner.device).manual_seed(0)
        for (part, blocks), size in zip(self._parts(), self._sizes, strict=True):
            drawn = part.new_empty(blocks.numel(), *part.shape[1:]).normal_(generator=seeded)
            part[blocks.flatten()] = drawn.mul_(size)

    def _prepare(self, preprocess: Callable[..., None], batch: Any, *args: Any) -> None:
        preprocess(batch, *args)
        model_state, self._requests = self._runner.model_state, batch.num_reqs
        # Each request resumes from another draft's slot, and the first from the last one.
        order = torch.arange(batch.num_reqs, dtype=torch.int32, device=self._runner.device)
        model_state.num_accepted_tokens_gpu[batch.idx_mapping] = self._slots - order % self._slots
        model_state.locate_states(batch)
        if not self._sizes:  # A prompt has just left a real state in the first request's blocks.
            states = (part[blocks[0]].float() for part, blocks in self._parts())
            self._sizes = [x.square().mean().sqrt() for x in states]
        self.restore()

    def _parts(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yields each tensor of states, with the blocks that each request has in it."""
        for conv, recurrent, indices, _ in self.layers.values():
            blocks = indices[: self._requests, : self._slots].long()
            yield from ((part, blocks) for part in (conv, recurrent) if part is not None)
