"""Fixes the path of every shape of step, for as long as the process lives."""

import time
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import torch

from vllm_mpk.runtime.decoder import naming_faults
from vllm_mpk.serving import path_timing, prefill_routing
from vllm_mpk.serving.path_timing import PathTimings, Timing, load_timings, measure, store_timings
from vllm_mpk.serving.supervisor import Supervisor, device_name

EngineKey = Callable[[], dict[str, Any]]  # It names what the engine's own speed depends on.
FromLeader = Callable[[Any], Any]  # It gives all of an engine's workers one worker's value.


class TimedShapes(NamedTuple):
    shapes: list[tuple[int, int]]
    time_shape: Callable[[int, int], Timing]  # It times one of them on both paths.


def time_steps(
    supervisor: Supervisor, engine_key: EngineKey, timed: TimedShapes, from_leader: FromLeader
) -> None:
    assert supervisor.decoder is not None
    if not (supervisor.decoder.is_timed and timed.shapes):
        return
    with supervisor.declining():
        started, key = time.monotonic(), _key(supervisor, engine_key())
        budget = path_timing.BUDGET_SECONDS
        timings, was_cached = _timings(supervisor, key, timed, budget, from_leader)
        supervisor.timings = PathTimings(timings, sizes={rows for rows, _ in timed.shapes})
        seconds = round(time.monotonic() - started, 1)
        listed = [timing._asdict() for timing in timings]
        supervisor.program["routing"] = {
            "cached": was_cached,
            "seconds": seconds,
            "timings": listed,
        }
        unreached = len(timed.shapes) - len(timings)
        supervisor.logger.info(
            "The megakernel is faster than stock at %d of %d shapes of step (%s).%s",
            sum(timing.excess_ms <= 0 for timing in timings),
            len(timings),
            "from the cache" if was_cached else f"timed in {seconds} s",
            f" There was no time for {unreached} more." if unreached > 0 else "",
        )


def time_prefill(
    supervisor: Supervisor,
    engine_key: EngineKey,
    lone: TimedShapes,
    crowded: TimedShapes,
    most_decoding: Callable[[int], int],
    from_leader: FromLeader,
) -> None:
    """A crowded step of so many tokens has `most_decoding` requests beside its prompt."""
    decoder, routing = supervisor.prefill, supervisor.prefill_routing
    assert decoder is not None and routing is not None
    if not decoder.is_timed:
        return
    with supervisor.declining_prefill():
        started, found, budget = time.monotonic(), {}, prefill_routing.BUDGET_SECONDS
        for kind, timed in {"lone": lone, "crowded": crowded}.items():
            key = {
                **_key(supervisor, engine_key()),
                "prefill": [kind, routing.max_tokens, prefill_routing.CONTEXTS],
            }
            found[kind], _ = _timings(supervisor, key, timed, budget, from_leader)
        decoding = {x.rows: most_decoding(x.rows) for x in found["crowded"]}
        supervisor.prefill_routing = replace(
            routing, lone=found["lone"], crowded=found["crowded"], decoding=decoding
        )
        listed = {kind: [x._asdict() for x in timings] for kind, timings in found.items()}
        seconds = round(time.monotonic() - started, 1)
        supervisor.program["prefill"]["routing"] = {"seconds": seconds, **listed}


def _timings(
    supervisor: Supervisor,
    key: dict[str, Any],
    timed: TimedShapes,
    seconds: float,
    from_leader: FromLeader,
) -> tuple[tuple[Timing, ...], bool]:
    """Returns the timings, and whether an earlier start took them."""
    if not timed.shapes:
        return (), False
    key = from_leader(key)
    if cached := from_leader(load_timings(key)):
        return cached.timings, True
    with naming_faults(*supervisor.decoders):
        measured = measure(*timed, from_leader, seconds)
    return from_leader(store_timings(key, measured, len(timed.shapes))).timings, False


def _key(supervisor: Supervisor, engine_key: dict[str, Any]) -> dict[str, Any]:
    decoder = supervisor.decoder
    assert decoder is not None
    return {
        **engine_key,
        "device": device_name(decoder.graph.device),
        "torch": str(torch.__version__),
        "program": decoder.executors[0].program.size,
        "tuning": asdict(decoder.tuning),
        "kernels": "".join(x.digest for x in supervisor.decoders),
        "max_tokens": supervisor.max_tokens,
    }
