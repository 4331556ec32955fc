"""Stands in for the attention back end. Importing this module registers it."""

from typing import Any

import torch
from vllm.v1.attention.backends import cpu_attn
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from vllm_mpk.engines.vllm.support import FP8_KV_DTYPES
from vllm_mpk.ir.formats import FP8, to_fp8


class MetadataBuilder(cpu_attn.CPUAttentionMetadataBuilder):
    def build(self, common_prefix_len: int, common_attn_metadata: Any, **hints: Any) -> Any:
        return common_attn_metadata


class TorchAttention(cpu_attn.CPUAttentionBackendImpl):
    """Serves stock steps, on the GPU's cache layout: [blocks, heads, block size, K and V].

    With an FP8 cache it rounds the queries and the softmax's terms too, as FlashAttention 3 does.
    """

    supports_quant_query_input = True

    def do_kv_cache_update(
        self,
        layer: Any,
        key: torch.Tensor,
        value: torch.Tensor,
        cache: torch.Tensor,
        slots: torch.Tensor,
    ) -> None:
        live, block_size = slots >= 0, cache.shape[2]
        if self.kv_cache_dtype in FP8_KV_DTYPES:
            key = to_fp8(key.float() / layer._k_scale.view(-1, 1)).view(cache.dtype)
            value = to_fp8(value.float() / layer._v_scale.view(-1, 1)).view(cache.dtype)
        entries = torch.cat([key, value], -1)[: len(slots)]
        cache[slots[live] // block_size, :, slots[live] % block_size] = entries[live]

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        cache: torch.Tensor,
        batch: Any,
        output: torch.Tensor,
        **scales: Any,
    ) -> torch.Tensor:
        if self.alibi_slopes is not None:
            raise NotImplementedError("ALiBi needs a GPU")
        if batch is None:  # This is a dummy run.
            return output.zero_()
        block_size, starts = cache.shape[2], batch.query_start_loc.tolist()
        for row, length in enumerate(batch.seq_lens[: batch.num_reqs].tolist()):
            tokens = slice(starts[row], starts[row + 1])
            window = layer.sliding_window or length
            # Blocks before the window may have been freed.
            at = torch.arange(max(0, length - (tokens.stop - tokens.start) + 1 - window), length)
            entries = cache[batch.block_table_tensor[row, at // block_size], :, at % block_size]
            age = at[tokens.start - tokens.stop :, None] - at
            visible = (age.abs() < window) & ((age >= 0) | (not batch.causal))
            for first, last in _bidirectional_spans(layer, batch, row):
                inside = (first <= at) & (at <= last)
                visible |= inside[tokens.start - tokens.stop :, None] & inside
            if getattr(layer, "mm_prefix_clamp_sliding_window", False):
                visible &= age < window
            queries = query[tokens].float().unflatten(1, (entries.shape[1], -1))
            if is_fp8 := self.kv_cache_dtype in FP8_KV_DTYPES:
                keys, values = entries.view(FP8).float().chunk(2, -1)
                keys, values = (
                    keys * layer._k_scale.view(-1, 1),
                    values * layer._v_scale.view(-1, 1),
                )
                queries = _unscaled_queries(queries, layer)
            else:
                keys, values = entries.float().chunk(2, -1)
            scores = torch.einsum("thgd,phd->hgtp", queries, keys) * self.scale
            if cap := self.logits_soft_cap:
                scores = cap * (scores / cap).tanh()
            scores = scores.masked_fill(~visible, -torch.inf)
            weights = scores.softmax(-1)
            if self.sinks is not None:
                sinks = self.sinks.view(*scores.shape[:2], 1, 1)
                weights *= (scores.logsumexp(-1, keepdim=True) - sinks).sigmoid()
            if is_fp8:
                weights = _rounded_weights(weights)
            output[tokens] = torch.einsum("hgtp,phd->thgd", weights, values).flatten(1, 2)
        return output


def _bidirectional_spans(layer: Any, batch: Any, row: int) -> list[tuple[int, int]]:
    """In some models, the tokens of an image all see each other."""
    spans = getattr(batch, "mm_req_doc_ranges", None)
    return spans[row] if spans and layer.use_mm_prefix else []


def _unscaled_queries(queries: torch.Tensor, layer: Any) -> torch.Tensor:
    """The layer has divided them by their scale, and rounded them."""
    return queries * layer._q_scale.view(-1, 1, 1)


def _rounded_weights(weights: torch.Tensor) -> torch.Tensor:
    """FlashAttention 3 scales the softmax's largest term to 256."""
    unit = weights.amax(-1, keepdim=True) / 256
    return to_fp8(weights / unit).float() * unit


@register_backend(AttentionBackendEnum.CPU_ATTN)
class Backend(cpu_attn.CPUAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type:
        return TorchAttention

    @staticmethod
    def get_builder_cls() -> type:
        return MetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(*args: Any, **kwargs: Any) -> list[Any]:
        return [cpu_attn.MultipleOf(16)]

    @classmethod
    def supports_kv_cache_dtype(cls, kv_cache_dtype: str | None) -> bool:
        return kv_cache_dtype in (None, "auto", "bfloat16", "float16", *FP8_KV_DTYPES)

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True


# The builder would refuse FP8 on most CPUs, for kernels that never run here.
cpu_attn._get_attn_isa = lambda *_, **__: "vec"
