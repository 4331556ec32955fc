"""Put a server under mixed load: every kind of sampling, aborts, preemption and switch flips.
It fails if a request is lost or memory grows. Other arguments go to `vllm-mpk serve`."""

import argparse
import json
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import psutil
import pynvml
import torch
from harness import seeded_models
from harness.serving import metric, serving
from harness.tables import show
from results import counters_of, mixed_tokens, record

ROUND_SETTINGS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.7, "top_p": 0.8, "top_k": 20},
    {"min_p": 0.1},
    {"n": 2},
    {"stop": ["no such text"]},
]
# One such request keeps a whole step from being a round. So they come only in every other period.
OTHER_SETTINGS: list[dict[str, Any]] = [
    {"seed": 7},
    {"presence_penalty": 0.5, "repetition_penalty": 1.1},
    {"logprobs": 2},
    {"logit_bias": {"5": 2}, "min_tokens": 1},
]
PERIOD_SECONDS = 3
ABORTED_SHARE, FLIP_SECONDS, FLAT_MIB = 0.1, 1.0, 64
REPORT_EVERY = 5  # Memory is printed at so many flips.
BLOCK_SIZE, USERS, WIDE_USERS = 16, 16, 96
BLOCKS, WIDE_BLOCKS_A_USER = 200, 6  # With the default lengths, the pool must then preempt.
PROMPT_LENGTHS, SHORT_PROMPT_LENGTHS = (8, 100, 700), (8, 20, 100)
SHARED_PROMPT = [10 + x * 7 % 490 for x in range(max(PROMPT_LENGTHS))]
TURN = 12  # A prompt that hits the prefix cache has so many tokens of its own, at most.


def parse() -> tuple[argparse.Namespace, list[str]]:
    """Returns the options, and the server's flags."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", help=f"{', '.join(seeded_models.NAMES)}, a folder or a hub name")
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
    # Routing could leave all of a kind of step to stock.
    flags += ["--mpk-force"] * any((args.mixed, args.wide, args.drafts, args.experts))
    if args.drafts and "--speculative-config" not in flags:
        speculation = {"method": "ngram", "num_speculative_tokens": args.drafts}
        flags += ["--speculative-config", json.dumps({**speculation, "prompt_lookup_min": 1})]
    return args, flags


def prompt_of(args: argparse.Namespace, draw: random.Random) -> list[int]:
    length = draw.choice(SHORT_PROMPT_LENGTHS if args.wide else PROMPT_LENGTHS)
    own = draw.randint(1, min(TURN, length)) if args.mixed and draw.random() < 0.8 else length
    return SHARED_PROMPT[: length - own] + draw.choices(range(10, 500), k=own)


def ask(client: httpx.Client, args: argparse.Namespace, draw: random.Random, age: float) -> str:
    """`age` is the seconds since the load began."""
    settings = draw.choice(ROUND_SETTINGS + OTHER_SETTINGS * (age // PERIOD_SECONDS % 2 == 0))
    tokens = draw.randint(2, args.most_tokens)
    prompt = prompt_of(args, draw)
    request = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, **settings}
    request |= {"stream": True, "stream_options": {"include_usage": True}}
    aborts, last = draw.random() < ABORTED_SHARE, {}
    try:
        with client.stream("POST", "/v1/completions", json=request) as reply:
            for line in reply.raise_for_status().iter_lines():
                if aborts:
                    return "aborted"
                if line.startswith("data: {"):
                    last = json.loads(line.removeprefix("data: "))
    except httpx.HTTPError as error:
        last = {"error": error}
    if (last.get("usage") or {}).get("completion_tokens") == tokens * settings.get("n", 1):
        return "whole"
    print(f"Lost a request for {tokens} tokens with {settings}. It ended in {last}", flush=True)
    return "lost"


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


def evidence(args: argparse.Namespace, status: dict[str, Any]) -> dict[str, int]:
    """Counts what the megakernel ran, of each kind that was asked for."""
    counts = {
        "mixed steps": (args.mixed, mixed_tokens(status)),
        "wide": (args.wide, status["engines"][0]["wide_steps"]),
        "speculation": (args.drafts, sum(status["bursts"].values())),
        "experts": (args.experts, status["experts"]),
    }
    return {name: count for name, (is_wanted, count) in counts.items() if is_wanted}


def soak(args: argparse.Namespace, client: httpx.Client, server: psutil.Process) -> None:
    with ThreadPoolExecutor(args.users) as threads:
        started, has_lost = time.monotonic(), threading.Event()
        memory: list[dict[str, int]] = []

        def ages() -> Iterator[float]:
            while (age := time.monotonic() - started) < args.seconds and not has_lost.is_set():
                yield age

        def user(seed: int) -> Counter[str]:
            draw, own = random.Random(seed), Counter[str]()
            # Threads that share httpx's pool can close a socket that another has just taken.
            with httpx.Client(base_url=client.base_url, timeout=client.timeout) as connection:
                for age in ages():
                    own[ask(connection, args, draw, age)] += 1
                    if own["lost"]:
                        has_lost.set()
            return own

        users = threads.map(user, range(args.users))
        for age in ages():
            client.post("/v1/mpk/enable", json={"enabled": len(memory) % 4 < 3}).raise_for_status()
            memory.append(memory_mib(server))
            if len(memory) % REPORT_EVERY == 1:
                print(f"After {age:.0f} s, MiB in use: {memory[-1]}", flush=True)
            time.sleep(FLIP_SECONDS)
        outcomes = sum(users, Counter[str]())
    status = client.get("/v1/mpk/status").json()
    preempted = metric(client, "vllm:num_preemptions_total")
    warm, last = memory[len(memory) // 3], memory[-1]
    row = {
        "seconds": args.seconds,
        **{outcome: outcomes[outcome] for outcome in ("whole", "aborted", "lost")},
        "preemptions": preempted,
        "flips": len(memory) // 2,
        **{f"{kind}_mib": [warm[kind], last[kind]] for kind in last},
    }
    covered = evidence(args, status)
    print(row, covered, f"mpk_status: {status}", sep="\n", flush=True)
    if outcomes["lost"] or any(last[kind] - warm[kind] > FLAT_MIB for kind in last):
        sys.exit(f"A request was lost, or memory grew by more than {FLAT_MIB} MiB.")
    usual = {"the megakernel": status["tokens"], "a preemption": preempted}
    needed = {**usual, "an abort": outcomes["aborted"], **covered}
    if missed := [name for name, count in needed.items() if not count]:
        sys.exit(f"The load did not reach: {', '.join(missed)}.")
    show(record("soak", args.model, [row], counters_of(status), variant=", ".join(covered)))


def main() -> None:
    args, flags = parse()
    with tempfile.TemporaryDirectory() as folder:
        model = args.model
        if model in seeded_models.NAMES:
            model = seeded_models.write(model, Path(folder))
            seeded_models.write_tokenizer(Path(folder))
        with serving(["-m", "vllm_mpk", "serve", model, *flags]) as (client, server):
            soak(args, client, server)


if __name__ == "__main__":
    main()
