"""Time decoding through vLLM, on stock and with the megakernel.

The engines start side by side and are timed in turn, so all of them must fit the GPU together.
"""

import multiprocessing
import os
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from cases import OUTPUT_TOKENS, parser

import vllm_mpk
from vllm_mpk.measure.case import Case

REPEATS = 3
SAMPLINGS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "chat": {"temperature": 0.7, "top_p": 0.8, "top_k": 20},
}
_arm: Any = None  # in an arm's own process


def _start(
    model: str, cases: list[Case], options: dict[str, Any], environment: dict[str, str]
) -> None:
    global _arm
    os.environ.update(environment, VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    from arm import Arm

    _arm = Arm(model, cases, options)


def _call(method: str, *args: Any) -> Any:
    return getattr(_arm, method)(*args)


class Remote:
    """An `Arm` in a process of its own. It starts in the background."""

    def __init__(self, stack: ExitStack, *arguments: Any) -> None:
        spawn = multiprocessing.get_context("spawn")
        self._process = ProcessPoolExecutor(1, spawn)
        self.started = self._process.submit(_start, *arguments)
        stack.callback(self._process.shutdown, wait=False)
        stack.callback(self._process.submit, _call, "close")

    def __call__(self, method: str, *args: Any) -> Any:
        return self._process.submit(_call, method, *args).result()


def row(label: str, stock: float, mpk: float) -> None:
    print(f"| {label} | {stock:.3f} | {mpk:.3f} | {stock / mpk:.2f} |", flush=True)


def compare(
    model: str, cases: list[Case], samplings: list[str], arms: tuple[Remote, Remote]
) -> None:
    print(f"\n{Path(model).name} on {arms[0]('setup')}; ms per token over {OUTPUT_TOKENS} tokens")
    print("| Batch x prompt | Stock | Megakernel | Speed-up |\n|---|---|---|---|")
    for case in cases:
        for name in samplings:
            warm_up_then_timed = [32] + [OUTPUT_TOKENS] * REPEATS
            _, *runs = (
                [arm("ms_per_token", case, SAMPLINGS[name], tokens) for arm in arms]
                for tokens in warm_up_then_timed
            )
            row(f"{case}, {name}", *map(statistics.median, zip(*runs, strict=True)))
    row("Median ms to first token", *(arm("median_first_token_ms") for arm in arms))
    print(f"mpk_status: {arms[1]('status')}", flush=True)


def main() -> None:
    options = parser(__doc__, "1x39")
    options.add_argument("--samplings", nargs="+", choices=SAMPLINGS, default=list(SAMPLINGS))
    options.add_argument("--force", action="store_true", help="as with --mpk-force")
    args = options.parse_args()
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        # The compile is cold, and two engines of one model do not write the same cache files.
        own_caches = {"MPK_CACHE_DIR": scratch, "VLLM_CACHE_ROOT": scratch}
        pairs = {
            model: (
                Remote(stack, model, args.cases, {}, {}),
                Remote(
                    stack, model, args.cases, vllm_mpk.engine_args(force=args.force), own_caches
                ),
            )
            for model in args.models
        }
        for pair in pairs.values():
            for arm in pair:
                arm.started.result()
        for model, pair in pairs.items():
            compare(model, args.cases, args.samplings, pair)


if __name__ == "__main__":
    main()
