"""The KV cache of `generate`, in which each row has one block."""

from collections.abc import Sequence

import torch
from torch.nn.utils.rnn import pad_sequence

from vllm_mpk.engines.pytorch.models import CausalLm, OwnDecoder
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.graph import Graph
from vllm_mpk.ops.embedding import Embed
from vllm_mpk.ops.rotary import Angles
from vllm_mpk.runtime.decoder import Decoder, LayerCache
from vllm_mpk.runtime.executor import StepInputs


class RowCache:
    """It is kept from call to call, and replaced when a call needs more."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self.inputs = StepInputs.empty(1, decoder.graph.device)
        self._layers: dict[str, LayerCache] = {}
        self._rows = self._positions = 0

    def prefill(
        self, model: CausalLm | OwnDecoder, prompts: Sequence[torch.Tensor], new_tokens: int
    ) -> None:
        """A prompt's last token is left to the first decode step, which then samples from it."""
        positions = max(map(len, prompts)) + new_tokens - 1
        _require_in_tables(self._decoder.graph, torch.cat(list(prompts)), positions)
        if len(prompts) > self._rows or positions > self._positions:
            self._allocate(len(prompts), positions)
        # Attention is causal, so padding on the right needs no mask, and no step reads its KV.
        ids = pad_sequence([prompt[:-1] for prompt in prompts], batch_first=True)
        if ids.numel():
            for layer, halves in model.prefill(ids.to(self._decoder.graph.device)).items():
                for cached, half in zip(self._layers[layer][:2], halves, strict=True):
                    cached[: len(ids), :, : ids.shape[1]] = half

    def stage(self, rows: list[int], tokens: list[int], pasts: list[int]) -> None:
        """Make these rows the next step's, each with its token and the length of its past."""
        blocks, positions = torch.tensor(rows), torch.tensor(pasts)
        slots = blocks * self._positions + positions
        values = torch.tensor(tokens), positions, positions + 1, slots, blocks[:, None]
        for tensor, value in zip(self.inputs, values, strict=True):
            tensor[: len(rows)].copy_(value, non_blocking=True)

    @torch.inference_mode(False)  # a later call may be outside that mode
    def _allocate(self, rows: int, positions: int) -> None:
        graph = self._decoder.graph
        self._rows = self._positions = 0  # in case memory runs out
        self._layers = {}
        self._decoder.unbind()  # the old cache and the new need not fit together
        layers = {}
        for node in graph.attentions:
            shape = (2, rows, node.kv_heads, positions, node.head_size)
            both = torch.empty(shape, dtype=graph.dtype, device=graph.device)
            layers[node.layer] = LayerCache(both[0], both[1])
        self._decoder.bind(layers, self.inputs)
        self._layers, self._rows, self._positions = layers, rows, positions


def _require_in_tables(graph: Graph, tokens: torch.Tensor, positions: int) -> None:
    for node in graph.nodes:
        match node:
            case Embed(table=table) if tokens.min() < 0 or tokens.max() >= table.size:
                raise ValueError(f"input_ids has tokens outside the vocabulary of {table.size}")
            case Angles(table=table) if table and positions > table.size:
                raise UnsupportedError(
                    f"this needs {positions} positions, and {table.name} has {table.size}"
                )
