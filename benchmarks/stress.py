"""Repeats a two-layer model's steps with changing batches, warps that sleep at random, and counters
that wrap around. Every result must have the bits that the ordinary kernel gave."""

import argparse
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from vllm_mpk import _C
from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.measure.case import Case
from vllm_mpk.measure.workload import random_context
from vllm_mpk.ops.sampling import Sampling
from vllm_mpk.runtime.build import ROW_LIMITS, Cubin, compile_kernel, kernel_source
from vllm_mpk.runtime.cuda import CudaExecutor
from vllm_mpk.runtime.decoder import Decoder
from vllm_mpk.runtime.executor import Executor

SHAPES = Path(__file__).parent / "models/qwen3-0.6b"
# Ragged, so that attention is dispatched dynamically. Each has room for a burst in its last block.
CASE = Case(tuple((1, 64 * (row * 7 % 11) + 1 + row) for row in range(1, _C.MAX_ROWS + 1)))
BURSTS = (1, 4, 16)
TURNS_TO_WRAP = 1000
REPORT_EVERY = 50_000  # steps
# Each MPK_JITTER's share of the launches. Rare delays leave a few warps far behind all others.
# Frequent ones shuffle every hand-over, but make a step several times as long.
JITTERS = {12: 0.95, 4: 0.05}


def delayed(executor: Executor, jitter: int, device: torch.device) -> CudaExecutor:
    program, define = executor.program, f"#define MPK_JITTER {jitter}\n"
    sources = (define + kernel_source(program, rows) for rows in ROW_LIMITS)
    with ThreadPoolExecutor() as threads:
        compiled = zip(ROW_LIMITS, threads.map(compile_kernel, sources), strict=True)
    cubins = {rows: Cubin(code, False) for rows, (code, _) in compiled}
    result, turns = CudaExecutor(program, cubins, device), 2**32 - TURNS_TO_WRAP
    counts = np.bincount(program.sections.signals)[: program.count("counted_events")]
    counters = np.repeat(counts * turns % 2**32, _C.COUNTER_STRIDE)
    for name, values in (("counters", counters), ("epochs", np.full(program.count("sms"), turns))):
        result.memory[name].copy_(torch.from_numpy(values.astype(np.uint32).view(np.uint8)))
    return result


def run(executor: Executor, rows: int, turns: int) -> torch.Tensor:
    """The last turn's logits, which depend on every token before."""
    samplings = [
        Sampling(turns, temperature=row % 2, top_k=row % 3 * 20, seed=row) for row in range(rows)
    ]
    return executor.burst(samplings).last.logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10**6)
    parser.add_argument("--no-delays", action="store_true", help="for compute-sanitizer")
    args, draw = parser.parse_args(), random.Random(0)
    ids = {"bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.from_pretrained(SHAPES, num_hidden_layers=2, vocab_size=4096, **ids)
    with torch.device("cuda"):
        graph = trace_causal_lm(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16))
    decoder, (caches, inputs, _) = Decoder(graph), random_context(graph, CASE)
    decoder.bind(caches, inputs)
    expected = {
        (which, turns): run(executor, _C.MAX_ROWS, turns).clone()
        for which, executor in enumerate(decoder.executors)
        for turns in BURSTS
    }
    forms = [
        [x if args.no_delays else delayed(x, jitter, graph.device) for x in decoder.executors]
        for jitter in JITTERS
    ]
    decoder.executors = list(dict.fromkeys(x for form in forms for x in form))
    decoder.bind(caches, inputs)

    steps, started = 0, time.monotonic()
    wrong = torch.zeros((), dtype=torch.int64, device=graph.device)
    while steps < args.steps:
        (which, turns), rows = draw.choice([*expected]), draw.randint(1, _C.MAX_ROWS)
        (executors,) = draw.choices(forms, [*JITTERS.values()])
        wrong += (run(executors[which], rows, turns) != expected[which, turns][:rows]).any()
        steps += turns
        if steps % REPORT_EVERY < turns:
            print(f"{steps:,} steps, {int(wrong):,} launches with other logits", flush=True)
    if wrong:
        sys.exit(f"{int(wrong):,} launches gave other logits.")
    seconds, tasks = time.monotonic() - started, decoder.tasks_run()
    print(f"At least {args.steps:,} steps, all bit-identical, in {seconds:.0f} s. Tasks: {tasks}")


if __name__ == "__main__":
    main()
