"""Stored tunings: one JSON file for each model's shapes on each kind of GPU."""

import hashlib
import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

from vllm_mpk.compiler.tuning import Tuning, untuned
from vllm_mpk.ir.formats import PLAIN
from vllm_mpk.ir.graph import Graph
from vllm_mpk.ops.experts import Mixture
from vllm_mpk.ops.linear import Project
from vllm_mpk.runtime.cache import cache_folder, write_atomically
from vllm_mpk.targets.gpus import Gpu

FORMAT = 1

logger = logging.getLogger(__name__)


def tuning_path(graph: Graph, gpu: Gpu | None = None) -> Path:
    digest = hashlib.sha256(json.dumps(_key(graph, gpu)).encode()).hexdigest()
    return cache_folder() / "tunings" / f"{digest[:16]}.json"


def store_tuning(graph: Graph, tuning: Tuning, gpu: Gpu | None = None) -> None:
    record = {"format": FORMAT, "key": _key(graph, gpu), "tuning": asdict(tuning)}
    write_atomically(tuning_path(graph, gpu), json.dumps(record, indent=2).encode())


def load_tuning(graph: Graph, gpu: Gpu | None = None) -> Tuning:
    """Loads the tuning for this GPU, or else for the device that holds the weights."""
    path = tuning_path(graph, gpu)
    try:
        return _read(json.loads(path.read_bytes()), _key(graph, gpu))
    except FileNotFoundError:
        return untuned(graph, gpu)
    except (OSError, ValueError, TypeError) as error:
        logger.warning("Ignoring the tuning in %s: %s", path, error)
        return untuned(graph, gpu)


def _read(record: object, key: dict[str, Any]) -> Tuning:
    match record:
        case {"format": version} if version != FORMAT:
            raise ValueError(f"its format is {version!r}, and this release reads {FORMAT}")
        case {"format": _, "key": other} if other != key:
            raise ValueError("it is for another model or GPU")
        case {"format": _, "key": _, "tuning": dict(choices)}:
            return Tuning(**choices)
    raise ValueError("it does not hold a format, a key and a tuning")


def _key(graph: Graph, gpu: Gpu | None = None) -> dict[str, Any]:
    """Engines join projections and pad the vocabulary. None of this depends on how."""
    layers = graph.attentions
    gpu = gpu or Gpu.at(graph.device)
    key = {
        "device": f"{gpu.name}, {gpu.sms} SMs" if gpu else graph.device.type,
        "layers": len(layers),
        "heads": sorted({x.heads for x in layers}),
        "kv_heads": sorted({x.kv_heads for x in layers}),
        "head_sizes": sorted({x.head_size for x in layers}),
        "depths": sorted({node.input.size for node in graph.nodes if isinstance(node, Project)}),
        "hidden_size": graph.hidden.size,
        "vocabulary": graph.logits.size,
    }
    mixtures = {(x.experts, x.top_k, x.inner) for x in graph.mixtures}
    formats = {node.weight.format for node in graph.nodes if isinstance(node, Project | Mixture)}
    # A model without these has none of them in its key.
    extras = {
        "experts": sorted(map(list, mixtures)),
        "formats": sorted(x.name for x in formats - {PLAIN}),
        "state_layers": len(graph.states),
        "fp8_kv": bool(graph.kv_scales),
    }
    return key | {name: value for name, value in extras.items() if value}
