"""Compares the megakernel with the reference executor, and with itself, on a specimen."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch.utils._pytree import tree_map_only

from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.measure.specimens import TIMED, Specimen
from vllm_mpk.measure.timing import bandwidth_bytes_per_ms, median_ms
from vllm_mpk.measure.workload import Context, random_context
from vllm_mpk.ops.sampling import Sampling
from vllm_mpk.runtime.decoder import Decoder, naming_faults
from vllm_mpk.runtime.startup_check import NewEntries, result_errors

# This bounds a row's RMS error over its RMS value. Both sides round alike, and differ by about 1%.
TOLERANCE = 0.05
BURST = 4
STREAMED_BYTES = 2 << 30  # This is far more than any L2 holds, and a small card has room for it.

T = TypeVar("T")


class Outcome(NamedTuple):
    error: float  # It is the worst row's, in the logits or in what the step wrote to the KV cache.
    launches: int
    varying: int  # So many launches gave other bits than the first of their kind.

    @property
    def has_passed(self) -> bool:
        return self.error <= TOLERANCE and not self.varying


class Speed(NamedTuple):
    step_ms: float
    floor_ms: float
    bytes_per_second: float


class Trial:
    """Holds a specimen on the CPU, with the reference executor's results for all of its rows."""

    def __init__(self, specimen: Specimen) -> None:
        self.specimen, self._graph = specimen, specimen.graph()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self._context = random_context(self._graph, specimen.case)
        self._expected = self._step(Decoder(self._graph, tuning=Tuning()), specimen.rows, 1)

    def compile(self, device: torch.device, sms: int | None = None) -> Decoder:
        """The plain tuning has a prefetcher, which a model this small would not get."""
        weights = _copied(self._graph.weights, device)
        return Decoder(replace(self._graph, weights=weights, device=device), sms, Tuning())

    def run(self, decoder: Decoder, repeats: int) -> Outcome:
        """Each kernel is compared once, and then repeats itself so many times."""
        lengths = [1, self.specimen.case.longest][: len(decoder.executors)]
        kinds = [(rows, x) for x in lengths for rows in decoder.executors[0].row_limits]
        with naming_faults(decoder):
            error = max(self._error(self._step(decoder, *kind)) for kind in kinds)
            varying = sum(self._count_varying(decoder, *kind, repeats) for kind in kinds)
        return Outcome(error, repeats * len(kinds), varying)

    def _bound(self, decoder: Decoder) -> Context:
        (context := _copied(self._context, decoder.graph.device)).bind(decoder)
        return context

    def _step(self, decoder: Decoder, rows: int, longest: int) -> dict[str, torch.Tensor]:
        context = self._bound(decoder)
        logits = decoder.step(rows, longest, rows // self.specimen.queries).logits
        kv = NewEntries(context.caches, context.inputs, rows).read().transpose(0, 1).flatten(1)
        return {"logits": logits.to("cpu", copy=True), "kv": kv.cpu()}

    def _error(self, found: dict[str, torch.Tensor]) -> float:
        """Rounding can give a row another expert, so a mixture's worst rows need only be finite."""
        rows = len(found["logits"])
        errors = result_errors(found, {name: x[:rows] for name, x in self._expected.items()})
        by_row = torch.maximum(*errors.values())
        spared = rows // 8 if self._graph.mixtures and by_row.isfinite().all() else 0
        return by_row.kthvalue(rows - spared).values.item()

    def _count_varying(self, decoder: Decoder, rows: int, longest: int, repeats: int) -> int:
        """A race may stay within the tolerance, but it does not repeat bit for bit."""
        context, queries = self._bound(decoder), self.specimen.queries
        samplings = [Sampling(BURST, temperature=i % 2, top_k=i % 3, seed=i) for i in range(rows)]

        def logits() -> torch.Tensor:
            context.reset()
            if queries > 1:
                return decoder.step(rows, longest, rows // queries).logits
            return decoder.burst(samplings, longest).last.logits

        first = logits().clone()
        return int(sum((logits() != first).any() for _ in range(repeats)))


def measure_speed() -> Speed:
    bandwidth, graph = bandwidth_bytes_per_ms(STREAMED_BYTES), TIMED.graph("cuda")
    decoder, context = Decoder(graph), random_context(graph, TIMED.case)
    context.bind(decoder)
    with naming_faults(decoder):
        step_ms = median_ms(partial(decoder.step, 1, TIMED.case.longest))
    return Speed(step_ms, (graph.weight_bytes + context.kv_bytes) / bandwidth, 1e3 * bandwidth)


def _copied(tensors: T, device: torch.device) -> T:
    """Unlike `Tensor.to`, this keeps every view's strides, and which views share their storage."""
    storages: dict[int, torch.UntypedStorage] = {}

    def copy(x: torch.Tensor) -> torch.Tensor:
        if (address := x.untyped_storage().data_ptr()) not in storages:
            whole = torch.empty(0, dtype=torch.uint8).set_(x.untyped_storage())
            storages[address] = whole.to(device, copy=True).untyped_storage()
        view = torch.empty(0, dtype=x.dtype, device=device)
        return view.set_(storages[address], x.storage_offset(), x.shape, x.stride())

    return tree_map_only(torch.Tensor, copy, tensors)
