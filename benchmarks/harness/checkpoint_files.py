"""Reads and writes a checkpoint's files, and lists the modules that can be quantised."""

import json
import re
import shutil
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

HEAD_AND_ROUTERS = "lm_head|gate$"  # Published checkpoints leave these in 16 bits.
FUSED = {"q_proj": "qkv", "k_proj": "qkv", "v_proj": "qkv"}
FUSED |= dict.fromkeys(["gate_proj", "up_proj", "w1", "w3"], "gate_up")

Tensors = dict[str, torch.Tensor]


def read(folder: Path | str) -> Tensors:
    if not (files := sorted(Path(folder).glob("*.safetensors"))):
        raise FileNotFoundError(f"{folder} has no safetensors files")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def write(
    source: Path | str, target: Path | str, tensors: Tensors, quantization: Any = None
) -> None:
    """The tokenizer and the settings are the source's."""
    source, target = Path(source), Path(target)
    target.mkdir(parents=True, exist_ok=True)
    for file in source.iterdir():
        if file.suffix in (".json", ".txt", ".jinja", ".model") and ".index" not in file.name:
            shutil.copyfile(file, target / file.name)
    if quantization:
        config = json.loads((source / "config.json").read_text())
        config["quantization_config"] = quantization
        (target / "config.json").write_text(json.dumps(config, indent=2))
    save_file(tensors, target / "model.safetensors", {"format": "pt"})


def load_model(folder: Path | str) -> Any:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model.eval().requires_grad_(False)


def linear_modules(tensors: Tensors) -> list[str]:
    matrices = [name for name, x in tensors.items() if x.dim() == 2 and "embed" not in name]
    return [name.removesuffix(".weight") for name in matrices]


def ignored(tensors: Tensors, quantized: Sequence[str]) -> list[str]:
    plain = {"lm_head", *linear_modules(tensors)} - set(quantized)
    mixtures = {x.partition(".experts.")[0] + ".experts" for x in plain if ".experts." in x}
    return sorted(plain | mixtures)


def joined_modules(tensors: Tensors, keep: str) -> list[list[str]]:
    """Returns the modules that vLLM joins into each matrix, unless one matches `keep`."""
    groups = defaultdict(list)
    for module in linear_modules(tensors):
        parent, _, name = module.rpartition(".")
        groups[parent, FUSED.get(name, name)].append(module)
    return [x for x in groups.values() if not any(re.search(keep, module) for module in x)]
