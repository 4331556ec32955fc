"""Judges what vLLM's configuration alone can tell. The front end judges the model itself."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import vllm
from vllm.platforms import current_platform

from vllm_mpk import _C
from vllm_mpk.engines.vllm import patches, quantization, releases
from vllm_mpk.engines.vllm.settings import ITL_FLAG, PACK_FLAG, SCHEDULER, Settings
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.graph import Graph
from vllm_mpk.runtime.decoder import require_dtype
from vllm_mpk.serving import flags
from vllm_mpk.targets import target_for

# vLLM joins the first two, over one cache, for a model whose image tokens see each other.
ATTENTION_BACKENDS = ("FLASH_ATTN", "TRITON_ATTN", "TRITON_FLASH_ATTN", "CPU_ATTN")
FP8_KV_DTYPES = ("fp8", "fp8_e4m3")
NGRAM_METHODS = ("ngram", "ngram_gpu")
_REMEDIES = {  # A feature without one is the model's own, and no flag removes it.
    "expert parallelism": "drop --enable-expert-parallel and --enable-eplb",
    "data parallelism, which shards the experts,": "run a server for each replica",
    "LoRA with experts": "on vLLM 0.36, leave the experts out by --lora-target-modules",
    "prompt embedding input": "drop --enable-prompt-embeds",
    "weight offloading": "drop --cpu-offload-gb and --offload-group-size",
    "auxiliary model output": "drop --aux-output-config",
    "batch invariance (VLLM_BATCH_INVARIANT)": "unset it",
    "pipeline parallelism with recurrent state": "use --tensor-parallel-size",
    "video pruning": "drop --video-pruning-rate",
    "speculation with a multimodal model, other than by n-gram,": "use the method ngram",
    "tensor parallelism across nodes": "use --pipeline-parallel-size across them",
    "context parallelism": "drop the --*-context-parallel-size flags",
    "batch-sharded sampling": "drop --enable-batch-sharded-sampling",
}


def refusal(cause: UnsupportedError | str) -> UnsupportedError:
    return flags.refusal(cause, "vLLM", "--mpk-fallback (in Python, fallback=True)")


def refusal_cause(config: Any) -> str | None:
    """Returns why the megakernel cannot run this on the device that vLLM is using."""
    if cause := next(releases.refusal_causes(), None):
        return cause
    gpu = None
    if current_platform.is_cuda():
        gpu = current_platform.get_device_name(), current_platform.get_device_capability()
    elif not current_platform.is_cpu():
        return f"the device is {current_platform.device_name}, not an NVIDIA GPU"
    return next(causes(config, gpu), None)


def causes(config: Any, gpu: tuple[str, tuple[int, int]] | None) -> Iterator[str]:
    """Gives each cause of a refusal, on the GPU of this name and capability, or else on the CPU."""
    try:
        yield from _config_causes(config)
    except AttributeError as error:
        if not (untested := releases.forward_only_cause()):
            raise
        yield f"{untested}, and its configuration has changed ({error})"
    if gpu and config.parallel_config.tensor_parallel_size > 1:
        yield from _peer_access_causes(config.parallel_config)
    dtype, device = config.model_config.dtype, "cuda" if gpu else "cpu"
    checks: dict[str, Callable[[], object]] = {
        "use --dtype bfloat16": partial(require_dtype, dtype, device)
    }
    if gpu:
        checks["use another card"] = partial(target_for, *gpu)
    for remedy, check in checks.items():
        try:
            check()
        except UnsupportedError as cause:
            yield f"{cause} ({remedy})"


def has_wider_head(config: Any) -> bool:
    """With its own `head_dtype`, the kernel ends at the hidden states, and vLLM runs the head."""
    return config.model_config.head_dtype != config.model_config.dtype


def num_drafts(config: Any) -> int:
    return config.speculative_config.num_speculative_tokens if config.speculative_config else 0


def is_quantized(config: Any) -> bool:
    return bool(config.quant_config) or config.cache_config.cache_dtype in FP8_KV_DTYPES


def may_round_activations(config: Any) -> bool:
    """Stock rounds activations or queries to FP8 or less, unless only weights are integers."""
    has_fp8_kv = config.cache_config.cache_dtype in FP8_KV_DTYPES
    return has_fp8_kv or (bool(config.quant_config) and not quantization.is_w4a16(config))


def has_layerwise_connector(config: Any) -> bool:
    """Such a connector runs Python between layers. vLLM's full graphs rule it out too."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    transfer = config.kv_transfer_config
    if transfer is None or not transfer.is_kv_transfer_instance:
        return False
    connector = KVConnectorFactory.get_connector_class(transfer)
    return connector.requires_piecewise_for_cudagraph(transfer.kv_connector_extra_config)


def own_sampler_causes(config: Any) -> Iterator[str]:
    """Names each setting for which vLLM samples all requests, and the kernel none."""
    model = config.model_config
    settings = {
        "pipeline parallelism": config.parallel_config.pipeline_parallel_size > 1,
        f"its head_dtype of {model.head_dtype}": has_wider_head(config),
        "a KV connector": config.kv_transfer_config,
        "custom logits processors": model.logits_processors,
        "watermarking": getattr(config, "watermark_config", None),
        "--use-fp64-gumbel": model.use_fp64_gumbel,
        "VLLM_COMPUTE_NANS_IN_LOGITS": vllm.envs.VLLM_COMPUTE_NANS_IN_LOGITS,
    }
    return (name for name, is_set in settings.items() if is_set)


def adjusts_logits(config: Any) -> bool:
    """Says whether the kernel is built to apply penalties, logit_bias and min_tokens."""
    is_known = releases.is_tested() and releases.series() >= releases.FIRST_ADJUSTING
    is_wanted = is_known and Settings.of(config).penalties
    return is_wanted and not (config.speculative_config or any(own_sampler_causes(config)))


def takes_wide_steps(config: Any) -> bool:
    """All of a server's workers must take the same steps, and no exchange has a wide form."""
    is_known = releases.is_tested() and releases.series() >= releases.FIRST_WIDE
    return is_known and Settings.of(config).wide and config.parallel_config.world_size == 1


def verification_only_causes(config: Any) -> Iterator[str]:
    """Says why the kernel cannot accept drafts as vLLM would. The trace judges the drafter."""
    yield from (f"vLLM samples, because of {x}" for x in own_sampler_causes(config))
    speculation = config.speculative_config
    if speculation.rejection_sample_method not in ("standard", "synthetic"):
        yield f"rejection_sample_method is {speculation.rejection_sample_method}"
    if speculation.enable_adaptive_verification:
        yield "adaptive verification needs the confidence of vLLM's drafter"


def prefill_graph(step: Graph, config: Any) -> Graph:
    """Returns the graph for steps with prompt tokens, or says why those must all run on stock."""
    is_known = releases.is_tested() and releases.series() >= releases.FIRST_PREFILLING
    causes = {
        f"they are not tested on vLLM {releases.installed()}": not is_known,
        "the server has pipeline parallelism": config.parallel_config.pipeline_parallel_size > 1,
        # A connector may save a prompt's KV from within stock's attention layers.
        "the server has a KV connector": config.kv_transfer_config,
    }
    for cause in (cause for cause, holds in causes.items() if holds):
        raise UnsupportedError(cause)
    most = _C.MAX_WIDE_ROWS if step.takes_wide_steps else _C.MAX_ROWS
    return step.for_prefill(min(config.scheduler_config.max_num_batched_tokens, most))


def adapter_causes(config: Any) -> Iterator[str]:
    """Says why steps with a LoRA adapter stay on stock. The slots themselves are judged later."""
    if not Settings.of(config).lora:
        yield "--mpk-lora is off"
    if not releases.takes_adapters():
        yield f"adapters are not supported on vLLM {releases.installed()}"
    if config.speculative_config:
        yield "adapters are not supported with speculative decoding"
    if config.lora_config.fully_sharded_loras:
        yield "--fully-sharded-loras is not supported (drop it)"


def has_unsplittable_media(config: Any) -> bool:
    """An image whose tokens see each other needs one step, but vLLM sees to that only on a GPU."""
    model = config.model_config
    is_whole = config.scheduler_config.disable_chunked_mm_input or model.is_mm_prefix_lm
    return is_whole and model.supports_multimodal_inputs


def pacing_causes(config: Any) -> Iterator[str]:
    """Says why prompts cannot be paced for a latency target."""
    if not releases.is_tested() or releases.series() < releases.FIRST_PACING:
        yield f"{ITL_FLAG} is not supported on vLLM {releases.installed()}"
        return
    caches_states = config.model_config.is_hybrid and config.cache_config.enable_prefix_caching
    features = {
        "without chunked prefill": not config.scheduler_config.enable_chunked_prefill,
        # A token then waits for the steps of other batches too.
        "with pipeline parallelism": config.parallel_config.pipeline_parallel_size > 1,
        # A chunk would have to end at a block's end, which may lie inside an image.
        "with --disable-chunked-mm-input and a hybrid model's prefix cache": caches_states
        and has_unsplittable_media(config),
    }
    yield from (f"{ITL_FLAG} is not supported {x}" for x, used in features.items() if used)


def _unsupported(features: dict[str, Any]) -> Iterator[str]:
    for feature in (feature for feature, used in features.items() if used):
        remedy = "drop it" if feature.startswith("--") else _REMEDIES.get(feature)
        yield f"{feature} is not supported" + (f" ({remedy})" if remedy else "")


def _config_causes(config: Any) -> Iterator[str]:
    model, offload, parallel = config.model_config, config.offload_config, config.parallel_config
    if releases.is_tested() and config.scheduler_config.scheduler_cls != SCHEDULER:
        yield "its scheduler was replaced; pass yours as engine_args(scheduler_cls=...)"
    if parallel.world_size > 1:
        yield from _rank_causes(parallel)
    if config.speculative_config:
        yield from _speculation_causes(config)
    if model.is_hybrid:
        yield from _hybrid_causes(config)
    if model.is_multimodal_model or model.uses_mrope:
        yield from _multimodal_causes(config)
    yield from quantization.causes(config)
    yield from kv_dtype_causes(config.cache_config.cache_dtype, model.dtype)
    if Settings.of(config).pack_weights and model.dtype != torch.bfloat16:
        yield (
            f"{PACK_FLAG} takes only bfloat16 weights, and the model's dtype is {model.dtype} "
            "(drop it, or use --dtype bfloat16)"
        )
    if Settings.of(config).itl_target:
        yield from (f"{cause} (drop {ITL_FLAG})" for cause in pacing_causes(config))
    if model.runner_type != "generate":
        yield f"the model is a {model.runner_type} model, which does not decode"
    features = {
        "expert parallelism": model.is_moe
        and (parallel.enable_expert_parallel or parallel.enable_eplb),
        "data parallelism, which shards the experts,": model.is_moe
        and parallel.data_parallel_size > 1,
        "LoRA with experts": model.is_moe and config.lora_config and _targets_experts(config),
        # The start-up check's made-up tokens would be the ones that it calibrates on.
        "--calculate-kv-scales": getattr(config.cache_config, "calculate_kv_scales", False),
        "--kv-sharing-fast-prefill": config.cache_config.kv_sharing_fast_prefill,
        "prompt embedding input": model.enable_prompt_embeds,
        "diffusion decoding": config.diffusion_config,
        "weight offloading": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
        "auxiliary model output": hasattr(config, "aux_output_config")
        and config.aux_output_config.enabled,
        "batch invariance (VLLM_BATCH_INVARIANT)": vllm.envs.VLLM_BATCH_INVARIANT,
    }
    yield from _unsupported(features)
    if backend := config.attention_config.backend:
        yield from backend_causes(backend.name)
    if not getattr(config, "use_v2_model_runner", True):
        lacking = ", ".join(config._get_v2_model_runner_unsupported_features())
        cause = f", for {lacking}" if lacking else " (set VLLM_USE_V2_MODEL_RUNNER=1)"
        yield f"vLLM chose its V1 model runner{cause}"


def _targets_experts(config: Any) -> bool:
    """Older releases change the experts' kernels for LoRA, whatever its targets are."""
    if not releases.takes_adapters():
        return True
    targets = config.lora_config.target_modules
    return targets is None or any(x.endswith("experts") for x in targets)


def _speculation_causes(config: Any) -> Iterator[str]:
    if not releases.is_tested() or releases.series() == releases.OLDEST:
        yield releases.lacking("speculative decoding")
    if config.parallel_config.pipeline_parallel_size > 1:
        yield "speculative decoding with pipeline parallelism is not supported (drop either)"
    drafts = num_drafts(config)
    if drafts >= _C.MAX_ROWS:
        yield (
            f"a token and its {drafts} drafts are more than the {_C.MAX_ROWS} tokens of a request "
            "(lower num_speculative_tokens)"
        )
    limits = {
        "--max-model-len": config.model_config.max_model_len,
        "--max-num-batched-tokens": config.scheduler_config.max_num_batched_tokens,
    }
    for flag, limit in limits.items():
        if limit <= 2 * (drafts + 1):
            yield f"{flag} {limit} leaves the start-up check no room for {drafts} drafts (raise it)"


def _hybrid_causes(config: Any) -> Iterator[str]:
    """The trace judges the layers themselves."""
    if not releases.takes_hybrid_models():
        yield releases.lacking("a model with recurrent state")
        return
    text, stages = config.model_config.hf_text_config, config.parallel_config.pipeline_parallel_size
    features = {
        "--use-replayssm": config.cache_config.use_replayssm,
        "pipeline parallelism with recurrent state": stages > 1,
        "a delta net with linear_allow_neg_eigval": getattr(text, "linear_allow_neg_eigval", False),
    }
    yield from _unsupported(features)


def _multimodal_causes(config: Any) -> Iterator[str]:
    """The megakernel decodes from token ids and the KV cache, so media must end with the prompt."""
    if not releases.is_tested() or releases.series() < releases.FIRST_MULTIMODAL:
        yield releases.lacking("a multimodal model")
        return
    model, speculation = config.model_config, config.speculative_config
    model_class, _ = model.registry.resolve_model_cls(model.architectures, model)
    features = {
        "an encoder-decoder model": model.is_encoder_decoder,
        "real-time input": getattr(model_class, "supports_realtime", False),
        "video pruning": getattr(model.multimodal_config, "video_pruning_rate", None),
        # Drafters with a model are tested only beside Qwen3.5's vision tower.
        "speculation with a multimodal model, other than by n-gram,": speculation
        and not (model.is_hybrid and model.uses_mrope)
        and speculation.method not in NGRAM_METHODS,
    }
    yield from _unsupported(features)


def _rank_causes(parallel: Any) -> Iterator[str]:
    ranks, executor = parallel.tensor_parallel_size, parallel.distributed_executor_backend
    if ranks > _C.MAX_RANKS:
        remedy = "use --pipeline-parallel-size for the rest"
        yield f"{ranks} tensor-parallel ranks are more than {_C.MAX_RANKS} ({remedy})"
    # Only there do all workers get the steps and the switch from one queue, in one order.
    if executor != "mp":
        yield f"the {executor} executor is not supported (use --distributed-executor-backend mp)"
    contexts = parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
    features = {
        "tensor parallelism across nodes": parallel.local_world_size % ranks,
        "context parallelism": contexts > 1,
        "batch-sharded sampling": getattr(parallel, "enable_batch_sharded_sampling", False),
    }
    yield from _unsupported(features)


def _peer_access_causes(parallel: Any) -> Iterator[str]:
    """These settings are how a user says that peer access is broken on a node."""
    settings = {
        "--disable-custom-all-reduce": parallel.disable_custom_all_reduce,
        "NCCL_P2P_DISABLE": os.environ.get("NCCL_P2P_DISABLE", "").strip() == "1",
        "NCCL_P2P_LEVEL": os.environ.get("NCCL_P2P_LEVEL", "").strip().upper() in ("LOC", "0"),
    }
    for name, is_set in settings.items():
        if is_set:
            yield (
                f"{name} rules out the peer access that the megakernel's all-reduce needs "
                "(remove it, if peer access works here)"
            )


def spare_sms(config: Any) -> int:
    """Returns how many SMs the megakernel leaves to vLLM's own kernels.

    Pipeline stages get the sampled tokens by an NCCL broadcast on a side stream, which stays
    resident until the last stage has sampled. A megakernel on all SMs could not start beside it.
    NCCL takes a block for each 8 KiB, so two are enough for fewer than 3,072 requests.
    """
    return 2 if config.parallel_config.pipeline_parallel_size > 1 else 0


def backend_causes(name: str) -> Iterator[str]:
    """Another back end may give a cache of the same shape another meaning."""
    if name not in ATTENTION_BACKENDS:
        yield f"the attention back end {name} is untested (use --attention-backend FLASH_ATTN)"


def kv_dtype_causes(name: str, model_dtype: Any) -> Iterator[str]:
    if name not in ("auto", str(model_dtype).removeprefix("torch."), *FP8_KV_DTYPES):
        yield f"the KV cache's dtype is {name}, not the model's or fp8_e4m3 (use auto or fp8)"


def use_cpu_defaults(engine: Any) -> None:
    """On a CPU, vLLM's CUDA wheel has no compiled operators and cannot size its own cache."""
    if not current_platform.is_cpu():
        return
    workers = engine.tensor_parallel_size * engine.pipeline_parallel_size
    if workers > 1 and "VLLM_CPU_SIM_MULTI_NUMA" not in os.environ:
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")  # Or each needs a NUMA node.
    engine.enforce_eager = True
    engine.compilation_config.custom_ops = ["none"]
    if engine.dtype == "auto":
        engine.dtype = "bfloat16" if Settings.of(engine).pack_weights else "float32"
    patches.allow_quantized_float32()
    if engine.kv_cache_memory_bytes is None:
        engine.kv_cache_memory_bytes = 1 << 30
    if engine.max_model_len is None:
        engine.max_model_len = -1  # This means as much as the cache holds.
