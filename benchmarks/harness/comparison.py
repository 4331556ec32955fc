"""A comparison is one model's stock engine and its engine with the plugin, and their figures."""

from argparse import Namespace
from collections import defaultdict
from typing import Any

from results import Row, counters_of, record
from transformers import AutoConfig

import vllm_mpk
from harness.adapters import Adapters
from harness.cases import mean_kv_bytes, positions_needed, variant_of
from harness.fp8_attention import fp8_attention_options
from harness.remote import Remote, median_ms_per_token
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

STOCK, MEGAKERNEL = ARMS = "stock", "megakernel"
LEAN = {"max_num_seqs": 32, "max_num_batched_tokens": 2048}
LEAN_CONTEXT = 4096
SPARE_KV_POSITIONS = 1024
STATES_A_REQUEST = 4
# An engine takes about this much beside its weights and KV cache, for its CUDA context, graphs,
# activations and logits.
OVERHEAD_BYTES, LEAN_OVERHEAD_BYTES = 5.5e9, 2.8e9


class Comparison:
    def __init__(self, model: str, args: Namespace) -> None:
        self.model, self.args, self.speculation = model, args, Speculation.of(args)
        self.graph = random_graph(model, "meta", Precision(kv_cache_dtype=args.kv_cache_dtype))
        self.adapters = Adapters.of(model, args)
        self._copied_bytes = _four_bit_copies(self.graph)
        self._weight_bytes = self.graph.weight_bytes_with(
            sum(x.experts for x in self.graph.mixtures)
        )
        if args.mpk_pack_weights:
            self.graph = (copies := PackedWeights()).pack(self.graph)
            self._copied_bytes += copies.bytes
        self._rows: dict[tuple[Case, str], Row] = defaultdict(dict)
        self._first_token: Row = {}
        self._tensor_bytes: dict[str, list[int]] = {}  # An arm's are from before and after timing.
        self._stock_kernels: dict[str, str] = {}
        self._status: dict[str, Any] = {}

        config = AutoConfig.from_pretrained(model)
        self._has_tower = hasattr(config, "vision_config")
        context = config.get_text_config().max_position_embeddings
        if args.lean:
            needed = (positions_needed(Case(((1, case.longest),))) for case in args.cases)
            context = min(context, max(LEAN_CONTEXT, *needed))
        self._max_model_len = args.max_model_len or context
        positions = max(self._max_model_len, *map(positions_needed, args.cases))
        speculation = self.speculation
        self._drafter_bytes, kv = speculation.drafter_bytes(model) if speculation else (0, 0)
        self._kv_bytes = (positions + SPARE_KV_POSITIONS) * (self.graph.kv_bytes(1) + kv)
        self._kv_bytes += self._state_pool_bytes()

    def _state_pool_bytes(self) -> int:
        """vLLM wants a block for each request that it could run, and a block holds some layers'
        states. A running request has a state for each draft, and more for the prefix cache."""
        rows = max(case.rows for case in self.args.cases)
        drafts = self.speculation.drafts if self.speculation else 0
        states = LEAN["max_num_seqs"] // 2 + rows * (drafts + STATES_A_REQUEST)
        return states * self.graph.state_bytes // 2  # A step both reads and writes a state.

    @property
    def engine_bytes(self) -> float:
        """Estimate the mean GPU memory of the two engines. Only one of them holds copies."""
        graph = self.graph
        weights = self._weight_bytes + self._copied_bytes / len(ARMS)
        embedding = graph.logits.size * graph.hidden.size * graph.dtype.itemsize
        overhead = LEAN_OVERHEAD_BYTES if self.args.lean else OVERHEAD_BYTES
        if self.adapters:
            overhead += self.adapters.count * self.adapters.bytes_each
        return weights + embedding + self._drafter_bytes + self._kv_bytes + overhead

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
        rows = max(LEAN["max_num_seqs"], *(case.rows for case in self.args.cases))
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
        chosen |= {"wide": self.args.mpk_wide, "lora": bool(self.adapters)}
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

    def _time_case(
        self, arms: dict[str, Remote], case: Case, sampling: str, bandwidth: float
    ) -> Row:
        graph, plugin = self.graph, arms.get(MEGAKERNEL)
        before = plugin("status") if plugin else {}
        earlier = {name: arm("acceptance") for name, arm in arms.items() if self.speculation}
        times = median_ms_per_token([*arms.values()], case, sampling, self.args.repeats)
        row = {f"{name}_ms": ms for name, ms in zip(arms, times, strict=True)}
        for name, (rounds, accepted) in earlier.items():
            all_rounds, all_accepted = arms[name]("acceptance")
            row[f"{name}_length"] = 1 + (all_accepted - accepted) / (all_rounds - rounds)
        if not plugin:
            return row
        after, weight_bytes = plugin("status"), float(graph.weight_bytes)
        if self.speculation:
            ours = after["tokens"] - before["tokens"]
            on_stock = sum(after["fallbacks"].values()) - sum(before["fallbacks"].values())
            return row | {"megakernel_share": ours / (ours + on_stock)}
        if graph.mixtures and (tokens := after["tokens"] - before["tokens"]):
            experts = (after["experts"] - before["experts"]) / (tokens / case.rows)
            row["experts_per_layer"] = experts / len(graph.mixtures)
            weight_bytes = graph.weight_bytes_with(experts)
        if self.adapters:
            weight_bytes += min(case.rows, self.adapters.count) * self.adapters.bytes_each
        context_bytes = mean_kv_bytes(graph, case) + case.rows * graph.state_bytes
        return row | {"floor_ms": (weight_bytes + context_bytes) / bandwidth}

    def _record(self, bandwidth: float) -> None:
        status, variant = (
            self._status,
            variant_of(self.graph, "packed" * self.args.mpk_pack_weights),
        )
        pairs = zip(self._tensor_bytes[STOCK], self._tensor_bytes[MEGAKERNEL], strict=True)
        details = {
            "bandwidth_tb_s": bandwidth / 1e9,
            "usual_burst": max(status["bursts"], key=status["bursts"].get, default=None),
            "tokens_on_stock": sum(status["fallbacks"].values()),
            "startup_error": max(status["program"]["self_check"].values()),
            "plugin_mb": max(ours - stock for stock, ours in pairs) / 1e6,
            **{f"{kind}_backend": names for kind, names in self._stock_kernels.items()},
        }
        counters = counters_of(status)
        if dynamic_tasks := status["tasks"]["dynamic"]:
            counters["dynamic tasks"] = dynamic_tasks
        if self.args.mpk_wide:
            variant = ", ".join(filter(None, [variant, "wide steps"]))
        if self.adapters:
            variant = ", ".join(filter(None, [variant, str(self.adapters)]))
            counters["launches with an adapter"] = status.get("lora_launches", 0)
        benchmark = "experts" if self.graph.mixtures else "engine"
        if self.speculation:
            benchmark = "speculation"
            variant = ", ".join(filter(None, [variant, str(self.speculation)]))
            details["acceptance"] = self.speculation.acceptance
            counters["launches that drafted"] = sum(status["bursts"].values())
        show(record(benchmark, self.model, [*self._rows.values()], counters, variant, **details))
        if self._first_token:
            show(record("first_token", self.model, [self._first_token], counters, variant))


def _four_bit_copies(graph: Graph) -> int:
    """Returns the bytes of the 4-bit weights that the plugin cannot read in place."""
    dense = (
        x for x in graph.nodes if isinstance(x, Project) and isinstance(x.weight.format, Tiled)
    )
    mixtures = (x for x in graph.mixtures if isinstance(x.down_format, Tiled))
    experts = sum(x.experts * x.bytes_each(graph.dtype) for x in mixtures)
    return experts + sum(x.dense_bytes(graph.dtype) for x in dense)
