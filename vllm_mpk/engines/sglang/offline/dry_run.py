"""Finds out what SGLang's server would do with a model, its flags and a GPU, without starting."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from vllm_mpk.engines.findings import DryRun, Memory, kv_cache_bytes, programs_for
from vllm_mpk.engines.sglang import releases, support
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.graph import Graph
from vllm_mpk.runtime.kernel_build import Builder, build_nothing
from vllm_mpk.serving.path_choice import REASONS
from vllm_mpk.serving.settings import ServingSettings
from vllm_mpk.targets import target_of
from vllm_mpk.targets.gpus import KNOWN, Gpu

_FINDING_A_MODEL = ("revision", "trust_remote_code", "json_model_override_args", "model_impl")
_FIRST_WITH_FP8 = (8, 9)
_WITHOUT_BURSTS = [
    "those with penalties, logit_bias, min_new_tokens, logprobs or structured output",
    "those with a seed, or with top-p beside top-k or min-p",
]


def dry_run(arguments: Sequence[str], gpu: Gpu, builder: Builder = build_nothing) -> DryRun:
    # SGLang's warnings would be about the CPU, which the server will not run on.
    logging.getLogger("sglang").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="sglang")
    result = DryRun(gpu, "SGLang", str(releases.installed()), causes=[*releases.refusal_causes()])
    if result.causes:
        return result
    from vllm_mpk.engines.sglang.offline.meta_model import MetaRunner, backends_named, parse

    args, settings = parse(arguments)
    runner, result.model = MetaRunner(args), args.model_path
    result.causes = [
        *support.argument_causes(),
        *support.backend_causes(backends_named(args)),
        *support.model_causes(runner.model_config, runner.kv_cache_dtype),
    ]
    if runner.model_config.quantization and gpu.capability < _FIRST_WITH_FP8:
        cause = f"on the {gpu.name}, SGLang repacks quantized weights for Marlin"
        result.causes.append(f"{cause} (use weights in 16 bits)")
    try:
        target_of(gpu)
        if result.causes:
            return result
        graph = _trace(runner, settings)
        result.programs = programs_for(graph, gpu, builder=builder)
    except UnsupportedError as cause:
        result.causes.append(str(cause))
        return result
    result.weight_bytes, result.position_bytes = graph.weight_bytes, graph.kv_bytes(1)
    result.max_tokens = result.programs[-1].max_rows
    result.fallbacks = dict(_fallbacks(graph, settings, result.max_tokens))
    result.speculation = support.speculation()
    only_verifies = ["all, because the megakernel only verifies drafts"]
    result.without_bursts = only_verifies if result.speculation else _WITHOUT_BURSTS
    held = sum(x.nbytes for x in chain(runner.model.parameters(), runner.model.buffers()))
    usable = int((args.mem_fraction_static or 1) * gpu.memory_bytes)
    result.memory = Memory(usable, held, kv_cache_bytes(graph, 1))
    result.cautions = [f"{x} has never run on real hardware" for x in _untried(graph, gpu)]
    if not runner.model_config.quantization and not graph.mixtures:
        head_bytes = graph.logits.size * graph.hidden.size * graph.dtype.itemsize
        result.saved_by_fp8 = (graph.weight_bytes - head_bytes) // 2
    return result


def architecture_cause(arguments: Sequence[str]) -> str | None:
    """Judges the model alone, whatever its quantisation, the other flags and the GPU are.

    It may raise anything, since the causes that led here include SGLang's own release.
    """
    from vllm_mpk.engines.sglang.offline.meta_model import MetaRunner, parse

    given, _ = parse(arguments)
    flags = ["--model-path", given.model_path, "--dtype", "bfloat16", "--disable-hybrid-swa-memory"]
    args, settings = parse(flags)
    vars(args).update({name: getattr(given, name) for name in _FINDING_A_MODEL})
    runner = MetaRunner(args)
    runner.model_config.quantization = None
    try:
        programs_for(_trace(runner, settings), KNOWN["h100"])
    except UnsupportedError as cause:
        return str(cause)
    return None


def _trace(runner: Any, settings: ServingSettings) -> Graph:
    from vllm_mpk.engines.sglang.trace import trace_model

    if cause := next(support.model_causes(runner.model_config, runner.kv_cache_dtype), None):
        raise UnsupportedError(cause)  # SGLang may be unable to build such a model here.
    with runner.built():
        return trace_model(runner, settings)


def _fallbacks(
    graph: Graph, settings: ServingSettings, max_tokens: int
) -> Iterator[tuple[str, str]]:
    yield from ((reason, REASONS[reason]) for reason in ("prefill", "mixed"))
    if graph.max_rows > max_tokens:
        yield "batch_size", f"it has more than {max_tokens} tokens"
    if not settings.force:
        yield "slower", REASONS["slower"]


def _untried(graph: Graph, gpu: Gpu) -> Iterator[str]:
    """This follows docs/tested.md."""
    speculation = support.speculation()
    set_ups = {
        "an EAGLE drafter in SGLang": speculation and speculation["method"] != "standalone",
        "an FP8 KV cache with a real model in SGLang": graph.kv_scales,
        f"the megakernel on the {gpu.name}": not gpu.is_tested,
    }
    return (name for name, used in set_ups.items() if used)
