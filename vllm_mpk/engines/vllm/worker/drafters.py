"""Traces a whole round of speculation: vLLM's target, and then what its speculator does.

A drafter is traced like any model. This file knows only the kinds of speculator, and the methods of
a drafter that they call.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from vllm_mpk.engines.vllm import releases
from vllm_mpk.engines.vllm.support import backend_causes, has_wider_head
from vllm_mpk.engines.vllm.worker.drafter_rules import drafter_rules
from vllm_mpk.engines.vllm.worker.trace import (
    attention_layers,
    describe_layers,
    target_forward,
    trace_in_vllm,
)
from vllm_mpk.errors import UnsupportedError, refuse_used
from vllm_mpk.frontend.rounds import autoregressive_round, ngram_round, parallel_round
from vllm_mpk.frontend.trace_patches import TracePatches
from vllm_mpk.ir.graph import Graph
from vllm_mpk.ops.store_kv import store_kv

Results = Mapping[str, torch.Tensor]


def require_known(speculator: Any) -> None:
    kind = type(speculator)
    if not (kind.__module__.startswith("vllm.") and kind.__name__ in _ROUNDS):
        raise UnsupportedError(f"the kernel cannot draft as {kind.__name__} does")


def trace_round(model: Any, speculator: Any, config: Any) -> Graph:
    """Raises UnsupportedError unless the kernel would make the drafts that the speculator makes."""
    require_known(speculator)
    draft = _ROUNDS[type(speculator).__name__]
    _require_plain(model, speculator, config)
    drafter, layers = getattr(speculator, "model", None), attention_layers(config)
    specs = describe_layers(layers)
    for name in _non_causal_layers(speculator):
        specs[name] = replace(specs[name], sees_later_queries=True)
    verify = target_forward(model, config)

    def forward(ids: torch.Tensor, positions: torch.Tensor) -> dict[str, torch.Tensor]:
        results = verify(ids, positions)
        draft(speculator, results, positions)
        return {name: results[name] for name in ("hidden", "logits")}

    both = nn.ModuleDict({"target": model} | ({"drafter": drafter} if drafter else {}))
    with TracePatches() as patches:
        for name in getattr(speculator, "draft_attn_layer_names", ()):
            patches.replace_attribute(layers[name].impl, "do_kv_cache_update", _store_context)
        return trace_in_vllm(both, forward, config, specs, drafter_rules(_token_offsets(drafter)))


def _require_plain(model: Any, speculator: Any, config: Any) -> None:
    settings, layers = config.speculative_config, attention_layers(config)
    features = {
        "drafts that are sampled": settings.draft_sample_method != "greedy",
        "a head_dtype of its own": has_wider_head(config),
        "a dtype other than the target's": getattr(speculator, "dtype", config.model_config.dtype)
        != config.model_config.dtype,
        "the target's states from a buffer": hasattr(model, "get_mtp_target_hidden_states"),
        "sample_from_anchor": getattr(speculator, "sample_from_anchor", False),
        "prefill_context_kv_only": getattr(speculator, "context_kv_only", False),
    }
    if releases.series() < (0, 34) and _ROUNDS[type(speculator).__name__] is _parallel:
        features["joined weights that a weight transfer would move"] = config.weight_transfer_config
    refuse_used("the drafter", features)
    for name in getattr(speculator, "draft_attn_layer_names", ()):
        if cause := next(backend_causes(layers[name].get_attn_backend().get_name()), None):
            raise UnsupportedError(f"in the drafter, {cause}")


def _ngram(speculator: Any, results: Results, positions: torch.Tensor) -> None:
    drafts = speculator.num_speculative_steps
    ngram_round(results["logits"], drafts, speculator.min_n, speculator.max_n)


def _autoregressive(speculator: Any, results: Results, positions: torch.Tensor) -> None:
    drafter = speculator.model

    def draft(
        ids: torch.Tensor, positions: torch.Tensor, state: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        output = drafter(
            input_ids=ids, positions=positions, hidden_states=state, inputs_embeds=None
        )
        hidden, state = output if isinstance(output, tuple) else (output, output)
        return drafter.compute_logits(hidden), state

    state, drafts = _target_state(drafter, results), speculator.num_speculative_steps
    autoregressive_round(results["logits"], state, draft, drafts, _token_offsets(drafter))


def _parallel(speculator: Any, results: Results, positions: torch.Tensor) -> None:
    drafter = speculator.model
    slots = positions  # Any tensor will do, since `_store_context` ignores it.
    drafter.precompute_and_store_context_kv(_target_state(drafter, results), positions, slots)

    def draft(ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        return drafter.compute_logits(
            drafter(input_ids=ids, positions=positions, inputs_embeds=None)
        )

    drafts, mask = speculator.num_speculative_steps, speculator.parallel_drafting_token_id
    parallel_round(results["logits"], draft, drafts, mask, _token_offsets(drafter))


# A subclass drafts in another way, so the class must be one of these exactly.
_ROUNDS: dict[str, Callable[[Any, Results, torch.Tensor], None]] = {
    "NgramGPUSpeculator": _ngram,
    "EagleSpeculator": _autoregressive,
    "MTPSpeculator": _autoregressive,
    "DFlashSpeculator": _parallel,
}


def _target_state(drafter: Any, results: Results) -> torch.Tensor:
    auxiliary = [x for name, x in results.items() if name.startswith("aux_")]
    if not auxiliary:
        return results["hidden"]
    return drafter.combine_hidden_states(torch.cat(auxiliary, -1))


def _token_offsets(drafter: Any) -> torch.Tensor | None:
    return getattr(drafter, "draft_id_to_target_id", None)


def _non_causal_layers(speculator: Any) -> list[str]:
    if not getattr(speculator, "requires_non_causal", False):
        return []
    drafter = speculator.model
    if not hasattr(drafter, "get_draft_attn_causal"):
        return list(speculator.draft_attn_layer_names)
    names, causal = drafter.get_draft_kv_cache_layer_names(), drafter.get_draft_attn_causal()
    return [name for name, is_causal in zip(names, causal, strict=True) if not is_causal]


def _store_context(layer: Any, key: Any, value: Any, cache: Any, slots: Any) -> None:
    store_kv(key, value, layer.layer_name)
