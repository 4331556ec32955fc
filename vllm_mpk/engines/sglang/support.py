"""What can be said from SGLang's arguments and its runner. The front end judges the model."""

from typing import Any

from sglang.srt.runtime_context import get_context

from vllm_mpk.errors import UnsupportedError

ATTENTION_BACKENDS = ("fa3", "flashinfer", "triton", "torch_native")
_PARALLELISM = {
    "tp_size": "tensor parallelism",
    "pp_size": "pipeline parallelism",
    "dp_size": "data parallelism",
}
_FEATURES = {
    "quantization": "quantization",
    "speculative_algorithm": "speculative decoding",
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


def require_supported_arguments() -> None:
    given = get_context().resolved_server_args_dict()
    used = {name: feature for name, feature in _PARALLELISM.items() if given[name] > 1}
    used |= {name: feature for name, feature in _FEATURES.items() if given[name]}
    if given["offload_group_size"] > 0:
        used["offload_group_size"] = "weight offloading"
    if given["disaggregation_mode"] != "null":
        used["disaggregation_mode"] = "disaggregation"
    if used:
        name, feature = next(iter(used.items()))
        raise UnsupportedError(f"{feature} (--{name.replace('_', '-')}) is not supported in SGLang")


def require_supported_runner(runner: Any) -> None:
    config = runner.model_config
    features = {
        f"the model uses quantization ({config.quantization})": config.quantization,
        "SGLang's transformers back end is not supported": (
            type(runner.model).__name__.startswith("Transformers")
        ),
        "the model does not decode": not runner.is_generation,
        "multimodal input is not supported": runner.is_multimodal,
        f"the KV cache has its own dtype or quantization ({runner.kv_cache_dtype})": (
            runner.kv_cache_dtype != runner.dtype
        ),
        "a KV pool of its own for sliding windows is not supported "
        "(use --disable-hybrid-swa-memory)": runner.is_hybrid_swa,
    }
    if cause := next((cause for cause, holds in features.items() if holds), None):
        raise UnsupportedError(cause)


def require_plain_pool(runner: Any) -> None:
    """Another back end or pool may give tensors of the same shape another meaning."""
    pool = runner.token_to_kv_pool
    for backend in (runner.prefill_attention_backend_str, runner.decode_attention_backend_str):
        if backend not in ATTENTION_BACKENDS:
            raise UnsupportedError(
                f"the attention back end {backend} is untested (use --attention-backend fa3)"
            )
    if type(pool).__name__ != "MHATokenToKVPool":
        raise UnsupportedError(f"the KV pool {type(pool).__name__} is not supported")
    if pool.kv_cache_layout != "nhd":
        raise UnsupportedError(f"the KV cache layout {pool.kv_cache_layout} is untested")
