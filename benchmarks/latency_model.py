"""Estimate a tensor-parallel step from one GPU. This is a model, not a measurement of several.

One rank's shard runs on the whole GPU and sends its pieces to itself, with two numbers of layers.
Those times are extended to the model's depth, and each collective is charged a hop and its bytes.
"""

from collections.abc import Iterator
from functools import partial

import torch
from harness.cases import parser
from harness.sharding import trace_shard
from harness.tables import show
from results import Row, record
from transformers import AutoConfig

from vllm_mpk.ir.graph import Rank
from vllm_mpk.measure.case import Case
from vllm_mpk.measure.timing import bandwidth_bytes_per_ms, median_ms
from vllm_mpk.measure.workload import random_context, random_model
from vllm_mpk.runtime.decoder import Decoder

LAYERS = (2, 6)
LINK_BYTES_PER_MS = 450e6  # NVIDIA's H100 data sheet gives this for each direction.
HOP_MS = (0.47e-3, 3.4e-3)  # NCCL's tuning tables give this range for a ring's hop over NVLink.


def time_shard(name: str, ranks: int, layers: int, cases: list[Case]) -> torch.Tensor:
    """For each case, return its ms, the bytes that it reads, and the tasks that ran."""
    model = random_model(name, "cuda", num_hidden_layers=layers)
    decoder, results = Decoder(trace_shard(model, Rank(0, ranks), alone=True)), []
    for case in cases:
        context = random_context(decoder.graph, case)
        context.bind(decoder)
        tasks_before = sum(decoder.tasks_run().values())
        ms = median_ms(partial(decoder.step, case.rows, case.longest))
        tasks = sum(decoder.tasks_run().values()) - tasks_before
        results.append((ms, decoder.graph.weight_bytes + context.kv_bytes, tasks))
    return torch.tensor(results, dtype=torch.float64)


def estimate(name: str, ranks: int, cases: list[Case], bandwidth: float) -> Iterator[Row]:
    config = AutoConfig.from_pretrained(name)
    few, more = (time_shard(name, ranks, layers, cases) for layers in LAYERS)
    layer = (more - few) / (LAYERS[1] - LAYERS[0])
    whole = few + layer * (config.num_hidden_layers - LAYERS[0])
    reductions = 2 * config.num_hidden_layers + 1
    columns = reductions * config.hidden_size + config.vocab_size / ranks
    hops = reductions + 2  # The logits' all-gather and the ranks' barrier add one each.
    for index, case in enumerate(cases):
        ms, step_bytes, _ = whole[index].tolist()
        sending = (ranks - 1) * case.rows * columns * torch.bfloat16.itemsize / LINK_BYTES_PER_MS
        least, most = (ms + sending + hops * hop for hop in HOP_MS)
        yield {
            "ranks": ranks,
            "case": str(case),
            "layer_us": 1e3 * layer[index, 0].item(),
            "least_ms": least,
            "most_ms": most,
            "floor_ms": step_bytes / bandwidth,
            "tasks": int((few + more)[index, 2]),
        }


def main() -> None:
    options = parser(__doc__, "1x295 8x295")
    options.add_argument("--ranks", nargs="+", type=int, default=[2, 4, 8])
    args, bandwidth = options.parse_args(), bandwidth_bytes_per_ms()
    for name in args.models:
        rows = [row for ranks in args.ranks for row in estimate(name, ranks, args.cases, bandwidth)]
        counters = {"tasks": sum(row.pop("tasks") for row in rows)}
        show(record("latency_model", name, rows, counters, bandwidth_tb_s=bandwidth / 1e9))


if __name__ == "__main__":
    main()
