"""Keeps engines that start side by side from disturbing each other.

The plugin times both paths at the end of its start-up, and routes by those times from then on. So
each such engine is held just before that. Once all are held or up, they go on one at a time.
"""

import os
import shutil
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, Protocol

VARIABLE = "MPK_BENCHMARK_HOLD"  # A held worker makes this file, and waits until it is gone.
POLL_SECONDS = 0.05


class Starting(Protocol):
    started: Future[None]
    environment: dict[str, str]

    def close(self) -> None: ...


def own_cache(folder: str) -> dict[str, str]:
    """Returns the environment of an engine that shares no file of torch.compile's with another.

    It takes what vLLM has noted of model classes, which would cost another import of vLLM.
    """
    notes = Path(os.getenv("VLLM_CACHE_ROOT", "~/.cache/vllm"), "modelinfos").expanduser()
    if notes.is_dir():
        shutil.copytree(notes, Path(folder, notes.name))
    return {"VLLM_CACHE_ROOT": folder}


def held_in(folder: str) -> dict[str, str]:
    """Returns the environment of an engine that is to be held."""
    return {VARIABLE: str(Path(folder, "held"))}


def hold_after_warm_up(worker: Any) -> None:
    """This runs in the plugin's worker, which starts its timing when vLLM's warm-up returns."""
    if VARIABLE not in os.environ:
        return
    stock: Any = type(worker).__bases__[0]
    warm_up, marker = stock.compile_or_warm_up_model, Path(os.environ[VARIABLE])

    def warm_up_and_wait(*args: Any, **kwargs: Any) -> Any:
        times = warm_up(*args, **kwargs)
        marker.touch()
        while marker.exists():
            time.sleep(POLL_SECONDS)
        return times

    stock.compile_or_warm_up_model = warm_up_and_wait


def finish_starting(engines: Sequence[Starting], seconds: float) -> None:
    """Afterwards each engine is up, has failed, or was closed for taking longer than `seconds`."""
    started = time.monotonic()
    while busy := [x for x in engines if not (x.started.done() or _marker(x))]:
        if time.monotonic() > started + seconds:
            _close_late(busy, seconds)
            break
        time.sleep(POLL_SECONDS)
    print(f"{len(engines)} engines took {time.monotonic() - started:.0f} s to load", flush=True)
    release_in_turn(engines, seconds)


def release_in_turn(engines: Sequence[Starting], seconds: float) -> None:
    for engine in engines:
        if marker := _marker(engine):
            started = time.monotonic()
            marker.unlink()
            if wait([engine.started], seconds).not_done:
                _close_late([engine], seconds)
            print(f"An engine took {time.monotonic() - started:.0f} s more, alone", flush=True)


def _close_late(engines: Sequence[Starting], seconds: float) -> None:
    """An engine that is still starting would disturb a timing."""
    for engine in engines:
        print(f"An engine did not start in {seconds:g} s", flush=True)
        engine.close()


def _marker(engine: Starting) -> Path | None:
    name = engine.environment.get(VARIABLE)
    return Path(name) if name and Path(name).exists() else None
