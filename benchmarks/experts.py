"""Time a mixture of experts through vLLM, on stock and on the megakernel, beside the floor.

One engine runs at a time, so the weights may fill the GPU.
"""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch
from harness.cases import mean_kv_bytes, parser
from harness.remote import Remote, median_ms_per_token
from harness.routers import EVEN_ROUTING
from harness.tables import show
from results import Row, counters_of, record

import vllm_mpk
from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.measure.timing import bandwidth_bytes_per_ms
from vllm_mpk.measure.workload import random_model


@contextmanager
def evenly_routed(model: str, plugin: dict[str, Any], args: Namespace) -> Iterator[Remote]:
    options = {**EVEN_ROUTING, **plugin, "max_model_len": args.max_model_len}
    with closing(Remote({}, model, options, args.cases)) as arm:
        arm("call_worker", "spread_routing")
        yield arm


def measure(model: str, bandwidth: float, args: Namespace) -> None:
    rows: list[Row] = [{"case": str(case)} for case in args.cases]
    with evenly_routed(model, vllm_mpk.engine_args(force=True), args) as arm:
        graph = trace_causal_lm(random_model(model, "meta"))
        for case, row in zip(args.cases, rows, strict=True):
            before = arm("status")
            (row["megakernel_ms"],) = median_ms_per_token([arm], case, "greedy", args.repeats)
            status = arm("status")
            steps = (status["tokens"] - before["tokens"]) / case.rows
            experts = (status["experts"] - before["experts"]) / steps
            row["experts_per_layer"] = experts / len(graph.mixtures)
            step_bytes = graph.weight_bytes_with(experts) + mean_kv_bytes(graph, case)
            row["floor_ms"] = step_bytes / bandwidth
            print(row, flush=True)
    with evenly_routed(model, {}, args) as arm:
        backend = arm("call_worker", "moe_backend")
        for case, row in zip(args.cases, rows, strict=True):
            (row["stock_ms"],) = median_ms_per_token([arm], case, "greedy", args.repeats)
            print(row, flush=True)
    details = {"bandwidth_tb_s": bandwidth / 1e9, "moe_backend": backend}
    show(record("experts", model, rows, counters_of(status), **details))


def main() -> None:
    options = parser(__doc__, "1x39 8x39", repeats=True)
    options.add_argument("--max-model-len", type=int, help="a low one needs less memory")
    args = options.parse_args()
    bandwidth = bandwidth_bytes_per_ms()
    torch.cuda.empty_cache()
    for model in args.models:
        measure(model, bandwidth, args)


if __name__ == "__main__":
    main()
