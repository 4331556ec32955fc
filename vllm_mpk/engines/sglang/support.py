"""What can be said from SGLang's arguments and its runner. The front end judges the model."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from sglang.srt.runtime_context import get_context, get_model

from vllm_mpk import _C
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.formats import FP8

ATTENTION_BACKENDS = ("fa3", "flashinfer", "triton", "torch_native")
QUANTIZATIONS = ("fp8", "w8a8_fp8", "compressed-tensors")  # Their layers must hold FP8 values.
CHAIN_DRAFTERS = ("EAGLE", "EAGLE3", "STANDALONE")  # SGLang pads an n-gram's chain into a tree.
_PARALLELISM = {
    "tp_size": "tensor parallelism",
    "pp_size": "pipeline parallelism",
    "dp_size": "data parallelism",
}
_FEATURES = {
    "speculative_adaptive": "a varying number of drafts",
    "enable_multi_layer_eagle": "a drafter of several layers",
    "quantization_param_path": "a file of KV scales",
    "dllm_algorithm": "diffusion decoding",
    "enable_lora": "LoRA",
    "lora_paths": "LoRA",
    "cpu_offload_gb": "weight offloading",
    "enable_paged_experts": "paging of experts",
    "enable_memory_saver": "the memory saver",
    "enable_unified_memory": "unified memory",
    "enable_hierarchical_cache": "the hierarchical cache",
    "enable_lmcache": "LMCache",
    "enable_flexkv": "FlexKV",
    "enable_deterministic_inference": "deterministic inference",
    "rl_on_policy_target": "on-policy RL",
    "enable_fp32_lm_head": "a float32 head",
    "enable_eplb": "balancing of experts",
    "expert_distribution_recorder_mode": "recording of experts",
    "enable_return_routed_experts": "returning routed experts",
    "forward_hooks": "hooking the model's modules",
    "debug_tensor_dump_output_folder": "dumping tensors",
    "enable_nvidia_megakernel": "SGLang's own megakernel",
}


def argument_causes() -> Iterator[str]:
    given = get_context().resolved_server_args_dict()
    used = {name: feature for name, feature in _PARALLELISM.items() if given[name] > 1}
    used |= {name: feature for name, feature in _FEATURES.items() if given[name]}
    if given["offload_group_size"] > 0:
        used["offload_group_size"] = "weight offloading"
    if given["disaggregation_mode"] != "null":
        used["disaggregation_mode"] = "disaggregation"
    if given["kv_cache_dtype"] == "mxfp8":
        used["kv_cache_dtype"] = "an MXFP8 KV cache"
    for name, feature in used.items():
        yield f"{feature} is not supported in SGLang (drop --{name.replace('_', '-')})"
    if given["speculative_algorithm"]:
        yield from _speculation_causes(given)


def _speculation_causes(given: dict[str, Any]) -> Iterator[str]:
    if (algorithm := given["speculative_algorithm"]) not in CHAIN_DRAFTERS:
        remedy = f"use --speculative-algorithm {' or '.join(CHAIN_DRAFTERS)}"
        yield f"speculation by {algorithm} is not supported in SGLang ({remedy})"
    elif given["speculative_eagle_topk"] != 1:
        yield "a tree of drafts is not supported (use --speculative-eagle-topk 1)"
    elif not 1 < queries() <= _C.MAX_ROWS:
        yield f"--speculative-num-draft-tokens must be from 2 to {_C.MAX_ROWS}"


def queries() -> int:
    """A request brings so many tokens to a decode step: its last one, and any drafts."""
    given = get_context().resolved_server_args_dict()
    return given["speculative_num_draft_tokens"] if given["speculative_algorithm"] else 1


def speculation() -> dict[str, Any] | None:
    """The result has the keys that the status has."""
    if not (method := get_context().resolved_server_args_dict()["speculative_algorithm"]):
        return None
    cause = "SGLang keeps its own drafter"
    return {"method": method.lower(), "drafts": queries() - 1, "verification_only": cause}


def model_causes(config: Any, kv_dtype: torch.dtype) -> Iterator[str]:
    """Takes SGLang's configuration of the model."""
    features = {
        f"quantization by {config.quantization} is not supported in SGLang (use FP8)": (
            config.quantization not in (None, *QUANTIZATIONS)
        ),
        "quantized weights that load during start-up are not supported "
        "(drop --startup-weight-load-mode)": (
            config.quantization and get_model().is_startup_weight_load_overlap
        ),
        "the model does not decode": not config.is_generation,
        "multimodal input is not supported": config.is_multimodal,
        f"a KV cache of {kv_dtype} is not supported (use --kv-cache-dtype auto or fp8_e4m3)": (
            kv_dtype not in (config.dtype, FP8)
        ),
        "a KV pool of its own for sliding windows is not supported "
        "(use --disable-hybrid-swa-memory)": config.is_hybrid_swa,
    }
    return (cause for cause, holds in features.items() if holds)


def backend_causes(backends: Iterable[str]) -> Iterator[str]:
    for backend in dict.fromkeys(backends):
        if backend not in ATTENTION_BACKENDS:
            yield f"the attention back end {backend} is untested (use --attention-backend fa3)"


def require_plain_pool(runner: Any) -> None:
    """Another back end or pool may give tensors of the same shape another meaning."""
    pool = runner.token_to_kv_pool
    backends = runner.prefill_attention_backend_str, runner.decode_attention_backend_str
    if cause := next(backend_causes(backends), None):
        raise UnsupportedError(cause)
    if type(pool).__name__ != "MHATokenToKVPool":
        raise UnsupportedError(f"the KV pool {type(pool).__name__} is not supported")
    if pool.kv_cache_layout != "nhd":
        raise UnsupportedError(f"the KV cache layout {pool.kv_cache_layout} is untested")
