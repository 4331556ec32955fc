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
WEIGHTS = [12, 12, 12, 12, 6, 6, 1, 1, 1]  # The last three keep a step from being a whole round.
ABORTED_SHARE, FLIP_SECONDS, FLAT_MIB = 0.1, 1.0, 64
BLOCK_SIZE, USERS, WIDE_USERS = 16, 16, 96
BLOCKS, WIDE_BLOCKS_A_USER = 200, 6  # With the default lengths, the pool must then preempt.
PROMPT_LENGTHS, SHORT_PROMPT_LENGTHS = (8, 100, 700), (8, 20, 100)
SHARED_PROMPT = [10 + x * 7 % 490 for x in range(max(PROMPT_LENGTHS))]
TURN = 12  # A prompt that hits the prefix cache has so many tokens of its own, at most.


def parse() -> tuple[argparse.Namespace, list[str]]:
    """Returns the options, and the server's flags."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--users", type=int, help=f"default: {USERS}, or {WIDE_USERS} if wide")
    parser.add_argument("--most-tokens", type=int, default=256)
    parser.add_argument("--blocks", type=int, help="of the KV cache; default: too few for all")
    cover = parser.add_argument_group("what the megakernel must also have run")
    cover.add_argument("--mixed", action="store_true", help="short turns after a shared prefix")
    cover.add_argument("--wide", action="store_true", help="wide steps, by many short prompts")
    cover.add_argument("--drafts", type=int, default=0, help="rounds, by default of n-grams")
    cover.add_argument("--experts", action="store_true", help="the model's experts")
    args, flags = parser.parse_known_args()
    args.users = args.users or (WIDE_USERS // (1 + args.drafts) if args.wide else USERS)
    blocks = args.blocks or (WIDE_BLOCKS_A_USER * args.users if args.wide else BLOCKS)
    flags += f"--max-model-len 1024 --block-size {BLOCK_SIZE} --disable-uvicorn-access-log".split()
    flags += ["--num-gpu-blocks-override", str(blocks)]
    flags += ["--mpk-prefill"] * args.mixed + ["--mpk-wide", "--mpk-force"] * args.wide
    if args.drafts and "--speculative-config" not in flags:
        speculation = {"method": "ngram", "num_speculative_tokens": args.drafts}
        flags += ["--speculative-config", json.dumps({**speculation, "prompt_lookup_min": 1})]
    return args, flags


def prompt_of(args: argparse.Namespace, draw: random.Random) -> list[int]:
    length = draw.choice(SHORT_PROMPT_LENGTHS if args.wide else PROMPT_LENGTHS)
    own = draw.randint(1, min(TURN, length)) if args.mixed and draw.random() < 0.8 else length
    return SHARED_PROMPT[: length - own] + draw.choices(range(10, 500), k=own)


def ask(client: httpx.Client, args: argparse.Namespace, draw: random.Random) -> str:
    (settings,), tokens = draw.choices(SETTINGS, WEIGHTS), draw.randint(2, args.most_tokens)
    prompt = prompt_of(args, draw)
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


def evidence(args: argparse.Namespace, status: dict[str, Any]) -> dict[str, int]:
    """Counts what the megakernel ran, of each kind that was asked for."""
    counts = {
        "mixed steps": (args.mixed, status["engine_sampled"].get("prompt", 0)),
        "wide": (args.wide, status["engines"][0]["wide_steps"]),
        "speculation": (args.drafts, sum(status["bursts"].values())),
        "experts": (args.experts, status["experts"]),
    }
    return {name: count for name, (is_wanted, count) in counts.items() if is_wanted}


def main() -> None:
    args, flags = parse()
    command = ["-m", "vllm_mpk", "serve", args.model, *flags]
    with serving(command) as (client, server), ThreadPoolExecutor(args.users) as threads:
        end = time.monotonic() + args.seconds
        memory: list[dict[str, int]] = []

        def user(seed: int) -> Counter[str]:
            draw, own = random.Random(seed), Counter[str]()
            while time.monotonic() < end:
                own[ask(client, args, draw)] += 1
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
    covered = evidence(args, status)
    print(row, covered)
    if outcomes["lost"] or any(last[kind] - warm[kind] > FLAT_MIB for kind in last):
        sys.exit(f"A request was lost, or memory grew by more than {FLAT_MIB} MiB.")
    usual = {"the megakernel": status["tokens"], "a preemption": preempted}
    needed = {**usual, "an abort": outcomes["aborted"], **covered}
    if missed := [name for name, count in needed.items() if not count]:
        sys.exit(f"The load did not reach: {', '.join(missed)}.")
    show(record("soak", args.model, [row], counters_of(status), variant=", ".join(covered)))


if __name__ == "__main__":
    main()
