"""Time the megakernel alone, beside the floor that memory bandwidth sets. It needs no vLLM."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cases import Case, parser
from transformers import AutoConfig, AutoModelForCausalLM

from vllm_mpk.frontend.graph import Attend, Graph, Project
from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.runtime.build import compile_kernel
from vllm_mpk.runtime.decoder import Decoder, LayerCache
from vllm_mpk.runtime.driver import Kernel
from vllm_mpk.runtime.executor import StepInputs

BLOCK_SIZE = 64


def median_ms(launch: Callable[[], Any], repeats: int = 50) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for _ in range(5):
        launch()
    for event in events:
        launch()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))


def stream_bytes_per_ms() -> float:
    memory = torch.randn(2**31, device="cuda")
    cubin, _ = compile_kernel(Path(__file__).with_name("stream.cu").read_text())
    span = np.array([memory.data_ptr(), memory.nbytes], np.uint64)
    kernel = Kernel(cubin, "stream", span, memory.device)
    sms = torch.cuda.get_device_properties().multi_processor_count
    return memory.nbytes / median_ms(lambda: kernel.launch(sms, 1))


def load(name: str) -> Any:
    with torch.device("cuda"):
        config = AutoConfig.from_pretrained(name)
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def weight_bytes(graph: Graph) -> int:
    projections = [node for node in graph.nodes if isinstance(node, Project)]
    return sum(node.width * node.input.size for node in projections) * graph.dtype.itemsize


def bind(decoder: Decoder, case: Case) -> int:
    """Give every row a random context in scattered blocks. Returns the KV bytes of a step."""
    blocks = -(-case.context // BLOCK_SIZE)
    table = torch.randperm(case.batch * blocks, device="cuda").view(case.batch, blocks)
    last = torch.full((case.batch,), case.context - 1, device="cuda")
    slots = table[:, -1] * BLOCK_SIZE + last % BLOCK_SIZE
    tokens = torch.arange(case.batch, dtype=torch.int32, device="cuda")
    layers = [node for node in decoder.graph.nodes if isinstance(node, Attend)]
    caches = {}
    for layer in layers:
        shape = (table.numel(), BLOCK_SIZE, layer.key.size // layer.head_size, 2 * layer.head_size)
        cache = torch.randn(shape, dtype=torch.bfloat16, device="cuda").transpose(1, 2)
        caches[layer.layer] = LayerCache(*cache.chunk(2, -1))
    decoder.bind(caches, StepInputs(tokens, last, last.int() + 1, slots, table.int()))
    position_bytes = sum(2 * layer.key.size for layer in layers) * torch.bfloat16.itemsize
    return case.batch * case.context * position_bytes


def measure(name: str, cases: list[Case], rate: float) -> None:
    model = load(name)
    torch.cuda.empty_cache()
    free, started = torch.cuda.mem_get_info()[0], time.monotonic()
    with tempfile.TemporaryDirectory() as os.environ["MPK_CACHE_DIR"]:
        decoder = Decoder(trace_causal_lm(model))
    seconds, memory = time.monotonic() - started, free - torch.cuda.mem_get_info()[0]
    weights = weight_bytes(decoder.graph)

    print(f"\n{Path(name).name} on {torch.cuda.get_device_name()}")
    print(f"weights {weights / 1e9:.2f} GB, stream rate {rate / 1e9:.2f} TB/s")
    print(f"cold compile {seconds:.1f} s, extra GPU memory {memory / 1e6:.0f} MB")
    print("| Batch x context | Kernel, ms | Floor, ms | Of the floor's speed |\n|---|---|---|---|")
    for case in cases:
        floor = (weights + bind(decoder, case)) / rate
        if not decoder.step(*case).logits.isfinite().all():
            raise RuntimeError("the kernel's logits are not finite")
        step = median_ms(lambda case=case: decoder.step(*case))  # type: ignore[misc]
        print(f"| {case} | {step:.3f} | {floor:.3f} | {floor / step:.0%} |")


def main() -> None:
    args = parser(__doc__, "1x295 8x295 16x295 1x8192 8x4096").parse_args()
    rate = stream_bytes_per_ms()
    for name in args.models:
        measure(name, args.cases, rate)


if __name__ == "__main__":
    main()
