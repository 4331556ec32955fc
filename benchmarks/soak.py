"""Put a server under mixed load: every kind of sampling, aborts, preemption and switch flips.
It fails if a request is lost or memory grows. Other arguments go to `vllm-mpk serve`."""

import argparse
import json
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import httpx
import psutil
import pynvml
import torch
from harness.serving import serving
from harness.tables import show
from prometheus_client.parser import text_string_to_metric_families
from results import counters_of, record

SETTINGS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.7, "top_p": 0.8, "top_k": 20},
    {"min_p": 0.1, "seed": 7},
    {"n": 2},
    {"stop": ["no such text"]},
    {"presence_penalty": 0.5, "repetition_penalty": 1.1},
    {"logprobs": 2},
    {"logit_bias": {"5": 2}, "min_tokens": 1},
]
WEIGHTS = [12, 12, 12, 12, 6, 6, 1, 1, 1]  # Each of the last three keeps its step from bursts.
ABORTED_SHARE, FLIP_SECONDS, FLAT_MIB = 0.1, 1.0, 64
POOL = "--max-model-len 1024 --block-size 16 --num-gpu-blocks-override 200"  # It must preempt.


def ask(client: httpx.Client, draw: random.Random, most_tokens: int) -> str:
    (settings,), tokens = draw.choices(SETTINGS, WEIGHTS), draw.randint(2, most_tokens)
    prompt = draw.choices(range(10, 500), k=draw.choice([8, 100, 700]))
    request = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, **settings}
    request |= {"stream": True, "stream_options": {"include_usage": True}}
    aborts, usage = draw.random() < ABORTED_SHARE, None
    with suppress(httpx.HTTPError), client.stream("POST", "/v1/completions", json=request) as reply:
        for line in reply.raise_for_status().iter_lines():
            if aborts:
                return "aborted"
            if line.startswith("data: {"):
                usage = json.loads(line.removeprefix("data: ")).get("usage")
    is_whole = usage and usage["completion_tokens"] == tokens * settings.get("n", 1)
    return "whole" if is_whole else "lost"


def memory_mib(server: psutil.Process) -> dict[str, int]:
    processes = [server, *server.children(recursive=True)]
    used = {"host": sum(process.memory_info().rss for process in processes)}
    if torch.cuda.is_available():  # It is counted by process, so the GPU may be shared.
        pynvml.nvmlInit()
        gpus = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        users = [x for gpu in gpus for x in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)]
        ours = {process.pid for process in processes}
        used["gpu"] = sum(x.usedGpuMemory for x in users if x.pid in ours)
        if not used["gpu"]:
            sys.exit("The driver does not list the server. In Docker, run this with --pid host.")
    return {kind: size >> 20 for kind, size in used.items()}


def preemptions(client: httpx.Client) -> int:
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return int(sum(x.value for x in samples if x.name == "vllm:num_preemptions_total"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--users", type=int, default=16)
    parser.add_argument("--most-tokens", type=int, default=256)
    args, flags = parser.parse_known_args()
    flags += [*POOL.split(), "--disable-uvicorn-access-log"]
    command = ["-m", "vllm_mpk", "serve", args.model, *flags]
    with serving(command) as (client, server), ThreadPoolExecutor(args.users) as threads:
        end = time.monotonic() + args.seconds
        memory: list[dict[str, int]] = []

        def user(seed: int) -> Counter[str]:
            draw, own = random.Random(seed), Counter[str]()
            while time.monotonic() < end:
                own[ask(client, draw, args.most_tokens)] += 1
            return own

        users = threads.map(user, range(args.users))
        while time.monotonic() < end:
            client.post("/v1/mpk/enable", json={"enabled": len(memory) % 4 > 0}).raise_for_status()
            memory.append(memory_mib(server))
            time.sleep(FLIP_SECONDS)
        outcomes = sum(users, Counter[str]())
        status, preempted = client.get("/v1/mpk/status").json(), preemptions(client)
    warm, last = memory[len(memory) // 3], memory[-1]
    row = {
        "seconds": args.seconds,
        **{outcome: outcomes[outcome] for outcome in ("whole", "aborted", "lost")},
        "preemptions": preempted,
        "flips": len(memory) // 2,
        **{f"{kind}_mib": [warm[kind], last[kind]] for kind in last},
    }
    print(row)
    if outcomes["lost"] or any(last[kind] - warm[kind] > FLAT_MIB for kind in last):
        sys.exit(f"A request was lost, or memory grew by more than {FLAT_MIB} MiB.")
    if not (status["tokens"] and preempted and outcomes["aborted"]):
        sys.exit("The load did not reach the megakernel, a preemption and an abort.")
    show(record("soak", args.model, [row], counters_of(status)))


if __name__ == "__main__":
    main()
