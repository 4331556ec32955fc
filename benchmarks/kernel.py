"""Time the megakernel alone, beside the floor that memory bandwidth sets. It needs no vLLM."""

import gc
import os
import tempfile
import time
from argparse import Namespace
from dataclasses import replace
from functools import partial

import torch
from harness.cases import parser, variant_of
from harness.tables import show
from results import Row, record

from vllm_mpk import _C
from vllm_mpk.compiler.passes.widening import WIDE_FROM
from vllm_mpk.measure.case import Case
from vllm_mpk.measure.precision import Precision
from vllm_mpk.measure.timing import bandwidth_bytes_per_ms, median_ms
from vllm_mpk.measure.workload import random_context, random_graph
from vllm_mpk.runtime.decoder import Decoder


def time_case(decoder: Decoder, case: Case, bandwidth: float) -> Row:
    context = random_context(decoder.graph, case)
    context.bind(decoder)
    step = partial(decoder.step, case.rows * decoder.graph.max_queries, case.longest, case.rows)
    before = decoder.experts_read()
    if not step().logits.isfinite().all():
        raise RuntimeError("the kernel's logits are not finite")
    weight_bytes = decoder.graph.weight_bytes_with(decoder.experts_read() - before)
    step_bytes = weight_bytes + context.kv_bytes + context.state_bytes
    return {"case": str(case), "megakernel_ms": median_ms(step), "floor_ms": step_bytes / bandwidth}


def measure(name: str, args: Namespace, bandwidth: float) -> None:
    precision, drafts, cases = Precision.of(args), args.drafts, args.cases
    graph = replace(random_graph(name, "cuda", precision), max_queries=drafts + 1)
    rows_a_step = max(case.rows for case in cases) * (drafts + 1)
    graph = replace(graph, takes_wide_steps=rows_a_step >= WIDE_FROM)
    allocated, started = torch.cuda.memory_allocated(), time.monotonic()
    with tempfile.TemporaryDirectory() as empty:
        if not args.cached:
            os.environ["MPK_CACHE_DIR"] = empty
        decoder = Decoder(graph)
    program = decoder.executors[0].program
    details: Row = {
        "target": program.target.name,
        "sms": program.count("sms"),
        "bandwidth_tb_s": bandwidth / 1e9,
        **({} if args.cached else {"compile_seconds": time.monotonic() - started}),
        "weights_gb": decoder.graph.weight_bytes / 1e9,
        "workspace_mb": (torch.cuda.memory_allocated() - allocated) / 1e6,
    }
    rows = []
    for case in cases:
        rows.append(time_case(decoder, case, bandwidth))
        print(rows[-1], flush=True)
    counters = {"tasks": sum(decoder.tasks_run().values())}
    variants = {
        variant_of(graph, precision.quantization): True,
        "packed": precision.pack_weights,
        "copied": precision.copy_weights,
        f"verifying {drafts} drafts": drafts > 0,
    }
    variant = ", ".join(name for name, applies in variants.items() if name and applies)
    show(record("kernel", name, rows, counters, variant, **details))


def main() -> None:
    options = parser(__doc__, "1x295 8x295 16x295 32x295 1x8192 8x4096")
    Precision.add_flags(options)
    options.add_argument("--drafts", type=int, default=0, help="verify so many for each request")
    options.add_argument("--cached", action="store_true", help="use the cache of kernels")
    args = options.parse_args()
    if max(case.rows for case in args.cases) * (args.drafts + 1) > _C.MAX_WIDE_ROWS:
        options.error(f"a step holds {_C.MAX_WIDE_ROWS} tokens; choose --cases with fewer requests")
    bandwidth = bandwidth_bytes_per_ms()
    for name in args.models:
        gc.collect()  # The last model's weights and this one's may not fit together.
        torch.cuda.empty_cache()
        measure(name, args, bandwidth)


if __name__ == "__main__":
    main()
