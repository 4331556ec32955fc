"""Sets speculation up as vLLM's model runner would, for a target on the meta device."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.v1.worker.gpu.spec_decode import init_speculator
from vllm.v1.worker.gpu.spec_decode.eagle import eagle3_utils

from vllm_mpk.engines.vllm.worker import drafters
from vllm_mpk.frontend.trace_patches import TracePatches
from vllm_mpk.ir.graph import Graph


def ask_for_aux_states(model: Any, speculation: Any) -> None:
    if hasattr(eagle3_utils, "requires_aux_hidden_states"):  # This is so before 0.34.
        has_aux = eagle3_utils.requires_aux_hidden_states(speculation)
    else:
        has_aux = speculation.uses_aux_hidden_states
    if has_aux:
        eagle3_utils.set_eagle3_aux_hidden_state_layers(model, speculation)


def build_and_trace(model: Any, config: Any, build: Callable[..., torch.nn.Module]) -> Graph:
    """Returns a whole round. `build` stands in for vLLM's loader."""

    def load(loader: Any, *args: Any, **kwargs: Any) -> torch.nn.Module:
        drafter: Any = build(*args, **kwargs)
        if hasattr(drafter, "process_weights_after_loading"):
            drafter.process_weights_after_loading()
        if getattr(drafter, "draft_id_to_target_id", None) is not None:
            drafter.has_own_lm_head = True  # Only its checkpoint would have said so.
        return drafter

    speculator = init_speculator(config, torch.device("meta"), None)
    drafters.require_known(speculator)
    if hasattr(speculator, "load_model"):
        with TracePatches() as patches:
            patches.replace_attribute(BaseModelLoader, "load_model", load)
            patches.replace_attribute(torch, "equal", lambda *_: False)  # Weights have no values.
            speculator.load_model(model)
    return drafters.trace_round(model, speculator, config)
