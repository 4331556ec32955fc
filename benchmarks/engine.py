"""Time decoding through vLLM, on stock and with the megakernel, beside the floor.

As many engines as fit the GPU start side by side. They are timed in turn, and then the next ones
start. A model may have options of its own, in quotes with it: "qwen3-8b --kv-cache-dtype fp8".
"""

import copy
import shlex
import sys
import tempfile
import traceback
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch
from harness.adapters import Adapters
from harness.cases import SAMPLINGS, parser
from harness.comparison import Comparison
from harness.memory import waves
from harness.remote import MEGAKERNEL, STOCK, Remote
from harness.shapes import Shapes
from harness.speculation import Speculation
from harness.starting import finish_starting, held_in, own_cache

from vllm_mpk.measure.precision import Precision
from vllm_mpk.measure.timing import bandwidth_bytes_per_ms


class Engine(NamedTuple):
    comparison: Comparison
    arm: str
    remote: Remote
    restart: Remote | None = None  # It starts when `remote` has ended, and finds its caches.

    def start(self, remote: Remote) -> Remote:
        return remote.start(self.comparison.model, self.comparison.options(self.arm))


def run_wave(wave: list[Engine], bandwidth: float, start_seconds: float) -> Iterator[str]:
    """Yield the models that failed. The others are still timed and recorded."""
    finish_starting(remotes := [x.start(x.remote) for x in wave], start_seconds)
    for comparison, own in groupby(wave, lambda engine: engine.comparison):
        arms = {engine.arm: engine.remote for engine in own}
        yield from attempt(comparison, partial(comparison.time, arms, bandwidth))
    close(remotes)


def run_restarts(wave: list[Engine], start_seconds: float) -> Iterator[str]:
    """A warm start times nothing, so these may start side by side."""
    restarts = {x.comparison: x.start(x.restart) for x in wave if x.restart}
    if restarts:
        finish_starting([*restarts.values()], start_seconds)
    for comparison, remote in restarts.items():
        yield from attempt(comparison, partial(comparison.record_start_up, remote))
    close([*restarts.values()])


def attempt(comparison: Comparison, work: Callable[[], None]) -> Iterator[str]:
    try:
        work()
    except Exception:
        traceback.print_exc()
        yield comparison.model


def close(remotes: list[Remote]) -> None:
    with ThreadPoolExecutor() as threads:
        list(threads.map(Remote.close, remotes))


def measure_gpu() -> tuple[float, int]:
    """Return the bandwidth in bytes per ms, and the bytes that are free."""
    bandwidth = bandwidth_bytes_per_ms()
    torch.cuda.empty_cache()
    return bandwidth, torch.cuda.mem_get_info()[0]


def own_arguments(options: ArgumentParser, shared: Namespace, model: str) -> Namespace:
    name, dashes, flags = model.partition(" --")
    return options.parse_args([name, *shlex.split(dashes + flags)], copy.copy(shared))


def main() -> None:
    options = parser(__doc__, "1x39", repeats=True)
    options.add_argument("--samplings", nargs="+", choices=SAMPLINGS, default=["greedy", "chat"])
    options.add_argument("--force", action="store_true", help="as with --mpk-force")
    options.add_argument("--mpk-pack-weights", action="store_true", help="as in vllm serve")
    options.add_argument(
        "--no-mpk-penalties", dest="penalties", action="store_false", help="halves the builds"
    )
    options.add_argument(
        "--restart",
        action="store_true",
        help="record what the plugin adds to a start, and a restart",
    )
    options.add_argument("--first-token", action="store_true", help="also time the first token")
    options.add_argument("--max-model-len", type=int, help="a low one lets more engines fit")
    options.add_argument(
        "--lean", action="store_true", help="size engines for the cases, so that more fit"
    )
    options.add_argument(
        "--start-timeout", type=float, default=600, metavar="SECONDS", help="default: %(default)s"
    )
    Precision.add_kv_flag(options)
    Speculation.add_flags(options)
    Adapters.add_flags(options)
    Shapes.add_flags(options)
    args = options.parse_args()
    settings = [own_arguments(options, args, model) for model in args.models]
    with ExitStack() as stack:

        def remote(environment: dict[str, str]) -> Remote:
            return stack.enter_context(closing(Remote(environment)))

        def remotes_of(own: Namespace) -> tuple[Remote, Remote, Remote | None]:
            """The plugin's compile is cold. With --force it times nothing, and is not held."""
            scratch = stack.enter_context(tempfile.TemporaryDirectory())
            caches = {"MPK_CACHE_DIR": scratch, **own_cache(scratch)}
            plugin = remote(caches if own.force else caches | held_in(scratch))
            return remote({}), plugin, remote(caches) if own.restart else None

        pairs = []
        for own, (stock, plugin, restart) in [(own, remotes_of(own)) for own in settings]:
            comparison = Comparison(own.models[0], own)
            ours = Engine(comparison, MEGAKERNEL, plugin, restart)
            pairs.append([Engine(comparison, STOCK, stock), ours])
        bandwidth, free_bytes = measure_gpu()
        failed: list[str] = []
        for wave in waves(pairs, lambda engine: engine.comparison.engine_bytes, free_bytes):
            failed += run_wave(wave, bandwidth, args.start_timeout)
            failed += run_restarts(wave, args.start_timeout)
    if failed:
        sys.exit(f"These failed, as shown above: {', '.join(failed)}")


if __name__ == "__main__":
    main()
