"""The flags that choose a model's formats. The command line parses them before it imports torch."""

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
    pack_weights: bool = False
    copy_weights: bool = False

    @staticmethod
    def add_flags(parser: ArgumentParser) -> None:
        parser.add_argument("--quantization", choices=ONLINE, help="as in vllm serve")
        Precision.add_kv_flag(parser)
        parser.add_argument(
            "--mpk-pack-weights", action="store_true", help="pack bf16 weights, as in vllm serve"
        )
        parser.add_argument(
            "--copy-weights",
            action="store_true",
            help="copy 4-bit weights, as for an engine that does not use Machete",
        )

    @staticmethod
    def add_kv_flag(parser: ArgumentParser) -> None:
        choices = ("auto", "fp8", "fp8_e4m3")
        parser.add_argument(
            "--kv-cache-dtype", choices=choices, default="auto", help="as in vllm serve"
        )

    @staticmethod
    def of(args: Namespace) -> "Precision":
        return Precision(
            args.quantization, args.kv_cache_dtype, args.mpk_pack_weights, args.copy_weights
        )
