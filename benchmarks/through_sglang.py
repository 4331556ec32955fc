"""Time decoding through SGLang, on a stock server and on one with the plugin. Both must fit the
GPU together. Other arguments go to both."""

import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
from harness.cases import OUTPUT_TOKENS, WARM_UP_TOKENS, parser, positions_needed
from harness.serving import serving
from harness.tables import show
from results import counters_of, record

from vllm_mpk.measure.case import Case

SERVER = "-m sglang.launch_server --load-format dummy --skip-tokenizer-init"


def seconds(server: httpx.Client, case: Case, tokens: int) -> float:
    rows = enumerate(case.contexts)
    prompts = [random.Random(row).choices(range(1000), k=length) for row, length in rows]
    sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
    started = time.perf_counter()
    reply = server.post("/generate", json={"input_ids": prompts, "sampling_params": sampling})
    elapsed = time.perf_counter() - started
    if any(len(row["output_ids"]) != tokens for row in reply.raise_for_status().json()):
        raise RuntimeError("a request ended early")
    return elapsed


def ms_per_token(server: httpx.Client, case: Case) -> float:
    """A request for one token is subtracted. Both find their prompts in the radix cache."""
    first = seconds(server, case, 1)
    return (seconds(server, case, 1 + OUTPUT_TOKENS) - first) * 1e3 / OUTPUT_TOKENS


def compare(model: str, servers: list[httpx.Client], cases: list[Case], repeats: int) -> None:
    rows = []
    for case in cases:
        for server in servers:
            for tokens in (WARM_UP_TOKENS, 1):
                seconds(server, case, tokens)
        runs = [[ms_per_token(server, case) for server in servers] for _ in range(repeats)]
        stock, megakernel = map(statistics.median, zip(*runs, strict=True))
        rows.append({"case": str(case), "stock_ms": stock, "megakernel_ms": megakernel})
        print(rows[-1], flush=True)
    status = servers[1].get("/v1/mpk/status").raise_for_status().json()
    show(record("sglang", model, rows, counters_of(status)))


def main() -> None:
    options = parser(__doc__, "1x39 8x39 1x8192 8x2048", repeats=True)
    args, flags = options.parse_known_args()
    pool = ["--max-total-tokens", str(max(map(positions_needed, args.cases)) + 1024)]
    for model in args.models:
        stock = [*SERVER.split(), "--model-path", model, *pool, *flags]
        with ExitStack() as stack, ThreadPoolExecutor() as threads:
            starts = map(serving, (stock, [*stock, "--executor", "mpk"]))
            servers = [client for client, _ in threads.map(stack.enter_context, starts)]
            compare(model, servers, args.cases, args.repeats)


if __name__ == "__main__":
    main()
