"""Repeat a two-layer model's steps with changing batches, warps that sleep at random, and counters
that wrap around. Every result must have the bits that the ordinary kernel gave, on every rank."""

import argparse
import math
import random
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness.side_by_side import SideBySide, share_the_gpu
from harness.stressed import Launch, Launches, with_own_drafter
from harness.tables import show
from results import record
from transformers import AutoConfig, AutoModelForCausalLM

from vllm_mpk import _C
from vllm_mpk.compiler.program import Program
from vllm_mpk.ir.formats import FP8_BLOCKS, FP8_ROWS, WeightFormat
from vllm_mpk.ir.fp4 import NVFP4
from vllm_mpk.ir.graph import Graph
from vllm_mpk.ir.int4 import Int4, Machete
from vllm_mpk.measure.quantizing import quantize
from vllm_mpk.measure.workload import traced
from vllm_mpk.runtime.build import Cubin, KernelKind, build_source, kernel_source, row_limits
from vllm_mpk.runtime.cuda import CudaExecutor
from vllm_mpk.runtime.decoder import Decoder
from vllm_mpk.runtime.packing import PackedWeights

SHAPES = Path(__file__).parent / "models/qwen3-0.6b"
STATE_SHAPES = SHAPES.with_name("qwen3.5-9b")
EXPERT_SHAPES = SHAPES.with_name("qwen3-30b-a3b")
SIZES = {"hidden_size": 1024, "intermediate_size": 3072}  # These are Qwen3-0.6B's.
SIZES |= {"vocab_size": 4096, "bos_token_id": 1, "eos_token_id": 2}
VARIANTS = {  # Each option adds this to the name of its run.
    "fp8": "FP8",
    "narrow": "4-bit and packed",
    "state": "recurrent state",
    "experts": "experts",
    "wide": "wide",
    "mixed": "mixed steps",
}
ITERATIONS_TO_WRAP = 1000
LATE_CYCLES = 400_000  # This is a few steps' time.
REPORT_EVERY_STEPS = 5000
RECORD_FROM_STEPS = 5000  # A shorter run is a smoke test, and is not recorded.
# Each MPK_JITTER gets this share of the launches. Rare delays leave a few warps far behind.
# Frequent ones shuffle every dependency, but make a step several times as long.
JITTERS = {12: 0.95, 4: 0.05}
# Each kind of ring stage is here, since `--narrow` packs the other weights.
NARROW: dict[str, WeightFormat] = {"o_proj": NVFP4, "down_proj": Int4.of(32, has_zeros=True)}
NARROW |= dict.fromkeys(("gate_proj", "up_proj"), Machete.of(128, has_zeros=True))

Cubins = dict[KernelKind, Cubin]


def delayed_cubins(programs: Sequence[Program]) -> Callable[[Program, int], Cubins]:
    """Builds each program's kernels for each jitter, all side by side. Ranks share theirs."""

    def sources(program: Program, jitter: int) -> dict[KernelKind, str]:
        define = f"#define MPK_JITTER {jitter}\n"
        return {KernelKind(x): define + kernel_source(program, x) for x in row_limits(program)}

    distinct = {x for each in product(programs, JITTERS) for x in sources(*each).values()}
    with ThreadPoolExecutor() as threads:
        built = {x: threads.submit(build_source, x, programs[0].target) for x in distinct}
    return lambda *each: {kind: built[x].result() for kind, x in sources(*each).items()}


def about_to_wrap(executor: CudaExecutor) -> CudaExecutor:
    """Sets a new executor's counters as if it had run almost 2^32 iterations."""
    program, iterations = executor.program, 2**32 - ITERATIONS_TO_WRAP
    counts = np.bincount(program.sections.signals)[: program.count("counted_events")]
    counters = np.repeat(counts * iterations % 2**32, _C.COUNTER_STRIDE)
    for name, values in (
        ("counters", counters),
        ("epochs", np.full(program.count("sms"), iterations)),
    ):
        executor.memory[name].copy_(torch.from_numpy(values.astype(np.uint32).view(np.uint8)))
    if executor.shared:
        executor.arrivals.view(torch.int32).fill_(-ITERATIONS_TO_WRAP)
    return executor


def delay(decoders: Sequence[Decoder]) -> None:
    """Replaces each decoder's executors by those of the first jitter, and then the second's."""
    cubins = delayed_cubins([x.program for decoder in decoders for x in decoder.executors])
    for decoder in decoders:
        programs, device = [x.program for x in decoder.executors], decoder.graph.device
        decoder.executors = [
            about_to_wrap(CudaExecutor(program, cubins(program, jitter), device))
            for jitter, program in product(JITTERS, programs)
        ]


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10**6)
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop early after these")
    parser.add_argument("--no-delays", action="store_true", help="for compute-sanitizer")
    parser.add_argument("--ranks", type=int, default=1, help="side by side, each late at times")
    parser.add_argument("--wide", action="store_true", help="the programs for up to 128 rows")
    models = parser.add_mutually_exclusive_group()
    models.add_argument("--fp8", action="store_true", help="FP8 weights and KV")
    models.add_argument("--narrow", action="store_true", help="4-bit and packed weights")
    models.add_argument("--state", action="store_true", help="gated delta nets")
    models.add_argument("--experts", action="store_true", help="a mixture of experts")
    steps = parser.add_mutually_exclusive_group()
    steps.add_argument("--mixed", action="store_true", help="prompts beside decoding requests")
    steps.add_argument("--drafts", type=int, default=0, help="whole rounds with so many drafts")
    args = parser.parse_args(arguments)
    if args.ranks > 1 and (variant := variant_of(args)):
        parser.error(f"{variant} takes one rank")
    if (args.mixed and args.state) or (args.drafts and (args.fp8 or args.narrow or args.state)):
        parser.error("--mixed takes no --state, and --drafts takes plain weights and KV")
    return args


def variant_of(args: argparse.Namespace) -> str:
    names = [name for option, name in VARIANTS.items() if getattr(args, option)]
    return ", ".join(names + [f"{args.drafts} drafts"] * bool(args.drafts))


def shapes_of(args: argparse.Namespace) -> Path:
    return STATE_SHAPES if args.state else EXPERT_SHAPES if args.experts else SHAPES


def model_of(args: argparse.Namespace, device: str) -> Any:
    config = AutoConfig.from_pretrained(shapes_of(args)).get_text_config()
    kinds = ["linear_attention" if args.state else "full_attention", "full_attention"]
    config.update({"num_hidden_layers": 2, "layer_types": kinds, **SIZES})
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if args.fp8:
        quantize(model, lambda path: FP8_BLOCKS if "mlp" in path else FP8_ROWS)
    if args.narrow:
        quantize(model, lambda path: NARROW.get(path.split(".")[-2]))
    return model


def graph_of(args: argparse.Namespace, model: Any) -> Graph:
    if args.drafts:
        graph = with_own_drafter(model, args.drafts)
    else:
        graph = traced(model, "fp8" if args.fp8 else "auto")
    if args.narrow:
        graph = PackedWeights().pack(graph)
    graph = replace(graph, takes_wide_steps=args.wide)
    return (
        graph.for_prefill(_C.MAX_WIDE_ROWS if args.wide else _C.MAX_ROWS) if args.mixed else graph
    )


def main(arguments: Sequence[str] | None = None, device: str = "cuda") -> None:
    """On a CPU, the decoders must be emulated."""
    args, draw = parse(arguments), random.Random(0)
    if args.ranks > 1:
        share_the_gpu()
    model = model_of(args, device)
    ranks = SideBySide(model, args.ranks, whole=(graph := graph_of(args, model)))
    if args.wide:
        (lone,) = ranks.decoders
        lone.executors = [x for x in lone.executors if x.program.is_wide]
        if not lone.executors:
            sys.exit("This model has no wide steps.")
    launches = Launches(graph, ranks.decoders[0].max_rows)
    context, forms = launches.context, len(ranks.decoders[0].executors)
    bind = partial(ranks.bind, context.caches, context.inputs, states=context.states)
    bind()
    if args.ranks > 1:
        torch.cuda._sleep(1)  # Loading this kernel later would wait for ranks that wait for it.

    def run_all(launch: Launch, jitter: int = 0, late: int = -1) -> torch.Tensor:
        def run(decoder: Decoder) -> torch.Tensor:
            if decoder.graph.rank.index == late:
                torch.cuda._sleep(LATE_CYCLES)
            return launches.run(decoder.executors[jitter * forms + launch.executor], launch)

        context.reset()
        return torch.stack(ranks.together(run))

    largest = (Launch(x, launches.requests, n) for x in range(forms) for n in launches.bursts)
    expected = {launch: run_all(launch)[0] for launch in largest}
    if not args.no_delays:
        delay(ranks.decoders)
        ranks.connect()
        bind()

    steps, started = 0, time.monotonic()
    wrong = torch.zeros((), dtype=torch.int64, device=model.device)
    shares = [1.0] if args.no_delays else [*JITTERS.values()]
    while steps < args.steps and time.monotonic() - started < args.seconds:
        whole = draw.choice([*expected])
        launch = whole._replace(requests=draw.randint(1, whole.requests))
        (jitter,) = draw.choices(range(len(shares)), shares)
        results = run_all(launch, jitter, draw.randrange(2 * args.ranks) if args.ranks > 1 else -1)
        wrong += (results != expected[whole][: results.shape[1]]).any()
        steps += launch.iterations
        if steps % REPORT_EVERY_STEPS < launch.iterations:
            print(f"{steps:,} steps, {int(wrong):,} launches with other results", flush=True)
    if wrong:
        sys.exit(f"{int(wrong):,} launches gave other results.")
    seconds, tasks = time.monotonic() - started, ranks.decoders[0].tasks_run()
    done = min(steps, args.steps)
    print(f"At least {done:,} steps, all bit-identical, in {seconds:.0f} s. Tasks: {tasks}")
    if steps >= RECORD_FROM_STEPS and not args.no_delays:
        row = {"ranks": args.ranks, "steps": steps, "wrong_launches": int(wrong)}
        counters = {f"{kind} tasks": count for kind, count in tasks.items() if count}
        variant = variant_of(args) or f"tp={args.ranks}"
        show(record("stress", str(shapes_of(args)), [row], counters, variant=variant))


if __name__ == "__main__":
    main()
