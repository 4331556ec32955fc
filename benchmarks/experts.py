"""Time a mixture of experts through vLLM, on stock and on the megakernel, beside the floor.

One engine runs at a time, so the weights may fill the GPU.
"""

import statistics
from argparse import Namespace
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import torch
from harness.cases import OUTPUT_TOKENS, WARM_UP_TOKENS, parser
from harness.remote import Remote

import vllm_mpk
from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.measure.case import Case
from vllm_mpk.measure.timing import bandwidth_bytes_per_ms
from vllm_mpk.measure.workload import random_model

GREEDY = {"temperature": 0}


class Timing(NamedTuple):
    ms: float
    experts: float  # that the megakernel read in a step, over all layers


def time_engine(model: str, plugin: dict[str, Any], args: Namespace) -> dict[Case, Timing]:
    options = {
        "worker_extension_cls": "harness.routers.EvenRouting",
        "max_model_len": args.max_model_len,
    }
    timings = {}
    with closing(Remote({}, model, options | plugin, args.cases)) as arm:
        backend = arm("call_worker", "spread_routing")
        print(f"\n{'Megakernel' if plugin else 'Stock'}, on {arm('setup')}; MoE back end {backend}")
        for case in args.cases:
            arm("ms_per_token", case, GREEDY, WARM_UP_TOKENS)
            before = plugin and arm("status")
            times = [arm("ms_per_token", case, GREEDY, OUTPUT_TOKENS) for _ in range(args.repeats)]
            experts = 0.0
            if after := plugin and arm("status"):
                read, tokens = (after[key] - before[key] for key in ("experts", "tokens"))
                experts = read / tokens * case.rows
            timings[case] = Timing(statistics.median(times), experts)
            print(f"{case} takes {', '.join(f'{ms:.3f}' for ms in times)} ms per token", flush=True)
        if plugin:
            print(f"mpk_status: {arm('status')}", flush=True)
    return timings


def main() -> None:
    options = parser(__doc__, "1x39 8x39")
    options.add_argument("--repeats", type=int, default=3, help="default: %(default)s")
    options.add_argument("--max-model-len", type=int, help="a low one needs less memory")
    args = options.parse_args()
    rate = bandwidth_bytes_per_ms()
    torch.cuda.empty_cache()
    for model in args.models:
        ours, stock = (time_engine(model, x, args) for x in (vllm_mpk.engine_args(force=True), {}))
        graph = trace_causal_lm(random_model(model, "meta"))
        print(f"\n{Path(model).name}; ms per token; stream rate {rate / 1e9:.2f} TB/s")
        print("| Batch x prompt | Experts a layer | Stock | Megakernel | Floor | Speed-up |")
        print("|---" * 6 + "|")
        for case, (ms, experts) in ours.items():
            kv_bytes = sum(graph.kv_bytes(x + OUTPUT_TOKENS // 2) for x in case.contexts)
            floor = (graph.weight_bytes_with(experts) + kv_bytes) / rate
            times = f"{stock[case].ms:.3f} | {ms:.3f} | {floor:.3f} | {stock[case].ms / ms:.2f}"
            print(f"| {case} | {experts / len(graph.mixtures):.1f} | {times} |", flush=True)


if __name__ == "__main__":
    main()
