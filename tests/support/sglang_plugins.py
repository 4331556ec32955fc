"""Plugins for SGLang's servers in the tests. `sglang_servers` installs those that a test names."""

from dataclasses import replace

import torch

LAST_WIN = 60  # Stock wins for a lone request that is longer than this, and for more than four.
_QUANTIZATION = "sglang.srt.layers.quantization"
_COMPRESSED = f"{_QUANTIZATION}.compressed_tensors.compressed_tensors.CompressedTensorsConfig"


def whole_pages():
    """FlashAttention reads only a page's first slot."""

    def require_whole_pages(runner, batch, *args, **kwargs):
        for request, length in zip(batch.req_pool_indices, batch.seq_lens, strict=True):
            slots = runner.req_to_token_pool.req_to_token[request, :length].cpu()
            offsets = torch.arange(len(slots)) % runner.page_size
            pages = slots[torch.arange(len(slots)) - offsets] // runner.page_size
            assert (slots == pages * runner.page_size + offsets).all(), "a page is scattered"

    _hook(
        "sglang.srt.model_executor.model_runner.ModelRunner.forward", require_whole_pages, "BEFORE"
    )


def wrong_attention():
    from vllm_mpk.ops import attention

    attend = attention.attend
    attention.attend = lambda *x: attend(*x[:4], replace(x[4], scale=-x[4].scale))


def made_up_times():
    """The real steps are timed, and other times replace theirs. The host then seems very slow."""
    from vllm_mpk.engines.sglang.timed_steps import TimedSteps
    from vllm_mpk.runtime.decoder import Decoder
    from vllm_mpk.serving import path_timing

    def made_up(steps, rows, context, time_shape=TimedSteps.time_shape):
        real = time_shape(steps, rows, context)
        assert min(real.megakernel_ms, real.stock_ms) > 0
        ours = context if rows == 1 else 0 if rows <= 4 else 99
        return path_timing.Timing(rows, context, ours, LAST_WIN + 0.5)

    Decoder.is_timed, Decoder.token_seconds = True, property(lambda _: 1e-6, lambda *_: None)
    path_timing.BATCH_SIZES, path_timing.CONTEXTS = (1, 4, 8), (8, 80)
    path_timing.BUDGET_SECONDS = 1e6
    TimedSteps.time_shape = made_up


def fp8_kernels():
    """Stands in for the GPU's kernels, but leaves activations unrounded. SGLang lays the weights
    out as it does on Hopper."""
    if torch.cuda.is_available():
        return

    def by_rows(input, weight, weight_scale, bias=None, **options):
        dequantized = (weight.T.float() * weight_scale.view(-1, 1)).to(input.dtype)
        return torch.nn.functional.linear(input, dequantized, bias)

    def by_blocks(input, weight, block_size, weight_scale, bias=None, **options):
        scales = weight_scale.repeat_interleave(block_size[0], 0)
        scales = scales.repeat_interleave(block_size[1], 1)[: len(weight), : weight.shape[1]]
        return torch.nn.functional.linear(input, (weight.float() * scales).to(input.dtype), bias)

    def quantize_rows(weight, group_size):
        scales = weight.float().abs().amax(-1, keepdim=True) / 448
        return (weight / scales).to(torch.float8_e4m3fn), scales

    for target, stand_in in {
        f"{_QUANTIZATION}.fp8_utils.apply_fp8_linear": by_rows,
        f"{_QUANTIZATION}.fp8_utils.triton_w8a8_block_fp8_linear": by_blocks,
        f"{_QUANTIZATION}.fp8_utils.cutlass_fp8_supported": lambda: True,
        f"{_QUANTIZATION}.fp8.per_token_group_quant_fp8": quantize_rows,
        f"{_COMPRESSED}._check_scheme_supported": lambda *_, **__: True,
    }.items():
        _hook(target, stand_in, "REPLACE")


def moving_scales():
    """The second update of FP8 weights leaves their scales in new tensors."""

    def move(_, method, layer):
        layer.loads = getattr(layer, "loads", 0) + 1
        if layer.loads == 3:
            kept.append(layer.weight_scale_inv.data)  # Stock's CUDA graphs still read these.
            layer.weight_scale_inv.data = kept[-1].clone()

    kept = []
    _hook(f"{_QUANTIZATION}.fp8.Fp8LinearMethod.process_weights_after_loading", move, "AFTER")


def seeded_draws():
    """SGLang's hash of a seed is one of its GPU kernels."""

    def draw(logprobs, seeds, positions):
        generator = torch.Generator().manual_seed(int(seeds[0] + positions[0]))
        return torch.multinomial(logprobs.exp(), 1, generator=generator)

    if not torch.cuda.is_available():
        _hook("sglang.srt.layers.sampler.multinomial_with_seed", draw, "REPLACE")


def tree_kernels():
    """Has SGLang take its Triton kernels for drafts, which the CPU can interpret."""
    if torch.cuda.is_available():
        return
    from sglang.kernels.ops.speculative import cache_locs, spec_tree

    cache_locs._is_xpu = spec_tree._is_xpu = True


def _hook(target, function, kind):
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register(target, function, HookType[kind])
