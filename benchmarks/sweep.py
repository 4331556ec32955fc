"""Time default routing against stock, over batch sizes and contexts.

One engine runs at a time, so the cases may fill the GPU. Each runs once, so a figure includes the
trials that routing makes. Cases that do not fit the KV cache are left out.
"""

from contextlib import closing
from pathlib import Path

from cases import OUTPUT_TOKENS, parser
from remote import Remote

import vllm_mpk
from vllm_mpk.measure.case import Case

ROWS = (1, 8, 16, 32, 64, 128)
CONTEXTS = (32768, 8192, 2048, 128)  # a shorter prompt is then already in the prefix cache
GRID = " ".join(f"{rows}x{context}" for context in CONTEXTS for rows in ROWS)
GREEDY = {"temperature": 0}
# With the default, stock runs out of memory in a step of 128 prompts that hit the prefix cache.
HEADROOM = {"gpu_memory_utilization": 0.9}


def sweep(model: str, cases: list[Case], tokens: int) -> None:
    stock: dict[Case, float] = {}
    with closing(Remote({}, model, HEADROOM, None)) as arm:
        setup = arm("setup")
        for case in filter(lambda case: arm("holds", case), cases):
            stock[case] = arm("ms_per_token", case, GREEDY, tokens)
            print(f"{case} takes {stock[case]:.3f} ms per token on stock", flush=True)
    with closing(Remote({}, model, HEADROOM | vllm_mpk.engine_args(), None)) as arm:
        arm.started.result()
        print(f"\n{Path(model).name} on {setup}; ms per token over {tokens} tokens")
        print("| Batch x prompt | Stock | Plugin | Speed-up | Tokens from the megakernel |")
        print("|---" * 5 + "|")
        for case in filter(lambda case: arm("holds", case), stock):
            before = arm("status")["tokens"]
            ms = arm("ms_per_token", case, GREEDY, tokens)
            share = (arm("status")["tokens"] - before) / (case.rows * tokens)
            times = f"{stock[case]:.3f} | {ms:.3f} | {stock[case] / ms:.3f}"
            print(f"| {case} | {times} | {share:.0%} |", flush=True)
        print(f"mpk_status: {arm('status')}", flush=True)


def main() -> None:
    options = parser(__doc__, GRID)
    options.add_argument(
        "--tokens",
        type=int,
        choices=(128, 256, OUTPUT_TOKENS),
        default=OUTPUT_TOKENS,
        help="the fewer, the more the trials weigh; default: %(default)s",
    )
    args = options.parse_args()
    for model in args.models:
        sweep(model, args.cases, args.tokens)


if __name__ == "__main__":
    main()
