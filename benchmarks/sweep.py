"""Time the plugin's default settings against stock, over batch sizes and contexts.

One engine runs at a time, so the cases may fill the GPU. Cases that do not fit the KV cache are
left out.
"""

import statistics
from collections import Counter
from contextlib import closing
from typing import NamedTuple

from harness.cases import OUTPUT_TOKENS, parser
from harness.remote import Remote
from harness.tables import show
from results import counters_of, record

import vllm_mpk
from vllm_mpk.measure.case import Case

ROWS = (1, 8, 16, 32, 64, 128)
CONTEXTS = (32768, 8192, 2048, 128)  # In this order, a prompt is already in the prefix cache.
GRID = " ".join(f"{rows}x{context}" for context in CONTEXTS for rows in ROWS)
# With the default, stock runs out of memory in a step of 128 prompts that hit the prefix cache.
HEADROOM = {"gpu_memory_utilization": 0.9}


class Timing(NamedTuple):
    ms: float
    work: Counter[str]  # The megakernel's counters rose by this much.


def time_engine(model: str, has_plugin: bool, cases: list[Case], tokens: int) -> dict[Case, Timing]:
    timings, options = {}, HEADROOM | (vllm_mpk.engine_args() if has_plugin else {})
    with closing(Remote({}).start(model, options)) as arm:

        def counters() -> Counter[str]:
            return Counter(counters_of(arm("status")) if has_plugin else {})

        for case in filter(lambda case: arm("holds", case), cases):
            before = counters()
            ms = arm("ms_per_token", case, "greedy", tokens)
            timings[case] = Timing(ms, counters() - before)
            print(f"{'The plugin' if has_plugin else 'Stock'} takes {ms:.3f} ms at {case}")
    return timings


def sweep(model: str, cases: list[Case], tokens: int, starts: int) -> None:
    """The arms alternate in going first, so that a card that drifts favours neither."""
    engines: dict[bool, list[dict[Case, Timing]]] = {False: [], True: []}
    for start in range(starts):
        for has_plugin in (True, False) if start % 2 else (False, True):
            engines[has_plugin].append(timings := time_engine(model, has_plugin, cases, tokens))
            cases = list(timings)
    rows, counters = [], Counter[str]()
    for case in sorted(cases, key=lambda case: (case.longest, case.rows)):
        stock, plugin = ([timings[case].ms for timings in engines[x]] for x in (False, True))
        work = sum((timings[case].work for timings in engines[True]), Counter[str]())
        counters += work
        row = {
            "case": str(case),
            "stock_ms": statistics.median(stock),
            "megakernel_ms": statistics.median(plugin),
            "spread": max(max(times) / min(times) - 1 for times in (stock, plugin)),
            "megakernel_share": work["tokens"] / (starts * case.rows * tokens),
        }
        rows.append(row)
    show(record("sweep", model, rows, dict(counters)))


def main() -> None:
    options = parser(__doc__, GRID)
    options.add_argument(
        "--tokens",
        type=int,
        choices=(128, 256, OUTPUT_TOKENS),
        default=OUTPUT_TOKENS,
        help="for each request; default: %(default)s",
    )
    options.add_argument(
        "--starts",
        type=int,
        choices=range(1, 9),
        default=2,
        help="engines started for each arm; their spread is the noise; default: %(default)s",
    )
    args = options.parse_args()
    for model in args.models:
        sweep(model, args.cases, args.tokens, args.starts)


if __name__ == "__main__":
    main()
