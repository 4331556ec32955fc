"""vLLM's two flags that quantise a model. The command line parses them before it imports torch."""

from argparse import ArgumentParser, Namespace
from typing import Any, NamedTuple

# Each choice gives the formats that a checkpoint with this `quantization_config` has.
ONLINE: dict[str, dict[str, Any]] = {
    **{name: {"quant_method": "fp8"} for name in ("fp8", "fp8_per_tensor", "fp8_per_channel")},
    "fp8_per_block": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}


class Precision(NamedTuple):
    quantization: str | None = None  # It applies only to a checkpoint that is not quantised.
    kv_cache_dtype: str = "auto"  # With "auto", the checkpoint decides.

    @staticmethod
    def add_flags(parser: ArgumentParser) -> None:
        parser.add_argument("--quantization", choices=ONLINE, help="as in vllm serve")
        Precision.add_kv_flag(parser)

    @staticmethod
    def add_kv_flag(parser: ArgumentParser) -> None:
        choices = ("auto", "fp8", "fp8_e4m3")
        parser.add_argument(
            "--kv-cache-dtype", choices=choices, default="auto", help="as in vllm serve"
        )

    @staticmethod
    def of(args: Namespace) -> "Precision":
        return Precision(args.quantization, args.kv_cache_dtype)
