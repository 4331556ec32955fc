"""Time decoding through vLLM, on stock and with the megakernel, beside the floor.

As many engines as fit the GPU start side by side. They are timed in turn, and then the next ones
start. A model may have options of its own, in quotes with it: "qwen3-8b --kv-cache-dtype fp8".
"""

import copy
import shlex
import sys
import tempfile
import time
import traceback
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from typing import NamedTuple

import torch
from harness.adapters import Adapters
from harness.cases import SAMPLINGS, parser
from harness.comparison import ARMS, MEGAKERNEL, Comparison
from harness.remote import Remote
from harness.speculation import Speculation

from vllm_mpk.measure.precision import Precision
from vllm_mpk.measure.timing import bandwidth_bytes_per_ms

Arms = dict[str, Remote]


class Turn(NamedTuple):
    """These arms of a comparison are timed together."""

    comparison: Comparison
    arms: Arms

    @property
    def bytes(self) -> float:
        return len(self.arms) * self.comparison.engine_bytes


def waves(pairs: Sequence[Turn], free_bytes: float) -> list[list[Turn]]:
    """Put each pair in the first wave that has room. A pair that fits none is split."""
    result: list[list[Turn]] = []
    for pair in pairs:
        alone = [Turn(pair.comparison, {name: arm}) for name, arm in pair.arms.items()]
        for turn in [pair] if pair.bytes <= free_bytes else alone:
            fitting = (x for x in result if sum(y.bytes for y in (*x, turn)) <= free_bytes)
            if (wave := next(fitting, None)) is None:
                result.append(wave := [])
            wave.append(turn)
    return result


def run_wave(wave: list[Turn], bandwidth: float, start_seconds: float) -> Iterator[str]:
    """Yield the models that failed. The others are still timed and recorded."""
    started = time.monotonic()
    engines = [
        arm.start(comparison.model, comparison.options(name))
        for comparison, arms in wave
        for name, arm in arms.items()
    ]
    # An engine that is still starting would disturb a timing.
    _, late = wait([arm.started for arm in engines], start_seconds)
    close([arm for arm in engines if arm.started in late])
    print(f"{len(engines)} engines took {time.monotonic() - started:.0f} s to start", flush=True)
    for comparison, arms in wave:
        try:
            if any(arm.started in late for arm in arms.values()):
                raise TimeoutError(f"an engine did not start in {start_seconds} s")
            comparison.time(arms, bandwidth)
        except Exception:
            traceback.print_exc()
            yield comparison.model
    close(engines)


def close(engines: list[Remote]) -> None:
    with ThreadPoolExecutor() as threads:
        list(threads.map(Remote.close, engines))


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
    options.add_argument("--samplings", nargs="+", choices=SAMPLINGS, default=list(SAMPLINGS))
    options.add_argument("--force", action="store_true", help="as with --mpk-force")
    options.add_argument("--mpk-pack-weights", action="store_true", help="as in vllm serve")
    options.add_argument(
        "--no-mpk-penalties", dest="penalties", action="store_false", help="halves the builds"
    )
    options.add_argument("--mpk-wide", action="store_true", help="as in vllm serve")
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
    args = options.parse_args()
    settings = [own_arguments(options, args, model) for model in args.models]
    with ExitStack() as stack:

        def remote(arm: str) -> Remote:
            # The compile is cold, and two engines of one model do not write the same cache files.
            scratch = stack.enter_context(tempfile.TemporaryDirectory())
            own_caches = {"MPK_CACHE_DIR": scratch, "VLLM_CACHE_ROOT": scratch}
            return stack.enter_context(closing(Remote(own_caches if arm == MEGAKERNEL else {})))

        remotes = [{arm: remote(arm) for arm in ARMS} for _ in settings]
        comparisons = [Comparison(own.models[0], own) for own in settings]
        bandwidth, free_bytes = measure_gpu()
        failed: list[str] = []
        for wave in waves([*map(Turn, comparisons, remotes)], free_bytes):
            failed += run_wave(wave, bandwidth, args.start_timeout)
    if failed:
        sys.exit(f"These failed, as shown above: {', '.join(failed)}")


if __name__ == "__main__":
    main()
