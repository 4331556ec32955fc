"""Finds out what a server would do with a model, its flags and a GPU, without starting one."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from vllm_mpk.compiler.program import Program
from vllm_mpk.engines.findings import DryRun, Packing, programs_for
from vllm_mpk.engines.vllm import releases, support
from vllm_mpk.engines.vllm.offline import advice
from vllm_mpk.engines.vllm.offline.memory_fit import MemoryFit
from vllm_mpk.engines.vllm.offline.meta_model import (
    Traced,
    bare_config,
    serve_config,
    trace_on_meta,
)
from vllm_mpk.engines.vllm.settings import Settings
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.graph import Graph
from vllm_mpk.ir.packed import PACKED
from vllm_mpk.runtime.kernel_build import Builder, build_nothing
from vllm_mpk.runtime.packing import PackedWeights
from vllm_mpk.serving.path_choice import REASONS
from vllm_mpk.targets.gpus import KNOWN, Gpu

_NEUTRAL_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
Compiler = Callable[[Graph], list[Program]]


def dry_run(arguments: Sequence[str], gpu: Gpu, builder: Builder = build_nothing) -> DryRun:
    result = DryRun(gpu, "vLLM", str(releases.installed()))
    try:
        result.causes = list(releases.refusal_causes())
        if result.causes:
            return result
        config = serve_config(arguments)
        result.model = config.model_config.model
        _choose_stocks_kernels(config, gpu)
        result.causes = list(support.causes(config, (gpu.name, gpu.capability)))
        if result.causes:
            return result
        spare_sms = support.spare_sms(config)
        compile_graph = partial(programs_for, gpu=gpu, spare_sms=spare_sms, builder=builder)
        plain = trace_on_meta(config)
        packed, packed_bytes = _packed(plain)
        stages = packed if Settings.of(config).pack_weights else plain
        for traced in itertools.chain(*stages):
            result.programs += compile_graph(traced.step)
    except UnsupportedError as cause:
        result.causes.append(str(cause))
        return result
    has_rounds, result.max_tokens = False, result.programs[-1].max_rows
    if speculation := config.speculative_config:
        (ranks,) = stages
        why = _add_rounds(result, ranks, compile_graph)
        has_rounds = not why
        result.max_tokens = min(result.max_tokens, result.programs[-1].max_rows)
        drafts = speculation.num_speculative_tokens
        result.speculation = {
            "method": speculation.method,
            "drafts": drafts,
            "verification_only": why,
        }
    which_prompts = _add_prefill(result, stages, config, compile_graph)
    if config.lora_config:
        result.lora = _add_adapted_steps(result, stages, config, compile_graph)
    graphs = _leading_graphs(stages, has_rounds)
    result.weight_bytes = _weight_bytes(graphs)
    result.copied_bytes = max(x.copied_bytes for x in itertools.chain(*stages))
    if packed_bytes:
        before, after = (_weight_bytes(_leading_graphs(x, has_rounds)) for x in (plain, packed))
        result.packing = Packing(stages is packed, packed_bytes, before - after)
    if support.has_wider_head(config):  # vLLM reads the head, in the same step.
        result.weight_bytes += advice.head_bytes(config)
    result.position_bytes = sum(graph.kv_bytes(1) for graph in graphs)
    result.fallbacks = {reason: REASONS[reason] for reason in _reasons(config, result)}
    if "batch_size" in result.fallbacks:
        result.fallbacks["batch_size"] = f"it has more than {result.max_tokens} tokens"
    for reason in ("prefill", "mixed"):
        result.fallbacks[reason] += which_prompts
    result.without_bursts = list(_without_bursts(config, result.speculation))
    result.memory = _tightest_fit(config, gpu, stages, packed_bytes if stages is packed else 0)
    result.cautions = list(advice.cautions(config, gpu, result.memory, result.max_tokens))
    if result.lora and (why := result.lora["declined"]):
        result.cautions.append(f"one request with a LoRA adapter sends its step to stock: {why}")
    if stages is plain and gpu.capability >= (8, 9):  # Before that, vLLM would repack them.
        read = sum(graph.weight_bytes for graph in _leading_graphs(plain, has_rounds=False))
        read += advice.head_bytes(config) if support.has_wider_head(config) else 0
        result.saved_by_fp8 = advice.saved_by_fp8(config, read)
    result.drafter_to_try = advice.drafter_to_try(config)
    return result


def _choose_stocks_kernels(config: Any, gpu: Gpu) -> None:
    """The stand-ins follow Hopper. On other cards vLLM leaves more formats to Marlin."""
    kernels = config.kernel_config
    if gpu.capability == (9, 0) or gpu.is_pretended or not config.quant_config:
        return
    formats = ["mixed_precision"]  # Only Hopper has Machete.
    if gpu.capability < (9, 0):
        formats.append("fp8_block_w8a8")
    if gpu.capability < (8, 9):
        formats.append("fp8_w8a8")
        if kernels.moe_backend == "auto":
            kernels.moe_backend = "marlin"
    if kernels.linear_backend == "auto":
        given = getattr(kernels, "linear_backend_per_quant", None) or {}
        kernels.linear_backend_per_quant = dict.fromkeys(formats, "marlin") | given


def architecture_cause(arguments: Sequence[str]) -> str | None:
    """Judges the model alone, whatever its quantisation, the other flags and the GPU are.

    It may raise anything, since the causes that led here include vLLM's own release.
    """
    given = serve_config(arguments)
    try:
        return _cause_in(bare_config(given))
    except ValueError:
        # This release's own class rejects the model. Later ones would build transformers' class.
        if cause := _cause_in(bare_config(given, model_impl="transformers")):
            return cause
        raise


def _cause_in(config: Any) -> str | None:
    try:
        ((traced,),) = trace_on_meta(config)
        programs_for(traced.step, KNOWN["h100"])
    except UnsupportedError as cause:
        return str(cause)
    return None


def _tightest_fit(config: Any, gpu: Gpu, stages: list[list[Traced]], packed: int) -> MemoryFit:
    fits = (
        MemoryFit.of(config, gpu, x.round or x.step, x.held_bytes, x.copied_bytes, packed)
        for x in itertools.chain(*stages)
    )
    return min(fits, key=lambda fit: fit.spare_bytes)


def _packed(stages: list[list[Traced]]) -> tuple[list[list[Traced]], int]:
    """Returns the graphs with packed weights, and the most that a worker's copies take."""
    sizes = [0]

    def pack(traced: Traced) -> Traced:
        if not PACKED.suits(traced.step.dtype):
            return traced
        copies = PackedWeights()
        step, whole = copies.pack(traced.step), traced.round and copies.pack(traced.round)
        sizes.append(copies.bytes)
        return traced._replace(step=step, round=whole)

    return [list(map(pack, ranks)) for ranks in stages], max(sizes)


def _leading_graphs(stages: list[list[Traced]], has_rounds: bool) -> list[Graph]:
    """Returns what the first rank of each stage runs."""
    return [first.round if has_rounds and first.round else first.step for first, *_ in stages]


def _weight_bytes(graphs: list[Graph]) -> int:
    return sum(graph.weight_bytes + graph.state_bytes for graph in graphs)


def _add_rounds(result: DryRun, ranks: list[Traced], compile_graph: Compiler) -> str | None:
    """Adds the programs of whole rounds, or returns why the server gets only verification."""
    programs = []
    for traced in ranks:
        if not traced.round:
            return traced.verification_only
        try:
            programs += compile_graph(traced.round)
        except UnsupportedError as cause:
            return str(cause)
    result.programs += programs
    return None


def _add_prefill(
    result: DryRun, stages: list[list[Traced]], config: Any, compile_graph: Compiler
) -> str:
    """Adds the programs of steps with prompt tokens. Returns which such steps stay on stock."""
    if not Settings.of(config).prefill:
        return ""
    try:
        graphs = [support.prefill_graph(x.step, config) for x in itertools.chain(*stages)]
        result.programs += [x for graph in graphs for x in compile_graph(graph)]
    except UnsupportedError as cause:
        return f", however few ({cause})"
    slower = "" if Settings.of(config).force else ", or stock was timed as faster"
    return f", and more than {result.programs[-1].max_rows} tokens in all{slower}"


def _add_adapted_steps(
    result: DryRun, stages: list[list[Traced]], config: Any, compile_graph: Compiler
) -> dict[str, Any]:
    """Adds the programs of steps with LoRA adapters, or says why those stay on stock."""
    from vllm_mpk.engines.vllm.worker.lora_slots import adapted_graph

    try:
        graphs = [adapted_graph(x.step, x.model, config) for x in itertools.chain(*stages)]
        result.programs += [x for graph in graphs for x in compile_graph(graph)]
    except UnsupportedError as cause:
        return {"declined": str(cause), "max_tokens": 0}
    return {"declined": None, "max_tokens": result.programs[-1].max_rows}


def _reasons(config: Any, result: DryRun) -> Iterator[str]:
    is_routed = not Settings.of(config).force
    rows = config.scheduler_config.max_num_seqs * (1 + support.num_drafts(config))
    possible = {
        "prefill": True,
        "mixed": True,
        "batch_size": rows > result.max_tokens,
        "lora": result.lora and result.lora["max_tokens"] < min(rows, result.max_tokens),
        "kv_connector": support.has_layerwise_connector(config),
        "slower": is_routed,
    }
    return (reason for reason, occurs in possible.items() if occurs)


def _without_bursts(config: Any, speculation: dict[str, Any] | None) -> Iterator[str]:
    model = config.model_config
    if untested := releases.forward_only_cause():
        yield f"all, because {untested}"
    if speculation and speculation["verification_only"]:
        yield "all, because the megakernel only verifies drafts"
    yield from (f"all, because of {cause}" for cause in support.own_sampler_causes(config))
    if not support.adjusts_logits(config):
        defaults = model.get_diff_sampling_param()
        for name, neutral in _NEUTRAL_PENALTIES.items():
            if (penalty := defaults.get(name, neutral)) != neutral:
                yield f"those that keep the model's default {name} of {penalty}"
        yield "those with penalties, logit_bias, min_tokens or logprobs"
    elif not model.logprobs_mode.startswith("raw"):
        yield "those with logprobs and either a filter, a penalty, logit_bias or min_tokens"
    yield "those with prompt_logprobs, bad_words, allowed_token_ids or structured output"
    if speculation or not releases.shares_our_noise():
        yield "those with a seed"
    elif model.uses_mrope and model.supports_multimodal_inputs:
        yield "those with both a seed and an image or video"
    has_drafter = speculation and speculation["method"] not in support.NGRAM_METHODS
    if has_drafter and model.uses_mrope and model.supports_multimodal_inputs:
        yield "those with an image or video"
