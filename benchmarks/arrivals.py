"""Put servers with random weights under steady arrivals, as `vllm bench serve` would.

The arms are stock, the plugin, the plugin with a latency target, and stock tuned by a small
--max-num-batched-tokens. As many as fit the GPU start side by side, and are loaded in turn. Each is
recorded as a run of its own, so a later command can add or replace one. Other arguments go to all
of the servers.
"""

import argparse
import gc
import math
import os
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import psutil
import torch
from harness.cases import model
from harness.memory import OVERHEAD_BYTES, SPARE_KV_POSITIONS, waves, weight_bytes
from harness.serving import POLL_SECONDS, Server, metric
from harness.starting import finish_starting, held_in, own_cache
from harness.tables import show
from harness.traffic import Traffic
from results import Row, Run, counters_of, mixed_tokens, record
from transformers import AutoConfig

from vllm_mpk.engines.vllm.environment import use_cpu_if_no_gpu
from vllm_mpk.measure.precision import Precision
from vllm_mpk.measure.workload import random_graph

KINDS = ("stock", "plugin", "target", "tuned")
SERVER = (
    "--load-format dummy --skip-tokenizer-init --disable-uvicorn-access-log "
    "--worker-extension-cls harness.worker.Extension "
    "--gpu-memory-utilization 0.01"  # vLLM would only check that this much is free.
)
# On a CPU, which only shows that this script works, stock needs the plugin's stand-in operators.
STOCK_ON_CPU = (
    "--worker-cls vllm_mpk.engines.vllm.worker.cpu.Worker --enforce-eager "
    '--compilation-config {"custom_ops":["none"]}'
)
RATES, SECONDS = [2, 8, 16], [6, 14, 7]
WARM_UP = {"rate": 25, "requests": 12, "output_len": 24}
PLANNED_TPOT_SECONDS = 0.016  # The least KV cache holds the highest rate's requests at this pace.
FULL = 0.9  # A cache that got fuller than this may have kept a prompt waiting.
WITH_PROMPTS = ("mixed", "prompt_logprobs", "media")  # These fallbacks are not decode-only steps.


class Arm(NamedTuple):
    name: str
    flags: list[str]
    details: dict[str, Any]

    @property
    def is_stock(self) -> bool:
        return "--executor" not in self.flags


def compared_arms(args: argparse.Namespace, on_cpu: bool) -> list[list[Arm]]:
    """The arms of a group are compared with each other, so they start together if they fit."""
    stock, plugin = STOCK_ON_CPU.split() if on_cpu else [], ["--executor", "mpk"]
    plain = [Arm("Stock", stock, {"arm": "stock"}), Arm("Plugin", plugin, {"arm": "plugin"})]
    name, flags = f"Plugin, target {args.target:g} ms", ["--mpk-itl-target", str(args.target)]
    paced = [Arm(name, plugin + flags, {"arm": "target", "target_ms": args.target})]
    for tokens in args.batched_tokens:
        # vLLM refuses a step that has fewer tokens than requests.
        flags = f"--max-num-batched-tokens {tokens} --max-num-seqs {tokens}".split()
        details = {"arm": "tuned", "batched_tokens": tokens}
        paced.append(Arm(f"Stock, {tokens} tokens a step", stock + flags, details))
    return [[arm for arm in group if arm.details["arm"] in args.arms] for group in (plain, paced)]


class Plan:
    """It has the traffic, and sizes the servers for it."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.started = args, datetime.now(UTC).isoformat()
        self.traffic = [
            Traffic(rate, max(2, round(rate * seconds)), args.input_len, args.output_len)
            for rate, seconds in zip(args.rates, args.seconds, strict=True)
        ]
        graph = random_graph(args.model, "meta", Precision())
        self.vocabulary, self.position_bytes = graph.logits.size, graph.kv_bytes(1)
        self._fixed_bytes = weight_bytes(graph) + OVERHEAD_BYTES
        context = AutoConfig.from_pretrained(args.model).get_text_config().max_position_embeddings

        def positions(requests: float) -> int:
            """vLLM also wants room for one request of the whole context."""
            return max(context, math.ceil(requests * (args.input_len + args.output_len)))

        most = max(x.requests for x in self.traffic)
        at_once = max(args.rates) * args.output_len * PLANNED_TPOT_SECONDS
        self._most_positions = positions(most / FULL) + SPARE_KV_POSITIONS
        self._least_positions = min(positions(at_once) + SPARE_KV_POSITIONS, self._most_positions)

    @property
    def least_bytes(self) -> float:
        return self._fixed_bytes + self._least_positions * self.position_bytes

    def kv_positions(self, server_bytes: float) -> int:
        """The cache fills the server's share of the memory, as far as the traffic could use it."""
        room = int((server_bytes - self._fixed_bytes) / self.position_bytes)
        return max(self._least_positions, min(room, self._most_positions))


def counts(client: httpx.Client) -> Counter[str]:
    status = client.get("/v1/mpk/status").raise_for_status().json()
    ours = status["tokens"] - mixed_tokens(status)
    stocks = sum(n for reason, n in status["fallbacks"].items() if reason not in WITH_PROMPTS)
    paced = {key: status["itl"][key] for key in ("mixed", "missed")} if status["itl"] else {}
    return Counter({**counters_of(status), "ours": ours, "stocks": stocks, **paced})


class Measurement:
    """It loads one arm's server, and records the rows as they come."""

    def __init__(self, plan: Plan, arm: Arm, server: Server, kv_positions: int) -> None:
        self.plan, self.arm, self.server, self.kv_positions = plan, arm, server, kv_positions
        self.run: Run | None = None

    def warm_up(self) -> None:
        self.server.started.result()
        self._send(self.plan.traffic[0]._replace(**WARM_UP))

    def measure(self, traffic: Traffic) -> None:
        client, arm = self.server.client, self.arm
        before = Counter[str]() if arm.is_stock else counts(client)
        preemptions = metric(client, "vllm:num_preemptions_total")
        row = self._send(traffic)
        if not arm.is_stock:
            (work := counts(client)).subtract(before)
            ours, stocks = work.pop("ours"), work.pop("stocks")
            row |= {**work, "megakernel_share": ours / max(1, ours + stocks)}
        print({"server": arm.name, **row}, flush=True)
        was_preempted = metric(client, "vllm:num_preemptions_total") > preemptions
        if was_preempted or row["peak_positions"] > FULL * self.kv_positions:
            raise RuntimeError(
                f"the KV cache of {self.kv_positions:,} positions limited this server, so that row "
                "is not recorded; give fewer --arms, or fewer --seconds"
            )
        rows = sorted([*(self.run.rows if self.run else []), row], key=lambda x: x["rate"])
        names = () if arm.is_stock else ("tokens", "launches")
        counters = {name: sum(x[name] for x in rows) for name in names}
        details = {**arm.details, "is_stock": arm.is_stock, "started": self.plan.started}
        details["kv_positions"] = self.kv_positions
        self.run = record("arrivals", self.plan.args.model, rows, counters, arm.name, **details)

    def _send(self, traffic: Traffic) -> Row:
        client, args = self.server.client, self.plan.args
        url = str(client.base_url.join("/v1/completions"))
        row = traffic.send(url, args.model, self.plan.vocabulary, args.drain_seconds)
        if "unfinished" in row:
            time.sleep(POLL_SECONDS)  # The server must drop those before another has the GPU.
        return row


def load_in_turn(measurements: list[Measurement], traffic: list[Traffic]) -> Iterator[str]:
    """Yield the arms that failed. The others are still loaded and recorded."""
    gc.collect()
    gc.freeze()  # A full collection would stall the client, and so count as the server's latency.
    for load in [None, *traffic]:
        for measurement in list(measurements):
            try:
                measurement.measure(load) if load else measurement.warm_up()
            except Exception:
                traceback.print_exc()
                yield measurement.arm.name
                if not load:
                    measurements.remove(measurement)
    for measurement in measurements:
        if measurement.run:
            show(measurement.run)
        if not measurement.arm.is_stock and measurement.server.process.poll() is None:
            print(f"mpk_status: {measurement.server.client.get('/v1/mpk/status').text}", flush=True)


def run_wave(plan: Plan, wave: list[Arm], shared: list[str], free_bytes: float) -> list[str]:
    positions = plan.kv_positions(free_bytes / len(wave))
    print(f"Starting {[x.name for x in wave]}, with {positions:,} KV positions each", flush=True)
    command = ["-m", "vllm.entrypoints.cli.main", "serve", plan.args.model, *SERVER.split()]
    command += ["--kv-cache-memory-bytes", str(positions * plan.position_bytes)]
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")]))
    with ExitStack() as stack:
        measurements = []
        for arm in wave:
            scratch = stack.enter_context(tempfile.TemporaryDirectory())
            environment = {"PYTHONPATH": path, **own_cache(scratch)}
            environment |= {} if arm.is_stock else held_in(scratch)
            server = Server([*command, *arm.flags, *shared], environment)
            stack.enter_context(closing(server))
            measurements.append(Measurement(plan, arm, server, positions))
        finish_starting([x.server for x in measurements], plan.args.start_timeout)
        return [*load_in_turn(measurements, plan.traffic)]


def positive(text: str) -> float:
    if not 0 < (value := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return value


def parse() -> tuple[argparse.Namespace, list[str]]:
    """Returns the options, and the servers' flags."""
    parser = argparse.ArgumentParser(
        description=__doc__,
        allow_abbrev=False,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("model", type=model)
    add("--arms", nargs="+", choices=KINDS, default=KINDS, help="the servers")
    add("--rates", nargs="+", type=positive, default=RATES, help="requests a second")
    add("--seconds", nargs="+", type=positive, default=SECONDS, help="for each rate, or for all")
    add("--input-len", type=int, default=1024, help="tokens")
    add("--output-len", type=int, default=256, help="tokens")
    add("--target", type=positive, default=12, help="for --mpk-itl-target")
    add("--batched-tokens", nargs="+", type=int, default=[320], help="each is a tuned arm")
    add("--drain-seconds", type=positive, default=8, help="requests are then cut off")
    add("--memory-gb", type=positive, help="for all servers of a wave, if not all that is free")
    add("--start-timeout", type=positive, default=600, help="seconds")
    args, shared = parser.parse_known_args()
    if len(args.seconds) == 1:
        args.seconds *= len(args.rates)
    if len(args.seconds) != len(args.rates) or len(set(args.rates)) < len(args.rates):
        parser.error("give distinct --rates, and --seconds for each of them or one for all")
    return args, shared


def main() -> None:
    args, shared = parse()
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    on_cpu, plan = use_cpu_if_no_gpu(), Plan(args)
    if args.memory_gb:
        free_bytes = args.memory_gb * 1e9
    else:
        free_bytes = psutil.virtual_memory().available if on_cpu else torch.cuda.mem_get_info()[0]
    failed: list[str] = []
    for wave in waves(compared_arms(args, on_cpu), lambda _: plan.least_bytes, free_bytes):
        failed += run_wave(plan, wave, shared, free_bytes)
    if failed:
        sys.exit(f"These failed, as shown above: {'; '.join(dict.fromkeys(failed))}")


if __name__ == "__main__":
    main()
