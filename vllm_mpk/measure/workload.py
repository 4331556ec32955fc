"""A workload has a real model's shapes, with random weights, KV cache and recurrent state."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import cached_file

from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.ir.graph import Graph, StateShape
from vllm_mpk.measure.case import Case
from vllm_mpk.measure.precision import ONLINE, Precision
from vllm_mpk.measure.quantizing import hold, matrices, put_gates_first, store_by_output
from vllm_mpk.measure.scheme import W4A16, Scheme
from vllm_mpk.ops.body import ceil_div
from vllm_mpk.ops.dequantize import Quantized
from vllm_mpk.runtime.decoder import Decoder, LayerCache
from vllm_mpk.runtime.executor import StepInputs
from vllm_mpk.runtime.packing import PackedWeights
from vllm_mpk.runtime.state import LayerState

BLOCK_SIZE = 64
WEIGHT_STD = 0.02  # transformers initialises most models' other weights so.
STATE_STD = 0.02  # One new token then changes a head's output by a good share.


class Context(NamedTuple):
    caches: dict[str, LayerCache]
    inputs: StepInputs
    kv_bytes: int  # One decode step reads this much of the caches.
    states: dict[str, LayerState]
    state_bytes: int  # It reads and writes this much recurrent state.

    def bind(self, decoder: Decoder) -> None:
        decoder.bind(self.caches, self.inputs, states=self.states)

    def reset(self) -> None:
        """A step advances the recurrent state, so it repeats its results only after this."""
        for seed, state in enumerate(self.states.values()):
            generator = torch.Generator(state.conv.device).manual_seed(seed)
            state.conv.normal_(generator=generator)
            if state.recurrent is not None:
                state.recurrent.normal_(std=STATE_STD, generator=generator)


def random_graph(name: str, device: str, precision: Precision) -> Graph:
    """The graph has the formats that an engine's would, and so shares its stored tuning."""
    model = random_model(name, device, precision.quantization, not precision.copy_weights)
    graph = traced(model, precision.kv_cache_dtype)
    return PackedWeights().pack(graph) if precision.pack_weights else graph


def traced(model: Any, kv_cache_dtype: str) -> Graph:
    graph, scheme = trace_causal_lm(model), _scheme_of(model.config)
    if kv_cache_dtype == "auto" and not scheme.has_fp8_kv:
        return graph
    scale = torch.ones(1, device=graph.device)
    return graph.with_fp8_kv({layer.layer: (scale, scale) for layer in graph.attentions})


@torch.no_grad()
def random_model(
    name: str,
    device: str,
    quantization: str | None = None,
    in_place: bool = True,
    /,
    **overrides: Any,
) -> Any:
    """Only the configuration is read, so the checkpoint's weights need not be there.

    Quantised weights are made one at a time, so the model need not fit the device in 16 bits.
    Unless `in_place`, W4A16 has the layout of our own copy even where Machete would take it.
    """
    config = AutoConfig.from_pretrained(name, **overrides)
    settings = getattr(config, "quantization_config", None) or _modelopt_settings(name)
    dtype = torch.float16 if config.dtype == torch.float16 else torch.bfloat16
    config = config.get_text_config()  # Of a multimodal checkpoint, only this decodes.
    if settings or quantization:
        config.quantization_config = settings or ONLINE[str(quantization)]
    scheme = _scheme_of(config)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()

    for module in model.modules():
        if getattr(module, "is_transposed", False):
            store_by_output(module)

    quantized = []
    for path, module, attribute in matrices(model):
        if form := scheme.format_of(path):
            weight = getattr(module, attribute)
            format = form.format_for(weight, in_place) if isinstance(form, W4A16) else form
            quantized.append((path, module, attribute, weight, format))
            setattr(module, attribute, nn.Parameter(weight[:0]))
            if not getattr(module, "is_concatenated", True):
                put_gates_first(module)
    if device != "meta":
        model.to_empty(device=device).init_weights()
    for path, module, attribute, like, format in quantized:
        weight = torch.empty_like(like, device=device).normal_(std=WEIGHT_STD)
        hold(module, attribute, Quantized.of(path, weight, format))
    return model


def _scheme_of(config: Any) -> Scheme:
    return Scheme.of(getattr(config, "quantization_config", None))


def _modelopt_settings(name: str) -> dict[str, Any] | None:
    """ModelOpt's older checkpoints keep their settings in a file of their own."""
    try:
        file = cached_file(name, "hf_quant_config.json")
    except OSError:
        return None
    return file and {**json.loads(Path(file).read_bytes()), "quant_method": "modelopt"}


def random_context(graph: Graph, case: Case) -> Context:
    """Each request's blocks are scattered over the cache, as they are in a busy engine.

    A request brings as many tokens as the graph takes. They are the last of its context.
    """
    queries = graph.max_queries
    if min(case.contexts) < queries:
        raise ValueError(f"a context of {min(case.contexts)} does not hold {queries} new tokens")
    counts = [ceil_div(context, BLOCK_SIZE) for context in case.contexts]
    caches = {}
    with torch.device(graph.device):
        table = pad_sequence(list(torch.randperm(sum(counts)).split(counts)), batch_first=True)
        rows, lengths = torch.arange(case.rows * queries), torch.tensor(case.contexts)
        starts = torch.arange(case.rows + 1).int() * queries if queries > 1 else None
        for layer in graph.attentions:
            shape = (sum(counts), BLOCK_SIZE, layer.kv_heads, 2 * layer.head_size)
            cache = torch.randn(shape, dtype=graph.dtype).to(graph.kv_dtype(layer.layer))
            caches[layer.layer] = LayerCache(*cache.transpose(1, 2).chunk(2, -1))
        states = {x.layer: _empty_state(x, case.rows, queries) for x in graph.states}
    positions = lengths[rows // queries] - queries + rows % queries
    slots = table[rows // queries, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
    inputs = StepInputs(rows.int(), positions, lengths.int(), slots, table.int(), starts)
    kv_bytes = sum(map(graph.kv_bytes, case.contexts))
    context = Context(caches, inputs, kv_bytes, states, case.rows * graph.state_bytes)
    context.reset()
    return context


def _empty_state(shape: StateShape, requests: int, slots: int) -> LayerState:
    blocks = 1 + requests * slots  # Block 0 belongs to no request.
    conv = torch.empty(blocks, shape.positions(slots), shape.channels, dtype=shape.conv_dtype).mT
    sizes = blocks, shape.heads, shape.value_size, shape.key_size
    recurrent = torch.empty(sizes, dtype=shape.recurrent_dtype) if shape.heads else None
    indices = 1 + torch.randperm(requests * slots, dtype=torch.int32).view(requests, slots)
    return LayerState(conv, recurrent, indices, torch.ones(requests, dtype=torch.int32))
