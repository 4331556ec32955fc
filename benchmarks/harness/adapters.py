"""Seeded LoRA adapters on a model's seven projections, as PEFT saves them."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn

from vllm_mpk.measure.workload import random_model

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
SCALE = 2  # PEFT multiplies an adapter's product by its alpha over its rank.
GAIN = 0.01  # The projections of vLLM's random weights have a gain of about 0.04.


class Adapters:
    """A comparison may give both of its engines the same adapters, which requests take in turn."""

    def __init__(self, model: str, count: int, rank: int) -> None:
        self.count, self.rank, self._scratch = count, rank, TemporaryDirectory()
        self._folders = [Path(self._scratch.name, str(seed)) for seed in range(count)]
        shapes = random_model(model, "meta")
        for seed, folder in enumerate(self._folders):
            factors = write_adapter(shapes, folder, rank, seed, GAIN)
        self.bytes_each = sum(x.nbytes for x in factors.values())

    @staticmethod
    def add_flags(parser: ArgumentParser) -> None:
        parser.add_argument("--adapters", type=int, help="give the requests so many LoRA adapters")
        parser.add_argument("--lora-rank", type=int, default=16, help="default: %(default)s")

    @staticmethod
    def of(model: str, args: Namespace) -> "Adapters | None":
        return Adapters(model, args.adapters, args.lora_rank) if args.adapters else None

    def __str__(self) -> str:
        return f"{self.count} LoRA adapter{'s' * (self.count > 1)} of rank {self.rank}"

    def options(self) -> dict[str, Any]:
        """Return further options of an `Arm`."""
        slots = {"enable_lora": True, "max_loras": self.count, "max_lora_rank": self.rank}
        return {**slots, "adapters": [*map(str, self._folders)]}


def write_adapter(
    model: nn.Module,
    folder: Path,
    rank: int,
    seed: int,
    gain: float,
    targets: Sequence[str] = PROJECTIONS,
) -> dict[str, torch.Tensor]:
    """Return the A and B of each module, under their names in the file.

    The adapter's output is about `gain` times its input. Only the model's shapes are read, and the
    values are exact in bfloat16.
    """
    generator, factors = torch.Generator().manual_seed(seed), {}
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and name.endswith(tuple(targets)):
            a = torch.randn(rank, layer.in_features, generator=generator) * layer.in_features**-0.5
            b = torch.randn(layer.out_features, rank, generator=generator) * rank**-0.5
            factors[f"base_model.model.{name}.lora_A.weight"] = a.bfloat16()
            factors[f"base_model.model.{name}.lora_B.weight"] = (b * gain / SCALE).bfloat16()
    folder.mkdir(parents=True, exist_ok=True)
    save_file(factors, folder / "adapter_model.safetensors")
    config = {"r": rank, "lora_alpha": SCALE * rank, "target_modules": list(targets)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return factors
