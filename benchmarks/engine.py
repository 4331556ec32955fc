"""Time decoding through vLLM with its default settings: first stock, then with the megakernel."""

import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cases import Case, parser

import vllm_mpk

OUTPUT_TOKENS = 512
REPEATS = 3


@dataclass
class Arm:
    ms_per_token: dict[Case, float]
    kv_cache_bytes: int
    status: dict[str, Any]
    setup: str


def ms_per_token(llm: Any, case: Case) -> float:
    """A run of one token is taken off, which leaves only decode steps."""
    from vllm import SamplingParams

    def seconds(tokens: int) -> float:
        llm.reset_prefix_cache()
        prompts = [
            {"prompt_token_ids": list(range(row, row + case.context))} for row in range(case.batch)
        ]
        sampling = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        started = time.perf_counter()
        requests = llm.generate(prompts, sampling, use_tqdm=False)
        elapsed = time.perf_counter() - started
        assert all(len(request.outputs[0].token_ids) == tokens for request in requests)
        return elapsed

    seconds(32)
    runs = [seconds(1 + OUTPUT_TOKENS) - seconds(1) for _ in range(REPEATS)]
    return statistics.median(runs) / OUTPUT_TOKENS * 1e3


def run_arm(model: str, cases: list[Case], options: dict[str, Any]) -> Arm:
    import torch
    import vllm

    llm = vllm.LLM(model, load_format="dummy", skip_tokenizer_init=True, **options)
    times = {case: ms_per_token(llm, case) for case in cases}
    status = llm.collective_rpc("mpk_status")[0] if options else {}
    config = llm.llm_engine.vllm_config
    cache, shape, ranks = config.cache_config, config.model_config, config.parallel_config
    heads = shape.get_num_layers(ranks) * shape.get_num_kv_heads(ranks)
    position_bytes = 2 * heads * shape.get_head_size() * shape.dtype.itemsize
    card = vllm.platforms.current_platform.get_device_name()
    llm.llm_engine.engine_core.shutdown()
    setup = f"{card}, vLLM {vllm.__version__}, torch {torch.__version__}"
    return Arm(times, cache.num_gpu_blocks * cache.block_size * position_bytes, status, setup)


def main() -> None:
    args = parser(__doc__, "1x39 8x39 16x39").parse_args()
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as os.environ["MPK_CACHE_DIR"],  # so the compile is cold
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool,
    ):
        stock, mpk = (
            pool.submit(run_arm, args.model, args.cases, options).result()
            for options in ({}, vllm_mpk.engine_args())
        )

    print(f"\n{Path(args.model).name} on {mpk.setup}; ms per token over {OUTPUT_TOKENS} tokens")
    print("| Batch x prompt | Stock | Megakernel | Speed-up |\n|---|---|---|---|")
    for case in args.cases:
        before, after = stock.ms_per_token[case], mpk.ms_per_token[case]
        print(f"| {case} | {before:.3f} | {after:.3f} | {before / after:.2f} |")
    print(f"KV cache given up: {(stock.kv_cache_bytes - mpk.kv_cache_bytes) / 1e6:.0f} MB")
    print(f"mpk_status: {mpk.status}")


if __name__ == "__main__":
    main()
