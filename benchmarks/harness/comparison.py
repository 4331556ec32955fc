"""A comparison is one model's stock engine and its engine with the plugin, and their figures."""

from argparse import Namespace
from collections import Counter, defaultdict
from itertools import starmap
from typing import Any

from results import Row, counters_of, mixed_tokens, record, share_of_tokens
from transformers import AutoConfig

import vllm_mpk
from harness.adapters import Adapters
from harness.cases import OUTPUT_TOKENS, mean_kv_bytes, positions_needed, variant_of
from harness.fp8_attention import fp8_attention_options
from harness.memory import LEAN_OVERHEAD_BYTES, OVERHEAD_BYTES, SPARE_KV_POSITIONS, weight_bytes
from harness.remote import ARMS, MEGAKERNEL, STOCK, Remote, median_ms_per_token
from harness.shapes import Shapes
from harness.speculation import Speculation
from harness.stock_kernels import delta_net_options
from harness.tables import show
from vllm_mpk.ir.graph import Graph
from vllm_mpk.ir.tiled import Tiled
from vllm_mpk.measure.case import Case
from vllm_mpk.measure.precision import Precision
from vllm_mpk.measure.workload import random_graph
from vllm_mpk.ops.linear import Project
from vllm_mpk.runtime.packing import PackedWeights

LEAN = {"max_num_seqs": 32, "max_num_batched_tokens": 2048}
LEAN_CONTEXT = 4096
STATES_A_REQUEST = 4


class Comparison:
    def __init__(self, model: str, args: Namespace) -> None:
        self.model, self.args, self.speculation = model, args, Speculation.of(args)
        self.graph = random_graph(model, "meta", Precision(kv_cache_dtype=args.kv_cache_dtype))
        self.adapters = Adapters.of(model, args)
        self._copied_bytes = _four_bit_copies(self.graph)
        self._weight_bytes = weight_bytes(self.graph)
        if args.mpk_pack_weights:
            self.graph = (copies := PackedWeights()).pack(self.graph)
            self._copied_bytes += copies.bytes
        self._rows: dict[tuple[Case, str], Row] = defaultdict(dict)
        self._first_token: Row = {}
        self._tensor_bytes: dict[str, list[int]] = {}  # An arm's are from before and after timing.
        self._stock_kernels: dict[str, str] = {}
        self._status: dict[str, Any] = {}

        self._shapes = Shapes(args)

        sized = [(case, OUTPUT_TOKENS) for case in args.cases]
        sized += [(case, self._shapes.tokens) for case in self._shapes.cases]
        self._most_rows = max(case.rows for case, _ in sized)
        config = AutoConfig.from_pretrained(model)
        self._has_tower = hasattr(config, "vision_config")
        context = config.get_text_config().max_position_embeddings
        if args.lean:
            needed = (positions_needed(Case(((1, case.longest),)), n) for case, n in sized)
            context = min(context, max(LEAN_CONTEXT, *needed))
        self._max_model_len = args.max_model_len or context
        positions = max(self._max_model_len, *starmap(positions_needed, sized))
        speculation = self.speculation
        self._drafter_bytes, kv = speculation.drafter_bytes(model) if speculation else (0, 0)
        self._kv_bytes = (positions + SPARE_KV_POSITIONS) * (self.graph.kv_bytes(1) + kv)
        self._kv_bytes += self._state_pool_bytes()

    def _state_pool_bytes(self) -> int:
        """vLLM wants a block for each request that it could run, and a block holds some layers'
        states. A running request has a state for each draft, and more for the prefix cache."""
        drafts = self.speculation.drafts if self.speculation else 0
        states = LEAN["max_num_seqs"] // 2 + self._most_rows * (drafts + STATES_A_REQUEST)
        return states * self.graph.state_bytes // 2  # A step both reads and writes a state.

    @property
    def engine_bytes(self) -> float:
        """Estimate the mean GPU memory of the two engines. Only one of them holds copies."""
        weights = self._weight_bytes + self._copied_bytes / len(ARMS)
        overhead = LEAN_OVERHEAD_BYTES if self.args.lean else OVERHEAD_BYTES
        if self.adapters:
            overhead += self.adapters.count * self.adapters.bytes_each
        return weights + self._drafter_bytes + self._kv_bytes + overhead

    def options(self, arm: str) -> dict[str, Any]:
        """The KV cache just holds the cases, so that engines can share the GPU."""
        options = {
            "kv_cache_dtype": self.args.kv_cache_dtype,
            "max_model_len": self._max_model_len,
            "kv_cache_memory_bytes": self._kv_bytes,
            "gpu_memory_utilization": 0.01,  # vLLM would only check that this much is free.
        }
        if self.graph.kv_scales:
            options |= fp8_attention_options()
        if self.speculation:
            options |= self.speculation.options(self.model)
        if self.adapters:
            options |= self.adapters.options()
        if self._has_tower:
            options["language_model_only"] = True
        rows = max(LEAN["max_num_seqs"], self._most_rows)
        if self.graph.states:
            options |= {"max_num_seqs": rows, **delta_net_options()}
        if self.args.lean:
            options |= {**LEAN, "max_num_seqs": rows}
        packs = self.args.mpk_pack_weights
        if (packs or self.graph.states) and "load_format" not in options:
            options["model_loader_extra_config"] = {"seeded": True}
        if arm == STOCK:
            return options
        chosen = {"force": self.args.force, "pack_weights": packs, "penalties": self.args.penalties}
        return options | vllm_mpk.engine_args(**chosen)

    def time(self, arms: dict[str, Remote], bandwidth: float) -> None:
        """Time one arm, or both alternately. Once both have been timed, the run is recorded."""
        before = {name: arm("call_worker", "tensor_bytes") for name, arm in arms.items()}
        for arm in arms.values() if self.graph.mixtures else ():
            arm("call_worker", "sharpen_attention")
        for case in self.args.cases:
            for sampling in self.args.samplings:
                row = self._rows[case, sampling]
                row |= {"case": str(case), "sampling": sampling}
                row |= self._time_case(arms, case, sampling, bandwidth)
                print(row, flush=True)
        if STOCK in arms:
            self._stock_kernels = arms[STOCK]("call_worker", "stock_kernels")
        if MEGAKERNEL in arms:
            self._status = arms[MEGAKERNEL]("status")
            print(f"mpk_status: {self._status}", flush=True)
        for name, arm in arms.items():
            self._tensor_bytes[name] = [before[name], arm("call_worker", "tensor_bytes")]
            if self.args.first_token:
                self._first_token[f"{name}_ms"] = arm("median_first_token_ms")
        if len(self._tensor_bytes) == len(ARMS):
            self._record(bandwidth)
        self._shapes.time(arms, self.args.repeats, self.model, self.variant)

    def record_start_up(self, plugin: Remote) -> None:
        """Takes a second engine with the plugin, which has found the first one's caches."""
        rows = [_start_up(self._status), _start_up(plugin("status"))]
        print(*rows, sep="\n", flush=True)
        counters, memory = counters_of(self._status), self._plugin_mb
        show(record("start_up", self.model, rows, counters, self.variant, plugin_mb=memory))

    @property
    def variant(self) -> str:
        precision = variant_of(self.graph, "packed" * self.args.mpk_pack_weights)
        return ", ".join(str(x) for x in (precision, self.adapters, self.speculation) if x)

    @property
    def _plugin_mb(self) -> float:
        pairs = zip(self._tensor_bytes[STOCK], self._tensor_bytes[MEGAKERNEL], strict=True)
        return max(ours - stock for stock, ours in pairs) / 1e6

    def _time_case(
        self, arms: dict[str, Remote], case: Case, sampling: str, bandwidth: float
    ) -> Row:
        graph, plugin = self.graph, arms.get(MEGAKERNEL)
        earlier_work = _decode_work(plugin) if plugin and graph.mixtures else Counter[str]()
        before = plugin("status") if plugin else {}
        earlier = {name: arm("acceptance") for name, arm in arms.items() if self.speculation}
        times = median_ms_per_token([*arms.values()], case, sampling, self.args.repeats)
        row = {f"{name}_ms": ms for name, ms in zip(arms, times, strict=True)}
        for name, (rounds, accepted) in earlier.items():
            all_rounds, all_accepted = arms[name]("acceptance")
            row[f"{name}_length"] = 1 + (all_accepted - accepted) / (all_rounds - rounds)
        if not plugin:
            return row
        after, step_bytes = plugin("status"), float(graph.weight_bytes)
        row["megakernel_share"] = share_of_tokens(before, after)
        if self.speculation:
            return row
        if graph.mixtures and (work := _decode_work(plugin) - earlier_work)["tokens"]:
            experts = work["experts"] / (work["tokens"] / case.rows)
            row["experts_per_layer"] = experts / len(graph.mixtures)
            step_bytes = graph.weight_bytes_with(experts)
        if self.adapters:
            step_bytes += min(case.rows, self.adapters.count) * self.adapters.bytes_each
        context_bytes = mean_kv_bytes(graph, case) + case.rows * graph.state_bytes
        return row | {"floor_ms": (step_bytes + context_bytes) / bandwidth}

    def _record(self, bandwidth: float) -> None:
        status, variant = self._status, self.variant
        details = {
            "bandwidth_tb_s": bandwidth / 1e9,
            "usual_burst": max(status["bursts"], key=status["bursts"].get, default=None),
            "tokens_on_stock": sum(status["fallbacks"].values()),
            "startup_error": max(status["program"]["self_check"].values()),
            "routing": "forced" if self.args.force else "routed",
            "plugin_mb": self._plugin_mb,
            **{f"{kind}_backend": names for kind, names in self._stock_kernels.items()},
        }
        counters = counters_of(status)
        if dynamic_tasks := status["tasks"]["dynamic"]:
            counters["dynamic tasks"] = dynamic_tasks
        if self.adapters:
            counters["launches with an adapter"] = status.get("lora_launches", 0)
        benchmark = "experts" if self.graph.mixtures else "engine"
        if self.speculation:
            benchmark = "speculation"
            details["acceptance"] = self.speculation.acceptance
            counters["launches that drafted"] = sum(status["bursts"].values())
        show(record(benchmark, self.model, [*self._rows.values()], counters, variant, **details))
        if self._first_token:
            show(record("first_token", self.model, [self._first_token], counters, variant))


def _decode_work(plugin: Remote) -> Counter[str]:
    """Counts the megakernel's tokens and experts, but for those of the steps with a prompt."""
    status = plugin("status")
    return Counter(
        tokens=status["tokens"] - mixed_tokens(status),
        experts=status["experts"] - plugin("call_worker", "experts_for_prompts"),
    )


def _start_up(status: dict[str, Any]) -> Row:
    """The plugin times the phases that it adds to a start."""
    phases, is_cold = status["start_up"], status["program"]["kernels"]["compiled"] > 0
    return {
        "cache": "cold" if is_cold else "warm",
        "seconds": sum(phases.values()),
        "phases": phases,
    }


def _four_bit_copies(graph: Graph) -> int:
    """Returns the bytes of the 4-bit weights that the plugin cannot read in place."""
    dense = (
        x for x in graph.nodes if isinstance(x, Project) and isinstance(x.weight.format, Tiled)
    )
    mixtures = (x for x in graph.mixtures if isinstance(x.down_format, Tiled))
    experts = sum(x.experts * x.bytes_each(graph.dtype) for x in mixtures)
    return experts + sum(x.dense_bytes(graph.dtype) for x in dense)
