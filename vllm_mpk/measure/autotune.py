"""The autotuner changes one choice at a time, and checks and times each candidate."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from vllm_mpk.compiler.tuning import CHOICES, Tuning, untuned
from vllm_mpk.ir.graph import Graph
from vllm_mpk.measure.case import Case
from vllm_mpk.measure.timing import median_ms
from vllm_mpk.measure.workload import random_context
from vllm_mpk.runtime.build import LocalMemoryError
from vllm_mpk.runtime.decoder import Decoder
from vllm_mpk.runtime.executor import Outputs

# This bounds the relative RMS error of a row's logits. Random weights amplify errors. In the shapes
# of Qwen3-0.6B and Llama-3.2-1B, rounding gives up to 5%, and one wrong KV block gives over 50%.
TOLERANCE = 0.15
REPEATS = 20  # A data race may stay within the tolerance, but it does not repeat bit for bit.
ROUNDS = 2  # The faster round counts, so one disturbed timing cannot make a winner.

Timer = Callable[[Callable[[], Any]], float]
_TIMER = partial(median_ms, repeats=25)
LEAST_GAIN = 0.003  # A smaller gain may be noise.


class RejectedError(Exception):
    """A candidate does not build, or its output is wrong."""


class Attempt(NamedTuple):
    tuning: Tuning
    outcome: float | RejectedError  # A number is the candidate's time over the untuned time.
    is_best: bool


def search(
    relative_time: Callable[[Tuning], float], untuned: Tuning, first: Tuning
) -> Iterator[Attempt]:
    """This is coordinate descent. It ends when no single change to the best is left to try."""
    best, best_time, tried = untuned, 1.0, {untuned}

    def candidates() -> Iterator[Tuning]:
        yield first
        best_before_sweep = None
        while best_before_sweep != best:
            best_before_sweep = best
            for name, choices in CHOICES.items():
                for choice in choices:
                    yield replace(best, **{name: choice})

    for candidate in candidates():
        if candidate in tried:
            continue
        tried.add(candidate)
        try:
            time = relative_time(candidate)
        except RejectedError as cause:
            yield Attempt(candidate, cause, False)
            continue
        if time < best_time * (1 - LEAST_GAIN):
            best, best_time = candidate, time
        yield Attempt(candidate, time, best is candidate)


class Trials:
    def __init__(self, graph: Graph, cases: Sequence[Case], timer: Timer = _TIMER) -> None:
        self._untuned = Decoder(graph, tuning=untuned(graph))
        self._contexts = {case: random_context(graph, case) for case in cases}
        self._timer = timer
        # Tunings that round alike must give the same bits, so the first one's logits are kept.
        self._logits: dict[tuple[Case, tuple[int, ...]], torch.Tensor] = {}
        # Each pair is the untuned time and the candidate's time, in ms.
        self.times: dict[Tuning, dict[Case, tuple[float, float]]] = {}

    def relative_time(self, tuning: Tuning) -> float:
        """Return the geometric mean over the cases. Clocks drift, so the baseline is retimed."""
        try:
            candidate = Decoder(self._untuned.graph, tuning=tuning)
        except LocalMemoryError:
            raise RejectedError("it spills registers") from None
        self.times[tuning] = {case: self._run(candidate, case) for case in self._contexts}
        return statistics.geometric_mean(b / a for a, b in self.times[tuning].values())

    def _run(self, candidate: Decoder, case: Case) -> tuple[float, float]:
        context, decoders = self._contexts[case], (self._untuned, candidate)
        for decoder in decoders:
            context.bind(decoder)
        base, tuned = (partial(x.step, case.rows, case.longest) for x in decoders)

        def logits_of(step: Callable[[], Outputs]) -> torch.Tensor:
            context.reset()
            return step().logits.clone()

        expected, logits = logits_of(base), logits_of(tuned)
        error = ((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()
        if not error <= TOLERANCE:  # This form rejects NaN too.
            raise RejectedError(f"its logits are off by {error:.1%} at {case}")
        if not all(torch.equal(logits_of(tuned), logits) for _ in range(REPEATS)):
            raise RejectedError(f"its logits vary from run to run at {case}")
        self._logits[case, self._untuned.tuning.rounding] = expected
        first_alike = self._logits.setdefault((case, candidate.tuning.rounding), logits)
        if not torch.equal(first_alike, logits):
            raise RejectedError(f"its logits differ from a kernel's that rounds alike at {case}")
        rounds = [(self._timer(base), self._timer(tuned)) for _ in range(ROUNDS)]
        base_ms, tuned_ms = map(min, zip(*rounds, strict=True))
        return base_ms, tuned_ms
