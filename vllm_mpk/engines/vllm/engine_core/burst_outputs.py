"""Makes a burst look like single steps to everything downstream of the scheduler."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import msgspec


def split_by_token(outputs: list[Any]) -> Iterator[Any]:
    """Gives each token an `EngineCoreOutput` of its own.

    Tool and reasoning parsers assume one token a delta. The front end's stop strings, token counts
    and inter-token latencies then need no knowledge of bursts either.
    """
    for output in outputs:
        if len(tokens := output.new_token_ids) < 2:
            yield output
            continue
        unfinished = msgspec.structs.replace(output, finish_reason=None, stop_reason=None)
        yield msgspec.structs.replace(unfinished, new_token_ids=tokens[:1])
        for token in tokens[1:-1]:
            yield msgspec.structs.replace(unfinished, new_token_ids=[token], events=None)
        yield msgspec.structs.replace(output, new_token_ids=tokens[-1:], events=None)


def add_later_iterations(stats: Any, model: Any, step: Any, decoded: dict[str, int]) -> None:
    """Adds a burst's FLOPs and bytes to vLLM's MFU statistics, which hold its first iteration."""
    cached = step.scheduled_cached_reqs
    for iteration in range(1, max(decoded.values())):
        lengths = [length + iteration for length in cached.num_computed_tokens]
        single_step = replace(
            step,
            scheduled_cached_reqs=replace(cached, num_computed_tokens=lengths),
            num_scheduled_tokens={name: 1 for name, count in decoded.items() if count > iteration},
        )
        more = model.get_step_perf_stats_per_gpu(single_step)
        stats.num_flops_per_gpu += more.num_flops_per_gpu
        stats.num_read_bytes_per_gpu += more.num_read_bytes_per_gpu
        stats.num_write_bytes_per_gpu += more.num_write_bytes_per_gpu
