"""Run `vllm bench serve` at several arrival rates, against four servers with random weights: stock,
the plugin, the plugin with a latency target, and stock with a small --max-num-batched-tokens.

One server runs at a time. Other arguments go to all of them.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import httpx
from harness.cases import model
from harness.serving import serving
from harness.tables import show
from results import Row, counters_of, record
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

from vllm_mpk.engines.vllm.environment import use_cpu_if_no_gpu

VLLM = ["-m", "vllm.entrypoints.cli.main"]
SERVER = "--load-format dummy --disable-uvicorn-access-log"
CLIENT = "--dataset-name random --ignore-eos --temperature 0 --disable-tqdm --save-result"
FIGURES = ("median_tpot_ms", "median_ttft_ms", "p99_ttft_ms", "p99_itl_ms")
# On a CPU, which only shows that this script works, stock needs the plugin's stand-in operators.
STOCK_ON_CPU = (
    "--worker-cls vllm_mpk.engines.vllm.worker.cpu.Worker --enforce-eager --dtype float32 "
    '--kv-cache-memory-bytes 1073741824 --compilation-config {"custom_ops":["none"]}'
)


def arms(args: argparse.Namespace, on_cpu: bool) -> dict[str, list[str]]:
    """Gives each server's name and its flags."""
    stock, plugin = STOCK_ON_CPU.split() if on_cpu else [], ["--executor", "mpk"]
    named = {"Stock": stock, "Plugin": plugin}
    named[f"Plugin, target {args.target:g} ms"] = [*plugin, "--mpk-itl-target", str(args.target)]
    for tokens in args.batched_tokens:
        # vLLM refuses a step that has fewer tokens than requests.
        limits = f"--max-num-batched-tokens {tokens} --max-num-seqs {tokens}"
        named[f"Stock, {tokens} tokens a step"] = [*stock, *limits.split()]
    return named


def write_tokenizer(path: str, folder: str) -> None:
    """Each token is a word, so a random prompt keeps its length, and each token gets a chunk."""
    config = AutoConfig.from_pretrained(path)
    config.save_pretrained(folder)  # vLLM looks for it beside a tokenizer.
    size = config.get_text_config().vocab_size
    tokenizer = Tokenizer(models.WordLevel({f"w{x}": x for x in range(size)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def counts(server: httpx.Client) -> Counter[str]:
    status = server.get("/v1/mpk/status").raise_for_status().json()
    with_prompts = ("mixed", "prompt_logprobs", "media")
    on_stock = sum(n for reason, n in status["fallbacks"].items() if reason not in with_prompts)
    status["tokens"] -= status["engine_sampled"].get("prompt", 0)  # Those were in mixed steps too.
    paced = {key: status["itl"][key] for key in ("mixed", "missed")} if status["itl"] else {}
    return Counter({**counters_of(status), "decode_only": status["tokens"] + on_stock, **paced})


def load(args: argparse.Namespace, url: str, folder: str, rate: float, seed: int) -> Row:
    """Every arm gets the same prompts and arrivals. Each rate has its own, so none is cached."""
    requests = max(2, round(rate * args.seconds))
    options = {
        "--base-url": url,
        "--model": args.model,
        "--tokenizer": folder,
        "--random-input-len": args.input_len,
        "--random-output-len": args.output_len,
        "--request-rate": rate,
        "--num-prompts": requests,
        "--num-warmups": 2,
        "--seed": seed,
        "--result-filename": (path := Path(folder, "result.json")),
    }
    flags = [str(x) for option in options.items() for x in option]
    subprocess.run([sys.executable, *VLLM, "bench", "serve", *CLIENT.split(), *flags], check=True)
    result = json.loads(path.read_text("utf-8"))
    if result["completed"] != requests:
        sys.exit(f"Only {result['completed']} of {requests} requests were answered.")
    return {"rate": rate, "requests": requests, **{name: result[name] for name in FIGURES}}


def measure(args: argparse.Namespace, flags: list[str], folder: str) -> Iterator[Row]:
    command = [*VLLM, "serve", args.model, *SERVER.split(), "--tokenizer", folder, *flags]
    with serving(command) as (server, _):
        for seed, rate in enumerate(args.rates):
            before = counts(server) if "--executor" in flags else None
            row = load(args, str(server.base_url).rstrip("/"), folder, rate, seed)
            if before is not None:
                (work := counts(server)).subtract(before)
                row |= {**work, "megakernel_share": work["tokens"] / max(1, work["decode_only"])}
            yield row


def positive(text: str) -> float:
    if not 0 < (value := float(text)) < float("inf"):
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return value


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        allow_abbrev=False,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("model", type=model)
    add("--rates", nargs="+", type=positive, default=[2, 8, 16], help="requests a second")
    add("--seconds", type=positive, default=20, help="of arrivals at each rate")
    add("--input-len", type=int, default=1024, help="tokens")
    add("--output-len", type=int, default=256, help="tokens")
    add("--target", type=positive, default=12, help="for --mpk-itl-target")
    add("--batched-tokens", nargs="*", type=int, default=[256], help="each is an arm of stock")
    args, shared = parser.parse_known_args()
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        write_tokenizer(args.model, folder)
        for arm, flags in arms(args, use_cpu_if_no_gpu()).items():
            rows += [{"arm": arm, **row} for row in measure(args, [*flags, *shared], folder)]
    rows.sort(key=lambda row: row["rate"])
    counters = {name: sum(row.get(name, 0) for row in rows) for name in ("tokens", "launches")}
    show(record("arrivals", args.model, rows, counters))


if __name__ == "__main__":
    main()
