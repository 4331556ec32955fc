"""Stands in for the kernels of hybrid models, on the GPU's layout of their state.

Importing this module patches vLLM. The layers then run their code for CUDA, around these.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch.nn.functional import silu, softplus
from vllm import _cpu_ops
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba import short_conv
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.models.qwen3_5.nvidia import model, mtp
from vllm.v1.worker import mamba_utils

from vllm_mpk.engines.vllm.worker.fused_kernels import plain_kernels

_CUDA_MODULES = {
    "vllm.model_executor.models.qwen3_5": model,
    "vllm.model_executor.models.qwen3_5_mtp": mtp,
}


def class_on_cuda(model_class: type) -> type:
    module = _CUDA_MODULES.get(model_class.__module__)
    return getattr(module, model_class.__name__) if module else model_class


def _convolve(
    x: torch.Tensor, state: torch.Tensor, weight: torch.Tensor, bias: Any, accepted: int | None
) -> torch.Tensor:
    """`x` has one request's tokens, and `state` has a row for each earlier input.

    With `accepted`, the state keeps all of the new inputs, since any of them may be rejected.
    """
    width = weight.shape[1]
    window = torch.cat([state[(accepted or 1) - 1 :][: width - 1].to(x.dtype), x])
    kept = window[1:] if accepted else window[1 - width :]
    state[: len(kept)] = kept
    sums = (window.float().unfold(0, width, 1) * weight).sum(-1)
    return sums if bias is None else sums + bias


def _spans(starts: torch.Tensor) -> list[slice]:
    return [slice(*pair) for pair in pairwise(starts.tolist())]


# A short convolution calls these two. Their states are [blocks, channels, inputs].


def _convolve_prompts(
    x: torch.Tensor, weight: torch.Tensor, bias: Any, conv_states: torch.Tensor, **batch: Any
) -> torch.Tensor:
    output, spans = torch.empty_like(x), _spans(batch["query_start_loc"])
    requests = zip(spans, batch["cache_indices"], batch["has_initial_state"], strict=True)
    for span, block, has_past in requests:
        state = conv_states[int(block)].T
        if not has_past:
            state.zero_()
        output.T[span] = _convolve(x.T[span], state, weight, bias, None)
    return output


def _convolve_decodes(
    x: torch.Tensor, states: torch.Tensor, weight: torch.Tensor, bias: Any, **batch: Any
) -> torch.Tensor:
    output, accepted = torch.empty_like(x), batch.get("num_accepted_tokens")
    for index, span in enumerate(_spans(batch.get("query_start_loc", torch.arange(len(x) + 1)))):
        state = states[int(batch["conv_state_indices"][index].flatten()[0])].T
        count = None if accepted is None else int(accepted[index])
        output[span] = _convolve(x[span], state, weight, bias, count)
    return output


def _requests(batch: Any) -> Iterator[tuple[torch.Tensor, list[int], int | None, bool]]:
    """Yields each request's tokens, state blocks, last accepted count and whether it has a past.

    The count is None unless the request verifies drafts.
    """
    if batch.num_spec_decodes:
        for index, span in enumerate(_spans(batch.spec_query_start_loc)):
            blocks, accepted = batch.spec_state_indices_tensor, batch.num_accepted_tokens
            yield batch.spec_token_indx[span], blocks[index].tolist(), int(accepted[index]), True
    if batch.non_spec_query_start_loc is not None:
        tokens, pasts = batch.non_spec_token_indx, batch.has_initial_state
        tokens = torch.arange(batch.num_actual_tokens) if tokens is None else tokens
        for index, span in enumerate(_spans(batch.non_spec_query_start_loc)):
            block = int(batch.non_spec_state_indices_tensor[index])
            yield tokens[span], [block], None, pasts is None or bool(pasts[index])


def _gated_delta_rule(
    layer: Any, mixed_qkv: torch.Tensor, b: torch.Tensor, a: torch.Tensor, core_attn_out: Any
) -> None:
    core_attn_out.zero_()
    if not (batch := (get_forward_context().attn_metadata or {}).get(layer.prefix)):
        return  # This is a dummy run.
    inputs, states = layer.kv_cache
    inputs = inputs.mT if is_conv_state_dim_first() else inputs
    heads, key_size, keys = states.shape[1], layer.head_k_dim, layer.key_dim // layer.tp_size
    decays = (-layer.A_log.exp() * softplus(a.float() + layer.dt_bias)).exp()
    for tokens, blocks, accepted, has_past in _requests(batch):
        if not has_past:
            inputs[blocks[0]] = states[blocks[0]] = 0
        weight = layer.conv1d.weight[:, 0]
        mixed = silu(_convolve(mixed_qkv[tokens], inputs[blocks[0]], weight, None, accepted))
        pairs = mixed[:, : 2 * keys].unflatten(1, (2, -1, key_size))
        pairs = pairs * (pairs.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        pairs = pairs.repeat_interleave(heads // pairs.shape[2], 2)
        state = states[blocks[(accepted or 1) - 1]].float()
        for row, (token, (query, key)) in enumerate(zip(tokens.tolist(), pairs, strict=True)):
            state = state * decays[token, :, None, None]
            error = mixed[row, 2 * keys :].view(heads, -1, 1) - state @ key[:, :, None]
            state = state + b[token, :, None, None].float().sigmoid() * error * key[:, None]
            core_attn_out[token] = (state @ query[:, :, None])[..., 0] * key_size**-0.5
            states[blocks[row if accepted else 0]] = state


def _forward(layer: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    layer._fused_gdn_gated_rms_norm = None  # The layer then calls its norm's own module.
    return _forward_cuda(layer, *args, **kwargs)


class _AsIfOnCuda(torch.Tensor):
    is_cuda = True


def _aligned_indices(context: Any, lengths: torch.Tensor, requests: int) -> torch.Tensor:
    """vLLM insists on a GPU for this kernel, though Triton's interpreter runs it."""
    return _stock_indices(context, lengths.as_subclass(_AsIfOnCuda), requests)


for _owner, _name, _kernel in plain_kernels():
    setattr(_owner, _name, _kernel)

_forward_cuda = QwenGatedDeltaNetAttention.forward_cuda
QwenGatedDeltaNetAttention.forward_cpu = QwenGatedDeltaNetAttention.forward_cuda = _forward
core_on_cuda = QwenGatedDeltaNetAttention._forward_core  # It can decode, slowly, on a CPU too.
QwenGatedDeltaNetAttention._forward_core = _gated_delta_rule
QwenGatedDeltaNetAttention.get_cache_checkpoint_alignment = lambda layer: None

short_conv.ShortConv.forward_native = short_conv.ShortConv.forward_cuda
short_conv.causal_conv1d_fn, short_conv.causal_conv1d_update = _convolve_prompts, _convolve_decodes

_stock_indices = mamba_utils.MambaSpecDecodeGPUContext.compute_aligned_state_indices
mamba_utils.MambaSpecDecodeGPUContext.compute_aligned_state_indices = _aligned_indices
vars(_cpu_ops).pop("causal_conv1d_weight_pack", None)  # The wheel lacks its operator.
mamba_utils._TEMPORAL_TILES = 1  # Triton's interpreter would run a copy's tiles one by one.
