"""What to know of a deployment that the megakernel runs, and what else would pay."""

from collections.abc import Iterator
from typing import Any

import torch

from vllm_mpk.engines.vllm import releases, support
from vllm_mpk.engines.vllm.offline.memory_fit import MemoryFit
from vllm_mpk.errors import describe_bytes
from vllm_mpk.targets.gpus import Gpu

_TIGHT_SHARE = 0.1  # vLLM's usual margin and its activations can take this much of a card.


def cautions(config: Any, gpu: Gpu, memory: MemoryFit, max_tokens: int) -> Iterator[str]:
    yield from (f"{x} has never run on real hardware" for x in _untried(config, gpu))
    if untested := releases.forward_only_cause():
        yield f"{untested}, so it gets only the megakernel's forward pass"
    yield from _traffic_on_stock(config, max_tokens)
    if not memory.given_cache_bytes and memory.spare_bytes < _TIGHT_SHARE * gpu.memory_bytes:
        yield (
            f"only {describe_bytes(memory.spare_bytes)} is left for activations and for any "
            "request but one of the greatest length, so vLLM may not start"
        )


def _untried(config: Any, gpu: Gpu) -> Iterator[str]:
    """This follows docs/tested.md."""
    parallel = config.parallel_config
    set_ups = {
        "the megakernel's tensor parallelism across GPUs": parallel.tensor_parallel_size > 1,
        "the megakernel's pipeline parallelism across GPUs": parallel.pipeline_parallel_size > 1,
        "data parallelism with the plugin": parallel.data_parallel_size > 1,
        f"the megakernel on the {gpu.name}": not gpu.is_tested,
    }
    return (name for name, used in set_ups.items() if used)


def _traffic_on_stock(config: Any, max_tokens: int) -> Iterator[str]:
    if support.has_layerwise_connector(config):
        yield "every step would run on stock, because the KV connector works layer by layer"
    drafts = support.num_drafts(config)
    most = max_tokens // (1 + drafts)
    if drafts and most < config.scheduler_config.max_num_seqs:
        yield f"with {drafts} drafts, a step of more than {most} requests runs on stock"


def saved_by_fp8(config: Any, weight_bytes: int) -> int | None:
    """Returns about how much less a step would read with `--quantization fp8`.

    vLLM would leave the head as it is. `weight_bytes` is what a step reads of the target alone.
    """
    model = config.model_config
    if config.quant_config or model.dtype not in (torch.bfloat16, torch.float16):
        return None
    return max(0, weight_bytes - head_bytes(config)) // 2


def head_bytes(config: Any) -> int:
    model, shards = config.model_config, config.parallel_config.tensor_parallel_size
    return model.get_vocab_size() * model.get_hidden_size() // shards * model.dtype.itemsize


def drafter_to_try(config: Any) -> str | None:
    """Returns a method of speculation that needs no other checkpoint, unless it has one already."""
    is_possible = releases.is_tested() and releases.series() > releases.OLDEST
    has_stages = config.parallel_config.pipeline_parallel_size > 1
    if config.speculative_config or has_stages or not is_possible:
        return None
    text = config.model_config.hf_text_config
    keys = "num_nextn_predict_layers", "mtp_num_hidden_layers"
    return "mtp" if any(getattr(text, key, 0) for key in keys) else "ngram"
