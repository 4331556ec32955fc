"""Estimate a tensor-parallel step from one GPU. This is a model, not a measurement of several.

One rank's shard runs on the whole GPU and sends its pieces to itself, with two numbers of layers.
Those times are extended to the model's depth, and each collective is charged a hop and its bytes.
"""

from functools import partial
from pathlib import Path

import torch
from harness.cases import parser
from harness.sharding import trace_shard
from transformers import AutoConfig

from vllm_mpk.ir.graph import Rank
from vllm_mpk.measure.case import Case
from vllm_mpk.measure.timing import bandwidth_bytes_per_ms, median_ms
from vllm_mpk.measure.workload import random_context, random_model
from vllm_mpk.runtime.decoder import Decoder

LAYERS = (2, 6)
LINK_BYTES_PER_MS = 450e6  # each way, by NVIDIA's H100 data sheet
HOP_MS = (0.47e-3, 3.4e-3)  # the least and most for a ring's NVLink hop in NCCL's tuning tables


def time_shard(name: str, ranks: int, layers: int, cases: list[Case]) -> torch.Tensor:
    """For each case, its ms and the bytes that it reads."""
    model = random_model(name, "cuda", num_hidden_layers=layers)
    decoder, results = Decoder(trace_shard(model, Rank(0, ranks), alone=True)), []
    for case in cases:
        caches, inputs, kv_bytes = random_context(decoder.graph, case)
        decoder.bind(caches, inputs)
        ms = median_ms(partial(decoder.step, case.rows, case.longest))
        results.append((ms, decoder.graph.weight_bytes + kv_bytes))
    return torch.tensor(results, dtype=torch.float64)


def estimate(name: str, ranks: int, cases: list[Case], rate: float) -> None:
    config = AutoConfig.from_pretrained(name)
    few, more = (time_shard(name, ranks, layers, cases) for layers in LAYERS)
    layer = (more - few) / (LAYERS[1] - LAYERS[0])
    whole = few + layer * (config.num_hidden_layers - LAYERS[0])
    reductions = 2 * config.num_hidden_layers + 1
    columns = reductions * config.hidden_size + config.vocab_size / ranks
    hops = reductions + 2  # with the logits, and the ranks' meeting
    for case, (layer_ms, _), (ms, read) in zip(cases, layer, whole, strict=True):
        sending = (ranks - 1) * case.rows * columns * torch.bfloat16.itemsize / LINK_BYTES_PER_MS
        least, most = (ms + sending + hops * hop for hop in HOP_MS)
        cells = f"{1e3 * layer_ms:.1f} | {ms:.2f} | {least:.2f} to {most:.2f} | {read / rate:.2f}"
        print(f"| {Path(name).name} | {ranks} | {case} | {cells} |", flush=True)


def main() -> None:
    options = parser(__doc__, "1x295 8x295")
    options.add_argument("--ranks", nargs="+", type=int, default=[2, 4, 8])
    args, rate = options.parse_args(), bandwidth_bytes_per_ms()
    print(f"{torch.cuda.get_device_name()}, stream rate {rate / 1e9:.2f} TB/s; times in ms")
    print("| Model | GPUs | Batch x context | A layer, us | Without the link | Modelled | Floor |")
    print("|---" * 7 + "|")
    for name in args.models:
        for ranks in args.ranks:
            estimate(name, ranks, args.cases, rate)


if __name__ == "__main__":
    main()
