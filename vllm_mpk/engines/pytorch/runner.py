"""One compiled program with its KV cache, and the batches that take turns on it."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from vllm_mpk.engines.pytorch.cache import BLOCK_SIZE, NULL_BLOCK, PagedCache, blocks_for
from vllm_mpk.engines.pytorch.models import KeysAndValues, Model
from vllm_mpk.engines.pytorch.snapshot import Snapshot
from vllm_mpk.frontend.model_objects import structural_copy
from vllm_mpk.ops.sampling import Sampling
from vllm_mpk.runtime.decoder import Decoder, naming_faults
from vllm_mpk.runtime.startup_check import full_coverage, run_check
from vllm_mpk.targets.gpus import Gpu, warn_once_if_untested

# The cache grows by at least this many blocks a row, since each growth binds the program anew.
_SPARE_BLOCKS = 8


class Runner:
    """A batch holds the runner for one launch, and never while a caller's code runs.

    Calls from other threads, and calls from inside a callback, can therefore go on at any time.
    """

    @torch.inference_mode(False)  # Calls in any mode write its tensors.
    def __init__(self, model: Model, snapshot: Snapshot) -> None:
        self.decoder = Decoder(snapshot.graph)
        warn_once_if_untested(Gpu.at(snapshot.graph.device), logging.getLogger(__name__))
        with torch.no_grad(), naming_faults(self.decoder), self._on_its_device():
            self.check_errors = _start_up_check(model, snapshot, self.decoder)
        self.decoder.unbind()
        self.cache = PagedCache(snapshot.graph)
        self._lock = threading.Lock()
        self._is_bound = False
        self._stream: torch.cuda.Stream | None = None

    @contextmanager
    def exclusively(self) -> Iterator[None]:
        with self._lock, self._on_its_device():
            if self.decoder.backend == "cuda":
                # Launches share the workspace, so those on different streams must not overlap.
                stream = torch.cuda.current_stream()
                if self._stream is not None and self._stream != stream:
                    self._stream.synchronize()
                self._stream = stream
            yield

    def take_blocks(self, count: int, spare: int) -> list[int]:
        """If too few blocks are free, the cache grows by what is missing and by `spare`."""
        if (missing := count - len(self.cache.free)) > 0:
            self._is_bound = False
            self.decoder.unbind()  # Otherwise it would keep the old cache alive.
            self.cache.grow(missing + spare)
            if self._stream is not None:  # The old memory may return to another stream's pool.
                self._stream.synchronize()
        return [self.cache.free.pop() for _ in range(count)]

    def bind(self, snapshot: Snapshot) -> None:
        """Snapshots that share a program may still have their weights in different places."""
        if not (self._is_bound and self.decoder.graph is snapshot.graph):
            self._is_bound, self.decoder.graph = False, snapshot.graph
            self.decoder.bind(self.cache.layers, self.cache.inputs)
            self._is_bound = True

    def _on_its_device(self) -> torch.cuda.device_of:
        return torch.cuda.device_of(self.decoder.executors[0].workspace)


class Batch:
    """The rows of one call. They hold blocks for the tokens that they have, until `release`."""

    def __init__(self, runner: Runner, snapshot: Snapshot, longest: Sequence[int]) -> None:
        """`longest` has the most positions that each row can come to need."""
        self.snapshot, self._runner = snapshot, runner
        self._table = np.full((len(longest), 0), NULL_BLOCK, np.int32)
        self._counts = [0] * len(longest)
        self._most_blocks = sum(map(blocks_for, longest))

    def write_prompts(self, lengths: Sequence[int], kv: KeysAndValues) -> None:
        with self._runner.exclusively():
            self._cover(range(len(lengths)), lengths)
            self._runner.cache.write(self._table, kv)

    def step(self, rows: list[int], tokens: list[int], pasts: list[int]) -> torch.Tensor:
        """Returns the rows' logits in float32, without waiting for the device."""
        with self._runner.exclusively():
            self._stage(rows, tokens, pasts, budget=1)
            logits = self._runner.decoder.step(len(rows), max(pasts) + 1).logits
            return logits.to(torch.float32, copy=True)

    def burst(
        self, rows: list[int], tokens: list[int], pasts: list[int], samplings: list[Sampling]
    ) -> torch.Tensor:
        """Returns each row's new tokens, without waiting for the device."""
        with self._runner.exclusively():
            self._stage(rows, tokens, pasts, samplings[0].budget)
            return self._runner.decoder.burst(samplings, max(pasts) + 1).tokens

    def release(self) -> None:
        with self._runner.exclusively():
            self._runner.cache.free += self._table[self._table != NULL_BLOCK].tolist()

    def _stage(self, rows: list[int], tokens: list[int], pasts: list[int], budget: int) -> None:
        self._cover(rows, [past + budget for past in pasts])
        self._runner.bind(self.snapshot)
        self._runner.cache.stage(self._table[rows], tokens, pasts)

    def _cover(self, rows: Sequence[int], lengths: Sequence[int]) -> None:
        wanted = [
            (row, index)
            for row, length in zip(rows, lengths, strict=True)
            for index in range(self._counts[row], blocks_for(length))
        ]
        if not wanted:
            return
        spare = max(_SPARE_BLOCKS * len(rows), self._runner.cache.size // 4)
        spare = min(spare, self._most_blocks - sum(self._counts) - len(wanted))
        blocks = self._runner.take_blocks(len(wanted), spare)
        wider = max(blocks_for(max(lengths)) - self._table.shape[1], 0)
        self._table = np.pad(self._table, [(0, 0), (0, wider)], constant_values=NULL_BLOCK)
        for (row, index), block in zip(wanted, blocks, strict=True):
            self._table[row, index] = block
            self._counts[row] += 1


def _start_up_check(model: Model, snapshot: Snapshot, decoder: Decoder) -> dict[str, float]:
    """Compares every kernel with the model's own forward pass over one random sequence.

    Each row decodes another position of that sequence. The rows share the blocks of its start, and
    each has its own last block, which it writes. So the check needs one prefill and little memory.
    """
    graph = snapshot.graph
    rows, longest_past = full_coverage(decoder)
    length = snapshot.reach(longest_past + 1)
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(snapshot.vocabulary, (length,), generator=generator, device="cpu")
    # A smaller kernel takes the first rows, so the longest leads and the others are shuffled.
    others = np.random.default_rng(0).permutation(np.linspace(1, length - 1, rows, dtype=int)[:-1])
    pasts = [length - 1, *others.tolist()]

    shared = blocks_for(length) - 1
    cache = PagedCache(graph)
    cache.grow(shared + rows)
    table = np.full((rows, shared + 1), NULL_BLOCK, np.int32)
    for row, past in enumerate(pasts):
        last = past // BLOCK_SIZE
        table[row, : last + 1] = *cache.free[:last], cache.free[shared + row]

    # The copy keeps these tokens from any hook that records what it sees.
    copy = structural_copy(model.module)
    logits, kv = model.prefill(copy, ids[None].to(graph.device), all_logits=True)
    cache.write(table, kv)
    cache.stage(table, ids[pasts].tolist(), pasts)
    decoder.bind(cache.layers, cache.inputs)
    stock = {"logits": logits[0, pasts].to(graph.dtype)}
    return run_check(decoder, cache.layers, cache.inputs, stock)
