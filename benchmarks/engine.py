"""Time decoding through vLLM, on stock and with the megakernel, beside the floor.

The engines start side by side and are timed alternately, so all of them must fit the GPU together.
"""

import tempfile
from argparse import Namespace
from contextlib import ExitStack, closing
from typing import Any

import torch
from harness.cases import SAMPLINGS, mean_kv_bytes, parser
from harness.remote import Remote, median_ms_per_token
from harness.tables import show
from results import counters_of, record

import vllm_mpk
from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.ir.graph import Graph
from vllm_mpk.measure.timing import bandwidth_bytes_per_ms
from vllm_mpk.measure.workload import random_model

Arms = tuple[Remote, Remote]  # Stock comes first.


def time_decode(model: str, graph: Graph, arms: Arms, bandwidth: float, args: Namespace) -> None:
    rows = []
    for case in args.cases:
        floor = (graph.weight_bytes + mean_kv_bytes(graph, case)) / bandwidth
        for sampling in args.samplings:
            stock, megakernel = median_ms_per_token(arms, case, sampling, args.repeats)
            times = {"stock_ms": stock, "megakernel_ms": megakernel, "floor_ms": floor}
            rows.append({"case": str(case), "sampling": sampling, **times})
            print(rows[-1], flush=True)
    status = arms[1]("status")
    print(f"mpk_status: {status}", flush=True)
    details = {
        "bandwidth_tb_s": bandwidth / 1e9,
        "usual_burst": max(status["bursts"], key=status["bursts"].get, default=None),
        "tokens_on_stock": sum(status["fallbacks"].values()),
        "startup_error": max(status["program"]["self_check"].values()),
    }
    counters = counters_of(status)
    if dynamic_tasks := status["tasks"]["dynamic"]:
        counters["dynamic tasks"] = dynamic_tasks
    show(record("engine", model, rows, counters, **details))


def time_first_token(model: str, arms: Arms) -> None:
    stock, megakernel = (arm("median_first_token_ms") for arm in arms)
    rows = [{"stock_ms": stock, "megakernel_ms": megakernel}]
    show(record("first_token", model, rows, counters_of(arms[1]("status"))))


def main() -> None:
    options = parser(__doc__, "1x39", repeats=True)
    options.add_argument("--samplings", nargs="+", choices=SAMPLINGS, default=list(SAMPLINGS))
    options.add_argument("--force", action="store_true", help="as with --mpk-force")
    options.add_argument("--first-token", action="store_true", help="also time the first token")
    options.add_argument("--max-model-len", type=int, help="a low one lets more engines fit")
    args = options.parse_args()
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        # The compile is cold, and two engines of one model do not write the same cache files.
        own_caches = {"MPK_CACHE_DIR": scratch, "VLLM_CACHE_ROOT": scratch}
        bandwidth = bandwidth_bytes_per_ms()
        torch.cuda.empty_cache()

        def start(environment: dict[str, str], model: str, options: dict[str, Any]) -> Remote:
            options = {**options, "max_model_len": args.max_model_len}
            return stack.enter_context(closing(Remote(environment, model, options, args.cases)))

        plugin = vllm_mpk.engine_args(force=args.force)
        pairs = {x: (start({}, x, {}), start(own_caches, x, plugin)) for x in args.models}
        graphs = {model: trace_causal_lm(random_model(model, "meta")) for model in args.models}
        for pair in pairs.values():  # An engine that is still starting would disturb a timing.
            for arm in pair:
                arm.started.result()
        for model, pair in pairs.items():
            time_decode(model, graphs[model], pair, bandwidth, args)
            if args.first_token:
                time_first_token(model, pair)


if __name__ == "__main__":
    main()
