"""Time default routing against stock, over batch sizes and contexts.

One engine runs at a time, so the cases may fill the GPU. It runs each case once, so a figure
includes the trials that routing makes. Cases that do not fit the KV cache are left out.
"""

import statistics
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from harness.cases import OUTPUT_TOKENS, parser
from harness.remote import Remote

import vllm_mpk
from vllm_mpk.measure.case import Case

ROWS = (1, 8, 16, 32, 64, 128)
CONTEXTS = (32768, 8192, 2048, 128)  # a shorter prompt is then already in the prefix cache
GRID = " ".join(f"{rows}x{context}" for context in CONTEXTS for rows in ROWS)
GREEDY = {"temperature": 0}
# With the default, stock runs out of memory in a step of 128 prompts that hit the prefix cache.
HEADROOM = {"gpu_memory_utilization": 0.9}


class Timing(NamedTuple):
    ms: float
    megakernel_share: float


def time_engine(model: str, has_plugin: bool, cases: list[Case], tokens: int) -> dict[Case, Timing]:
    timings, options = {}, HEADROOM | (vllm_mpk.engine_args() if has_plugin else {})
    with closing(Remote({}, model, options, None)) as arm:

        def megakernel_tokens() -> int:
            return arm("status")["tokens"] if has_plugin else 0

        print(f"\n{'With the plugin' if has_plugin else 'Stock'}, on {arm('setup')}")
        for case in filter(lambda case: arm("holds", case), cases):
            before = megakernel_tokens()
            ms = arm("ms_per_token", case, GREEDY, tokens)
            timings[case] = Timing(ms, (megakernel_tokens() - before) / (case.rows * tokens))
            print(f"{case} takes {ms:.3f} ms per token", flush=True)
        if has_plugin:
            print(f"mpk_status: {arm('status')}", flush=True)
    return timings


def with_range(times: list[float]) -> str:
    median = f"{statistics.median(times):.3f}"
    return f"{median} ({min(times):.3f} to {max(times):.3f})" if times[1:] else median


def sweep(model: str, cases: list[Case], tokens: int, starts: int) -> None:
    """The arms take turns to go first, so that a card that drifts favours neither."""
    arms: tuple[list[dict[Case, Timing]], ...] = [], []  # stock, then the plugin; by start
    for start in range(starts):
        for has_plugin in (True, False) if start % 2 else (False, True):
            arms[has_plugin].append(timings := time_engine(model, has_plugin, cases, tokens))
            cases = list(timings)
    print(f"\n{Path(model).name}; ms per token over {tokens} tokens")
    print("| Batch x prompt | Stock | Plugin | Speed-up | Tokens from the megakernel |")
    print("|---" * 5 + "|")
    for case in cases:
        stock, plugin = ([timings[case].ms for timings in arm] for arm in arms)
        speed_up = statistics.median(stock) / statistics.median(plugin)
        share = statistics.mean(timings[case].megakernel_share for timings in arms[True])
        times = f"{with_range(stock)} | {with_range(plugin)} | {speed_up:.3f}"
        print(f"| {case} | {times} | {share:.0%} |", flush=True)


def main() -> None:
    options = parser(__doc__, GRID)
    options.add_argument(
        "--tokens",
        type=int,
        choices=(128, 256, OUTPUT_TOKENS),
        default=OUTPUT_TOKENS,
        help="the fewer, the more the trials weigh; default: %(default)s",
    )
    options.add_argument(
        "--starts",
        type=int,
        choices=range(1, 9),
        default=2,
        help="engines started for each arm; their range is the noise; default: %(default)s",
    )
    args = options.parse_args()
    for model in args.models:
        sweep(model, args.cases, args.tokens, args.starts)


if __name__ == "__main__":
    main()
