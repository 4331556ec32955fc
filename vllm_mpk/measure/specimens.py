"""Small seeded models that between them have each weight format and each kind of layer."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from vllm_mpk.ir.formats import FP8_BLOCKS, FP8_ROWS, WeightFormat
from vllm_mpk.ir.fp4 import MXFP4, NVFP4
from vllm_mpk.ir.graph import Graph
from vllm_mpk.ir.int4 import Int4, Machete
from vllm_mpk.measure.case import Case
from vllm_mpk.measure.quantizing import quantize
from vllm_mpk.measure.workload import BLOCK_SIZE, traced
from vllm_mpk.runtime.packing import PackedWeights

# A row of weights fills one ring stage, and part of the next.
_SHAPES = {
    "num_hidden_layers": 2,
    "hidden_size": 1152,
    "intermediate_size": 640,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "vocab_size": 1024,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


@dataclass(frozen=True)
class Specimen:
    """Each further row limit, and a long context, costs kernels to compile."""

    name: str
    family: str = "qwen3"
    config: Mapping[str, Any] = field(default_factory=dict)
    dtype: torch.dtype = torch.bfloat16
    formats: Mapping[str, WeightFormat] = field(default_factory=dict)  # A key is part of a path.
    is_packed: bool = False
    kv_cache_dtype: str = "auto"
    rows: int = 8
    queries: int = 1
    blocks: int = 3  # No request has more of them.

    @property
    def case(self) -> Case:
        """The lengths are ragged, and each last block has room for a burst."""
        requests = range(self.rows // self.queries)
        return Case(tuple((1, BLOCK_SIZE * (7 * i % self.blocks) + 4 + i) for i in requests))

    def graph(self, device: str = "cpu") -> Graph:
        config = AutoConfig.for_model(self.family, **{**_SHAPES, **self.config})
        with torch.random.fork_rng(devices=[]), torch.device(device):
            torch.default_generator.manual_seed(0)
            model = AutoModelForCausalLM.from_config(config, dtype=self.dtype).eval()
        quantize(model, self._format_of)
        graph = traced(model, self.kv_cache_dtype)
        if self.is_packed:
            graph = PackedWeights().pack(graph)
        context = self.blocks * BLOCK_SIZE
        return replace(graph, max_rows=self.rows, max_queries=self.queries, max_context=context)

    def _format_of(self, path: str) -> WeightFormat | None:
        return next((format for part, format in self.formats.items() if part in path), None)


SPECIMENS = (
    Specimen("bf16", rows=32, blocks=11),
    Specimen("FP8", formats={"mlp": FP8_BLOCKS, "proj": FP8_ROWS}, kv_cache_dtype="fp8", rows=16),
    Specimen(
        "4-bit and packed",
        formats={"o_proj": NVFP4, "down_proj": Int4.of(64, True), "mlp": Machete.of(128, True)},
        is_packed=True,
        rows=16,
    ),
    Specimen(
        "experts",
        "qwen3_moe",
        {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
        formats={"1.mlp.experts": MXFP4},
        rows=32,
    ),
    Specimen(
        "drafts in float16",
        "gemma2",
        {"sliding_window": 24, "query_pre_attn_scalar": 128},
        dtype=torch.float16,
        queries=2,
    ),
    Specimen(
        "gated delta net",
        "qwen3_5_text",
        {
            "layer_types": ["linear_attention", "full_attention"],
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
        },
    ),
    Specimen("short convolution", "lfm2", {"layer_types": ["conv", "full_attention"]}),
)

# This has eight of Qwen3-8B's layers, and a head in proportion. Memory bounds its steps.
TIMED = Specimen(
    "8 layers of Qwen3-8B",
    config={
        "num_hidden_layers": 8,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 32768,
    },
    rows=1,
)
