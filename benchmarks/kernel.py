"""Time the megakernel alone, beside the floor that memory bandwidth sets. It needs no vLLM."""

import os
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from harness.cases import parser

from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.measure.case import Case
from vllm_mpk.measure.timing import bandwidth_bytes_per_ms, median_ms
from vllm_mpk.measure.workload import random_context, random_model
from vllm_mpk.runtime.decoder import Decoder


def measure(name: str, cases: list[Case], rate: float) -> None:
    model = random_model(name, "cuda")
    torch.cuda.empty_cache()
    free, started = torch.cuda.mem_get_info()[0], time.monotonic()
    with tempfile.TemporaryDirectory() as os.environ["MPK_CACHE_DIR"]:
        decoder = Decoder(trace_causal_lm(model))
    seconds, memory = time.monotonic() - started, free - torch.cuda.mem_get_info()[0]
    weights = decoder.graph.weight_bytes

    print(f"\n{Path(name).name} on {torch.cuda.get_device_name()}")
    print(f"weights {weights / 1e9:.2f} GB, stream rate {rate / 1e9:.2f} TB/s")
    print(f"cold compile {seconds:.1f} s, extra GPU memory {memory / 1e6:.0f} MB")
    print("| Batch x context | Kernel, ms | Floor, ms | Of the floor's speed |\n|---|---|---|---|")
    for case in cases:
        caches, inputs, kv_bytes = random_context(decoder.graph, case)
        decoder.bind(caches, inputs)
        step = partial(decoder.step, case.rows, case.longest)
        before = decoder.experts_read()
        if not step().logits.isfinite().all():
            raise RuntimeError("the kernel's logits are not finite")
        read = decoder.graph.weight_bytes_with(decoder.experts_read() - before) + kv_bytes
        kernel, floor = median_ms(step), read / rate
        print(f"| {case} | {kernel:.3f} | {floor:.3f} | {floor / kernel:.0%} |")


def main() -> None:
    args = parser(__doc__, "1x295 8x295 16x295 1x8192 8x4096").parse_args()
    rate = bandwidth_bytes_per_ms()
    for name in args.models:
        measure(name, args.cases, rate)


if __name__ == "__main__":
    main()
