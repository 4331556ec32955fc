"""All of a model's ranks run in one process. On a GPU, each gets its share of the SMs."""

import gc
import os
import random
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import torch

from harness.sharding import caches_of, states_of, trace_shard
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.ir.graph import Graph, Rank
from vllm_mpk.runtime.decoder import Decoder, LayerCache
from vllm_mpk.runtime.executor import StepInputs
from vllm_mpk.runtime.peers import Peers
from vllm_mpk.runtime.state import LayerState
from vllm_mpk.targets.gpus import Gpu

T = TypeVar("T")


class TakingTurns(Peers):
    """Each rank is a thread, and one runs at a time. The seed decides which."""

    def __init__(self, seed: int) -> None:
        self._random, self._changed = random.Random(seed), threading.Condition()
        self._running: list[int] = []
        self._active, self._values = 0, dict[int, Any]()

    def run(self, ranks: int, work: Callable[[int], T]) -> list[T]:
        self._running, self._values, self._ranks = list(range(ranks)), {}, ranks
        self._pass_on()

        def thread(rank: int) -> T:
            with self._changed:
                self._changed.wait_for(lambda: self._active == rank)
                try:
                    return work(rank)
                finally:
                    self._running.remove(rank)
                    self._pass_on()
                    self._changed.notify_all()

        with ThreadPoolExecutor(ranks) as threads:
            return list(threads.map(thread, range(ranks)))

    def gather(self, value: T) -> list[T]:
        values = self._values
        values[self._active] = value
        if len(values) == self._ranks:
            self._values = {}
        while len(values) < self._ranks:
            if len(self._running) < self._ranks:
                raise RuntimeError("a rank has left")
            self.pause(is_waiting=True)
        return [values[rank] for rank in range(self._ranks)]

    def pause(self, is_waiting: bool) -> None:
        """A rank mostly goes on, since only one that is far ahead shows a missing wait."""
        if is_waiting or self._random.random() < 0.05:
            rank = self._active
            self._pass_on()
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._active == rank)

    def _pass_on(self) -> None:
        self._active = self._random.choice(self._running or [0])


@contextmanager
def context_for_ranks() -> Iterator[None]:
    """Enter this before CUDA starts, or a rank could queue up behind one that waits for it.

    The context is made on leaving. A GPU has connections for only about 16 such processes, so
    later children do not inherit the setting.
    """
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"
    yield
    if torch.cuda.device_count():
        torch.zeros(1, device="cuda")
    del os.environ["CUDA_DEVICE_MAX_CONNECTIONS"]


def share_the_gpu() -> None:
    """Make the context for ranks now."""
    with context_for_ranks():
        pass


class SideBySide:
    """On a GPU each rank has its own stream, which needs `share_the_gpu`."""

    def __init__(
        self,
        model: Any,
        ranks: int,
        sms: int | None = None,
        tuning: Tuning | None = None,
        seed: int = 0,
        whole: Graph | None = None,
        **limits: Any,
    ) -> None:
        """`sms` is the number of SMs that each rank gets. A lone rank runs `whole`, if given.

        The graphs get `limits`, which save building the kernels that no step will reach.
        """
        self._streams = []
        if model.device.type == "cuda":
            gc.collect()  # Unloading an old kernel later would wait for a rank that waits for us.
            sms = sms or Gpu.of(torch.cuda.get_device_properties()).sms // ranks
            self._streams = [torch.cuda.Stream() for _ in range(ranks)]
        if ranks > 1:
            graphs = [trace_shard(model, Rank(index, ranks)) for index in range(ranks)]
        else:
            graphs = [whole or trace_causal_lm(model)]
        self.decoders = [Decoder(replace(graph, **limits), sms, tuning) for graph in graphs]
        self.peers = TakingTurns(seed)
        self.connect()
        # A stream's first allocation could wait for a kernel that waits for this stream.
        self.together(lambda decoder: torch.empty(1, device=model.device))

    def connect(self) -> None:
        if len(self.decoders) > 1:
            self.together(lambda decoder: decoder.connect(self.peers))

    def bind(
        self,
        caches: Mapping[str, LayerCache],
        inputs: StepInputs,
        received: Mapping[str, torch.Tensor] | None = None,
        states: Mapping[str, LayerState] | None = None,
    ) -> None:
        """Each of several ranks gets a copy of its share."""
        for decoder in self.decoders:
            graph = decoder.graph
            own = states_of(graph, states) if states and graph.rank.count > 1 else states
            decoder.bind(caches_of(graph.rank, caches), inputs, received, own)

    def together(self, work: Callable[[Decoder], T]) -> list[T]:
        """On a GPU, `work` must not wait for a launch that its peers have yet to match."""

        def on_its_stream(rank: int) -> T:
            if not self._streams:
                return work(self.decoders[rank])
            with torch.cuda.stream(stream := self._streams[rank]):
                stream.query()  # Any CUDA call gives this thread torch's context.
                return work(self.decoders[rank])

        for stream in self._streams:
            stream.wait_stream(torch.cuda.current_stream())
        results = self.peers.run(len(self.decoders), on_its_stream)
        for stream in self._streams:
            torch.cuda.current_stream().wait_stream(stream)
        return results
