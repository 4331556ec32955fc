"""Measure how the compiler's time and memory grow with a model's layers. It needs no GPU.

The model is on the meta device. Each depth is traced, and compiled to both of its verified
programs. NVRTC is left out, since a kernel's source does not grow with the layers.
"""

import argparse
import gc
import resource
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle, islice

from harness.cases import model
from harness.sharding import trace_shard
from harness.tables import show
from results import Row, record
from transformers import AutoConfig

from vllm_mpk.compiler import compile_programs
from vllm_mpk.compiler.program import check_together
from vllm_mpk.compiler.tuning import untuned
from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.ir.graph import Rank
from vllm_mpk.measure.workload import random_model

SMS = 132


def peak_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def measure(name: str, layers: int, ranks: int) -> Row:
    """Times are those of one rank, which compiles its own programs and checks those of all."""
    seconds: defaultdict[str, float] = defaultdict(float)

    @contextmanager
    def timing(stage: str) -> Iterator[None]:
        started = time.process_time()
        yield
        seconds[stage] += time.process_time() - started

    overrides: dict[str, object] = {"num_hidden_layers": layers}
    if layer_types := getattr(AutoConfig.from_pretrained(name), "layer_types", None):
        overrides["layer_types"] = list(islice(cycle(layer_types), layers))
    module = random_model(name, "meta", **overrides)
    programs = []
    for rank in range(ranks):
        gc.collect()  # An earlier trace's garbage would count against this one.
        with timing("trace"):
            graph = trace_shard(module, Rank(rank, ranks)) if ranks > 1 else trace_causal_lm(module)
        with timing("compile"):
            programs.append(compile_programs(graph, SMS, untuned(graph)))
    with timing("joint"):
        for of_all_ranks in zip(*programs, strict=True):
            check_together(of_all_ranks)
    return {
        "ranks": ranks,
        "layers": layers,
        "tasks": sum(program.count("tasks") for program in programs[0]),
        "trace_seconds": seconds["trace"] / ranks,
        "compile_seconds": seconds["compile"] / ranks + seconds["joint"],
        "peak_gb": peak_gb(),
    }


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=model, default="qwen3-8b")
    parser.add_argument("--layers", nargs="+", type=positive, default=[36, 72, 120, 360])
    parser.add_argument("--ranks", type=positive, default=1, help="the tensor-parallel size")
    parser.add_argument("--cap-gb", type=float, default=4.0, help="the limit of host memory")
    args = parser.parse_args()

    # The address space would count PyTorch's libraries, which are mapped and mostly never read.
    cap = int(args.cap_gb * 1e9)
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    measure(args.model, 1, args.ranks)  # The first trace imports much of PyTorch.
    idle_gb, rows = peak_gb(), []
    for layers in sorted(args.layers):  # A process's peak never falls, so the deepest goes last.
        rows.append(row := measure(args.model, layers, args.ranks))
        row["added_gb"] = row["peak_gb"] - idle_gb
        if row["peak_gb"] > args.cap_gb:
            sys.exit(f"{layers} layers took {row['peak_gb']:.2f} GB, which is over the cap")
    counters = {"tasks verified": sum(row["tasks"] for row in rows)}
    variant = f"tp={args.ranks}" if args.ranks > 1 else ""
    show(record("compile_scaling", args.model, rows, counters, variant, cap_gb=args.cap_gb))


if __name__ == "__main__":
    main()
