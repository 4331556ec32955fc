"""Time decoding through vLLM, on stock and with the megakernel, beside the floor.

The engines start side by side and are timed in turn, so all of them must fit the GPU together.
"""

import statistics
import tempfile
from argparse import Namespace
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch
from harness.cases import OUTPUT_TOKENS, WARM_UP_TOKENS, parser
from harness.remote import Remote

import vllm_mpk
from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.ir.graph import Graph
from vllm_mpk.measure.case import Case
from vllm_mpk.measure.timing import bandwidth_bytes_per_ms
from vllm_mpk.measure.workload import random_model

SAMPLINGS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "chat": {"temperature": 0.7, "top_p": 0.8, "top_k": 20},
}


def mean_step_bytes(graph: Graph, case: Case) -> float:
    return graph.weight_bytes + sum(graph.kv_bytes(x + OUTPUT_TOKENS // 2) for x in case.contexts)


def compare(
    model: str, graph: Graph, arms: tuple[Remote, Remote], rate: float, args: Namespace
) -> None:
    print(f"\n{Path(model).name} on {arms[0]('setup')}; ms per token over {OUTPUT_TOKENS} tokens")
    print("| Batch x prompt | Sampling | Stock | Megakernel | Floor | Speed-up | Dynamic tasks |")
    print("|---" * 7 + "|")
    for case in args.cases:
        for name in args.samplings:
            before = arms[1]("status")["tasks"]["dynamic"]
            _, *runs = (
                [arm("ms_per_token", case, SAMPLINGS[name], tokens) for arm in arms]
                for tokens in [WARM_UP_TOKENS] + [OUTPUT_TOKENS] * args.repeats
            )
            stock, mpk = map(statistics.median, zip(*runs, strict=True))
            times = f"{stock:.3f} | {mpk:.3f} | {mean_step_bytes(graph, case) / rate:.3f}"
            dynamic = arms[1]("status")["tasks"]["dynamic"] - before
            print(f"| {case} | {name} | {times} | {stock / mpk:.2f} | {dynamic:,} |", flush=True)
    if args.first_token:
        stock, mpk = (arm("median_first_token_ms") for arm in arms)
        print(f"median ms to first token: {stock:.1f} on stock, {mpk:.1f} with the megakernel")
    print(f"mpk_status: {arms[1]('status')}", flush=True)


def main() -> None:
    options = parser(__doc__, "1x39")
    options.add_argument("--samplings", nargs="+", choices=SAMPLINGS, default=list(SAMPLINGS))
    options.add_argument("--force", action="store_true", help="as with --mpk-force")
    options.add_argument("--repeats", type=int, default=3, help="default: %(default)s")
    options.add_argument("--first-token", action="store_true", help="also time the first token")
    options.add_argument("--max-model-len", type=int, help="a low one lets more engines fit")
    args = options.parse_args()
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        # The compile is cold, and two engines of one model do not write the same cache files.
        own_caches = {"MPK_CACHE_DIR": scratch, "VLLM_CACHE_ROOT": scratch}
        rate = bandwidth_bytes_per_ms()
        torch.cuda.empty_cache()
        print(f"stream rate {rate / 1e9:.2f} TB/s")

        def start(environment: dict[str, str], model: str, options: dict[str, Any]) -> Remote:
            options = {**options, "max_model_len": args.max_model_len}
            return stack.enter_context(closing(Remote(environment, model, options, args.cases)))

        plugin = vllm_mpk.engine_args(force=args.force)
        pairs = {x: (start({}, x, {}), start(own_caches, x, plugin)) for x in args.models}
        graphs = {model: trace_causal_lm(random_model(model, "meta")) for model in args.models}
        for pair in pairs.values():
            for arm in pair:
                arm.started.result()
        for model, pair in pairs.items():
            compare(model, graphs[model], pair, rate, args)


if __name__ == "__main__":
    main()
