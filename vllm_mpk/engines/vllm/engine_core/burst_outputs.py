"""Makes a burst look like single steps to everything downstream of the scheduler."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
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
        else:
            yield from _split(output, [[token] for token in tokens])


def split_logprobs(outputs: Any) -> None:
    """Call it before `split_by_token`. vLLM packs all logprobs, with each output's first row."""
    if (packed := getattr(outputs, "packed_logprobs", None)) is None:
        return
    spans = pairwise([*packed.cu_num_generated_tokens, len(packed.logprobs)])
    starts = [
        min(start + nth, end)  # An output without logprobs has no rows.
        for output, (start, end) in zip(outputs.outputs, spans, strict=True)
        for nth in range(max(1, len(output.new_token_ids)))
    ]
    outputs.packed_logprobs = packed._replace(cu_num_generated_tokens=starts)


def split_by_round(outputs: list[Any], rounds: dict[str, list[list[int]]]) -> Iterator[Any]:
    """With speculation, stock gives each round an output of its own."""
    for output in outputs:
        if len(own := rounds.get(output.request_id, [])) < 2:
            yield output
        else:
            yield from _split(output, own)


def _split(output: Any, pieces: list[list[int]]) -> Iterator[Any]:
    unfinished = msgspec.structs.replace(output, finish_reason=None, stop_reason=None)
    yield msgspec.structs.replace(unfinished, new_token_ids=pieces[0])
    for tokens in pieces[1:-1]:
        yield msgspec.structs.replace(unfinished, new_token_ids=tokens, events=None)
    yield msgspec.structs.replace(output, new_token_ids=pieces[-1], events=None)


def add_later_iterations(stats: Any, model: Any, step: Any, made: dict[str, list[int]]) -> None:
    """Adds a burst's FLOPs and bytes to vLLM's MFU statistics, which hold its first iteration.

    `made` has the number of tokens that each iteration gave a request.
    """
    cached, scheduled = step.scheduled_cached_reqs, step.num_scheduled_tokens
    for iteration in range(1, max(map(len, made.values()))):
        starts = zip(cached.req_ids, cached.num_computed_tokens, strict=True)
        lengths = [length + sum(made.get(name, [])[:iteration]) for name, length in starts]
        single_step = replace(
            step,
            scheduled_cached_reqs=replace(cached, num_computed_tokens=lengths),
            num_scheduled_tokens={x: scheduled[x] for x in made if len(made[x]) > iteration},
        )
        more = model.get_step_perf_stats_per_gpu(single_step)
        stats.num_flops_per_gpu += more.num_flops_per_gpu
        stats.num_read_bytes_per_gpu += more.num_read_bytes_per_gpu
        stats.num_write_bytes_per_gpu += more.num_write_bytes_per_gpu
