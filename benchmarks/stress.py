"""Repeat a two-layer model's steps with changing batches, warps that sleep at random, and counters
that wrap around. Every result must have the bits that the ordinary kernel gave, on every rank."""

import argparse
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness.side_by_side import SideBySide, share_the_gpu
from harness.tables import show
from results import record
from transformers import AutoConfig, AutoModelForCausalLM

from vllm_mpk import _C
from vllm_mpk.ir.formats import FP8_BLOCKS, FP8_ROWS, WeightFormat
from vllm_mpk.ir.fp4 import NVFP4
from vllm_mpk.ir.int4 import Int4, Machete
from vllm_mpk.measure.case import Case
from vllm_mpk.measure.quantizing import quantize
from vllm_mpk.measure.workload import random_context, traced
from vllm_mpk.ops.sampling import Sampling
from vllm_mpk.runtime.build import Cubin, KernelKind, compile_to_fit, kernel_source, row_limits
from vllm_mpk.runtime.cuda import CudaExecutor
from vllm_mpk.runtime.decoder import Decoder
from vllm_mpk.runtime.executor import Executor
from vllm_mpk.runtime.packing import PackedWeights

SHAPES = Path(__file__).parent / "models/qwen3-0.6b"
STATE_SHAPES = SHAPES.with_name("qwen3.5-9b")
# It is ragged, so attention is dispatched dynamically. Each last block has room for a burst.
CONTEXTS = [64 * (row * 7 % (11 if row < 32 else 19)) + 2 + row % 32 for row in range(128)]
BURSTS = (1, 4, 16)
ITERATIONS_TO_WRAP = 1000
LATE_CYCLES = 400_000  # This is a few steps' time.
REPORT_EVERY_STEPS = 50_000
RECORD_FROM_STEPS = 100_000  # A shorter run is a smoke test, and must not replace a long one.
# Each MPK_JITTER gets this share of the launches. Rare delays leave a few warps far behind.
# Frequent ones shuffle every dependency, but make a step several times as long.
JITTERS = {12: 0.95, 4: 0.05}
# Each kind of ring stage is here, since `--narrow` packs the other weights.
NARROW: dict[str, WeightFormat] = {"o_proj": NVFP4, "down_proj": Int4.of(32, has_zeros=True)}
NARROW |= dict.fromkeys(("gate_proj", "up_proj"), Machete.of(128, has_zeros=True))


compile_once = cache(compile_to_fit)  # The ranks share their kernels.


def delayed(executor: Executor, jitter: int, device: torch.device) -> CudaExecutor:
    program, define = executor.program, f"#define MPK_JITTER {jitter}\n"
    limits = row_limits(program)
    sources = (define + kernel_source(program, rows) for rows in limits)
    with ThreadPoolExecutor() as threads:
        codes = threads.map(partial(compile_once, target=program.target), sources)
        compiled = zip(map(KernelKind, limits), codes, strict=True)
    cubins = {rows: Cubin(code, False) for rows, (code, _) in compiled}
    result, iterations = CudaExecutor(program, cubins, device), 2**32 - ITERATIONS_TO_WRAP
    counts = np.bincount(program.sections.signals)[: program.count("counted_events")]
    counters = np.repeat(counts * iterations % 2**32, _C.COUNTER_STRIDE)
    for name, values in (
        ("counters", counters),
        ("epochs", np.full(program.count("sms"), iterations)),
    ):
        result.memory[name].copy_(torch.from_numpy(values.astype(np.uint32).view(np.uint8)))
    if result.shared:
        result.arrivals.view(torch.int32).fill_(-ITERATIONS_TO_WRAP)
    return result


def run(decoder: Decoder, index: int, rows: int, iterations: int, late: int = -1) -> torch.Tensor:
    """Return the last iteration's logits, which depend on every token before."""
    if decoder.graph.rank.index == late:
        torch.cuda._sleep(LATE_CYCLES)
    samplings = [
        Sampling(iterations, temperature=row % 2, top_k=row % 3 * 20, seed=row)
        for row in range(rows)
    ]
    return decoder.executors[index].burst(samplings).last.logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10**6)
    parser.add_argument("--no-delays", action="store_true", help="for compute-sanitizer")
    parser.add_argument("--ranks", type=int, default=1, help="side by side, each late at times")
    parser.add_argument("--wide", action="store_true", help="the programs for up to 128 rows")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--fp8", action="store_true", help="FP8 weights and KV, on one rank")
    formats.add_argument("--narrow", action="store_true", help="4-bit and packed, on one rank")
    formats.add_argument("--state", action="store_true", help="gated delta nets, on one rank")
    args, draw = parser.parse_args(), random.Random(0)
    if (args.fp8 or args.narrow or args.state) and args.ranks > 1:
        parser.error("--fp8, --narrow and --state take one rank")
    if args.wide and (args.narrow or args.state or args.ranks > 1):
        parser.error("--wide takes one rank, with plain or FP8 weights")
    if args.ranks > 1:
        share_the_gpu()
    ids = {"bos_token_id": 1, "eos_token_id": 2}
    shapes = STATE_SHAPES if args.state else SHAPES
    config = AutoConfig.from_pretrained(shapes).get_text_config()
    kinds = ["linear_attention" if args.state else "full_attention", "full_attention"]
    config.update({"num_hidden_layers": 2, "layer_types": kinds, "vocab_size": 4096, **ids})
    config.update({"hidden_size": 1024, "intermediate_size": 3072})  # These are Qwen3-0.6B's.
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if args.fp8:
        quantize(model, lambda path: FP8_BLOCKS if "mlp" in path else FP8_ROWS)
    if args.narrow:
        quantize(model, lambda path: NARROW.get(path.split(".")[-2]))
    graph = traced(model, "fp8" if args.fp8 else "auto")
    if args.narrow:
        graph = PackedWeights().pack(graph)
    ranks = SideBySide(model, args.ranks, whole=replace(graph, takes_wide_steps=args.wide))
    most_rows = ranks.decoders[0].max_rows
    if args.wide:
        del ranks.decoders[0].executors[:2]
    context = random_context(graph, Case(tuple((1, x) for x in CONTEXTS[:most_rows])))
    bind = partial(ranks.bind, context.caches, context.inputs, states=context.states)
    bind()
    torch.cuda._sleep(1)  # Loading this kernel later would wait for ranks that wait for it.

    def run_all(**options: Any) -> torch.Tensor:
        context.reset()
        return torch.stack(ranks.together(partial(run, **options)))

    expected = {
        (which, iterations): run_all(index=which, rows=most_rows, iterations=iterations)[0]
        for which in (0, 1)
        for iterations in BURSTS
    }
    if not args.no_delays:
        for decoder in ranks.decoders:
            usual = decoder.executors
            decoder.executors = [delayed(x, each, model.device) for each in JITTERS for x in usual]
        ranks.connect()
        bind()

    steps, started = 0, time.monotonic()
    wrong = torch.zeros((), dtype=torch.int64, device=model.device)
    while steps < args.steps:
        (which, iterations), rows = draw.choice([*expected]), draw.randint(1, most_rows)
        (form,) = (0,) if args.no_delays else draw.choices((0, 2), [*JITTERS.values()])
        late = draw.randrange(2 * args.ranks) if args.ranks > 1 else -1
        logits = run_all(index=form + which, rows=rows, iterations=iterations, late=late)
        wrong += (logits != expected[which, iterations][:rows]).any()
        steps += iterations
        if steps % REPORT_EVERY_STEPS < iterations:
            print(f"{steps:,} steps, {int(wrong):,} launches with other logits", flush=True)
    if wrong:
        sys.exit(f"{int(wrong):,} launches gave other logits.")
    seconds, tasks = time.monotonic() - started, ranks.decoders[0].tasks_run()
    print(f"At least {args.steps:,} steps, all bit-identical, in {seconds:.0f} s. Tasks: {tasks}")
    if steps >= RECORD_FROM_STEPS and not args.no_delays:
        row = {"ranks": args.ranks, "steps": steps, "wrong_launches": int(wrong)}
        counters = {f"{kind} tasks": count for kind, count in tasks.items() if count}
        variant = "FP8" if args.fp8 else "4-bit and packed" if args.narrow else f"tp={args.ranks}"
        variant = "recurrent state" if args.state else variant
        variant += ", wide" * args.wide
        show(record("stress", str(shapes), [row], counters, variant=variant))


if __name__ == "__main__":
    main()
