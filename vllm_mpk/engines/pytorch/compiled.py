"""What `vllm_mpk.compile` returns."""

import threading
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from vllm_mpk.engines.pytorch import arguments
from vllm_mpk.engines.pytorch.cache import RowCache
from vllm_mpk.engines.pytorch.explanation import Explanation
from vllm_mpk.engines.pytorch.loop import Loop
from vllm_mpk.engines.pytorch.models import CausalLm, OwnDecoder
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.graph import Graph
from vllm_mpk.ops.rotary import Angles
from vllm_mpk.runtime.decoder import Decoder, naming_faults


class CompiledDecoder:
    @torch.inference_mode(False)  # its tensors are written by calls in any mode
    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"compile takes a torch.nn.Module, not {type(model).__name__}")
        if len(devices := {str(x.device) for x in model.parameters()}) != 1:
            raise UnsupportedError(f"the weights must be on one device, not {sorted(devices)}")
        self._module, self._addresses = model, _addresses(model)
        self._model = CausalLm(model) if isinstance(model, PreTrainedModel) else OwnDecoder(model)
        self._decoder = Decoder(_with_float32_frequencies(self._model.trace()))
        self._cache = RowCache(self._decoder)
        self._lock = threading.Lock()  # calls share the cache and the kernel's workspace

    def generate(self, inputs: torch.Tensor | None = None, **options: Any) -> Any:
        """Like transformers' `generate`, for greedy decoding and sampling.

        Raises:
            UnsupportedError: With the name of an argument or setting that it does not follow.
        """
        options = arguments.accepted(options)
        arguments.require_token_ids(options.get("input_ids") if inputs is None else inputs)
        if _addresses(self._module) != self._addresses:
            raise RuntimeError("the model's weights were moved or replaced; compile it again")

        # transformers prepares the settings, processors and criteria, and leaves the loop to this.
        def decode(_: Any, input_ids: torch.Tensor, **prepared: Any) -> Any:
            plan = arguments.Plan.of(input_ids, **prepared)
            with self._lock, torch.cuda.device_of(self._cache.inputs.slots):
                self._cache.prefill(self._model, plan.prompts, plan.new_tokens)
                return Loop(self._decoder, self._cache, plan, options.get("streamer")).run()

        with naming_faults(self._decoder):
            return self._model.generative.generate(inputs, custom_generate=decode, **options)

    def explain(self) -> Explanation:
        """The program's operators, tasks and events. Print it, or `draw` a layer."""
        return Explanation(self._decoder)


def _with_float32_frequencies(graph: Graph) -> Graph:
    """`model.to(dtype)` casts RoPE's frequencies too, and models widen them again."""
    names = {x.frequencies.name for x in graph.nodes if isinstance(x, Angles) and x.frequencies}
    return replace(graph, weights=graph.weights | {x: graph.weights[x].float() for x in names})


def _addresses(model: nn.Module) -> list[int]:
    return [tensor.data_ptr() for tensor in chain(model.parameters(), model.buffers())]
