"""The engines' statuses as Prometheus metrics, labelled as vLLM's own are."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from vllm_mpk.serving.http import Status
from vllm_mpk.serving.path_choice import REASONS, SAMPLER_REASONS
from vllm_mpk.serving.step_clock import BUCKETS

LABELS = ["model_name", "engine"]
BURST_BUCKETS = (1, 2, 3, 4, 6, 8, 12, 16, float("inf"))
_GAUGES = {
    "enabled": "1 while the switch is on.",
    "declined": "1 if the megakernel was declined, so that stock serves whatever the switch.",
}
_TOTALS = {
    "tokens": "Tokens decoded by the megakernel.",
    "prompt_tokens": "Prompt tokens that the megakernel took.",
    "launches": "Megakernel launches.",
    "experts": "Experts that the megakernel read, each once a layer and step.",
}
_ITL_STEPS = {
    "mixed": "Steps with prompt tokens beside decoding requests.",
    "missed": "Mixed steps that took longer than the latency target.",
    "held": "Steps that held back some of a prompt for the latency target.",
}
_BREAKDOWNS = {  # Every series exists from the start, so that rate() sees its first rise.
    "fallbacks": ("Decode tokens that ran on stock.", "reason", REASONS),
    "stock_steps": ("Steps that ran on stock.", "reason", REASONS),
    "engine_sampled": ("Megakernel tokens that the engine sampled.", "reason", SAMPLER_REASONS),
    "tasks": ("Tasks run by the megakernel.", "dispatch", ("static", "dynamic")),
}


def _one_per_engine(
    family: GaugeMetricFamily | CounterMetricFamily, values: Iterable[tuple[list[str], float]]
) -> Metric:
    for labels, value in values:
        family.add_metric(labels, value)
    return family


def _itl_metrics(paced: list[tuple[list[str], Status]]) -> Iterator[Metric]:
    target = GaugeMetricFamily("vllm:mpk_itl_target_seconds", "The latency target.", labels=LABELS)
    yield _one_per_engine(target, ((labels, itl["target_ms"] / 1e3) for labels, itl in paced))
    for key, meaning in _ITL_STEPS.items():
        counter = CounterMetricFamily(f"vllm:mpk_itl_{key}_steps", meaning, labels=LABELS)
        yield _one_per_engine(counter, ((labels, itl[key]) for labels, itl in paced))


@dataclass
class Metrics(Collector):
    model: str
    engines: list[Status]

    def collect(self) -> Iterator[Metric]:
        engines = [([self.model, str(status["engine"])], status) for status in self.engines]
        for key, meaning in _GAUGES.items():
            gauge = GaugeMetricFamily(f"vllm:mpk_{key}", meaning, labels=LABELS)
            yield _one_per_engine(gauge, ((labels, bool(x[key])) for labels, x in engines))

        for key, meaning in _TOTALS.items():
            counter = CounterMetricFamily(f"vllm:mpk_{key}", meaning, labels=LABELS)
            yield _one_per_engine(counter, ((labels, x[key]) for labels, x in engines))

        for key, (meaning, label, values) in _BREAKDOWNS.items():
            counter = CounterMetricFamily(f"vllm:mpk_{key}", meaning, labels=[*LABELS, label])
            for labels, status in engines:
                for value in values:
                    counter.add_metric([*labels, value], status[key].get(value, 0))
            yield counter

        if paced := [(labels, itl) for labels, status in engines if (itl := status.get("itl"))]:
            yield from _itl_metrics(paced)

        lengths = HistogramMetricFamily(
            "vllm:mpk_burst_length",
            "Tokens or speculative rounds that a launch may hold.",
            labels=LABELS,
        )
        for labels, status in engines:
            bursts = status["bursts"].items()
            buckets = [
                (floatToGoString(limit), sum(count for length, count in bursts if length <= limit))
                for limit in BURST_BUCKETS
            ]
            lengths.add_metric(labels, buckets, sum(length * count for length, count in bursts))
        yield lengths

        times = HistogramMetricFamily(
            "vllm:mpk_step_seconds", "The time of a step or burst.", labels=[*LABELS, "path"]
        )
        for labels, status in engines:
            for path, counts in status["step_buckets"].items():
                buckets = [*zip(map(floatToGoString, BUCKETS), accumulate(counts), strict=True)]
                times.add_metric([*labels, path], buckets, status["step_seconds"][path])
        yield times
