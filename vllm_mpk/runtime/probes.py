"""Shows, one layer at a time, that the graph means by quantised tensors what stock's do.

Stock rounds activations to FP8, and over a whole model that noise could hide a wrong scale. So each
of its kernels is given a probe: an input that FP8 holds exactly, because every element is zero or
has one magnitude. Each function here returns the error, or raises UnsupportedError with it.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch.nn.functional import pad

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.formats import FP8_BLOCKS, FP8_MAX, Fp8
from vllm_mpk.ir.fp4 import NVFP4
from vllm_mpk.ir.graph import AttentionShape, Graph, Weight
from vllm_mpk.ir.tiled import slabs
from vllm_mpk.ops.body import ceil_div
from vllm_mpk.ops.experts import Mixture
from vllm_mpk.ops.linear import Project

# Rounding to 16 bits moves a probe and its result by at most 0.4% each.
EXACT_LIMIT = 0.03
# Stock may round a 4-bit code's product with its scale to bfloat16 before it subtracts the zero
# point's. Beside an outlier that moves a sum by 1%, and a wrong code or scale by far more.
FOUR_BIT_LIMIT = 0.1
# Experts round once more, between their GEMMs. That moves a value by 2.6%, and at most by 6.25%.
EXPERTS_LIMIT = 0.1

_BLOCK = FP8_BLOCKS.block_outputs
_FP8_TINY = 2**-6  # Smaller values are subnormal.
_SMALLEST_SCALE = 1 / (FP8_MAX * 512)  # Stock's dynamic scales stop here.
# Marlin takes NVFP4's subnormal scales for zero. Their weights are below this share of the largest.
_NVFP4_FLUSHED = 2**-12

Scale = torch.Tensor | None  # It is stock's static scale for some activations, if it has one.


def probe_projection(
    graph: Graph, weight: Weight, stock: Callable[[torch.Tensor], torch.Tensor], scale: Scale
) -> float:
    """Each row of the probe covers one block of inputs, so each result shows a single scale.

    Short sums also keep the narrow accumulators of FP8 tensor cores out of the comparison.
    """
    nodes = (x for x in graph.nodes if isinstance(x, Project) and x.weight == weight)
    inputs = next(nodes).input.size
    blocks = ceil_div(inputs, _BLOCK)
    x = _probe(graph, (blocks, _BLOCK), scale)
    rows = torch.block_diag(*x[:, None])[:, :inputs].to(graph.dtype).contiguous()
    results, errors, least = stock(rows).T, [], 0.0
    if weight.format == NVFP4:
        largest = max(terms.abs().max().item() for _, terms in _terms(graph, weight, inputs, x))
        least = _NVFP4_FLUSHED * largest
    for outputs, terms in _terms(graph, weight, inputs, x):
        ours = terms.sum(-1)
        difference = (results[outputs] - ours).abs()
        if least:
            flushed = terms.abs().where(terms.abs() < least, 0).sum(-1)
            difference = (difference - flushed).clamp(min=0)
        # A sum may cancel, so its usual size counts too.
        size = ours.abs() + terms.norm(dim=-1) + torch.finfo(graph.dtype).tiny
        errors.append((difference / size).max())
    limit = EXACT_LIMIT if isinstance(weight.format, Fp8) else FOUR_BIT_LIMIT
    return _require(module_of(weight), torch.stack(errors), limit)


def probe_experts(
    graph: Graph,
    mixture: Mixture,
    stock: Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor],
    scales: tuple[Scale, Scale],
    max_rows: int,
) -> float:
    """Each row of the probe weighs one expert. `stock` takes the rows, their weights and ids."""
    gated, (input_scale, inner_scale) = mixture.gated, scales
    count, top_k = gated.router.experts, gated.router.top_k
    x = _probe(graph, (count, mixture.width), input_scale)
    ids = (torch.arange(count)[:, None] + torch.arange(top_k)).remainder(count).to(graph.device)
    weights = torch.eye(1, top_k, dtype=torch.float32, device=graph.device).repeat(count, 1)
    batches = zip(*(y.split(max_rows) for y in (x.to(graph.dtype), weights, ids)), strict=True)
    results = torch.cat([stock(*(y.clone() for y in batch)).float() for batch in batches])

    gate, up = (_by_expert(graph, weight, gated.inner, x)[0] for weight in (gated.gate, gated.up))
    inner = gated.swiglu(gate + _bias(graph, gated.gate_bias), up + _bias(graph, gated.up_bias))
    if inner_scale is None:
        unit = (inner.abs().max() / FP8_MAX).clamp(min=_SMALLEST_SCALE)
    else:
        unit = inner_scale.abs().max()
        inner = inner.clamp(-FP8_MAX * unit, FP8_MAX * unit)
    ours, norms = _by_expert(graph, mixture.weight, mixture.width, inner)
    ours = ours + _bias(graph, mixture.bias)
    # Stock keeps fewer bits of the intermediates that it makes subnormal.
    size = _rms(ours) + _rms(norms) * unit * _FP8_TINY + torch.finfo(graph.dtype).tiny
    name = module_of(mixture.weight).rpartition(".")[0]
    return _require(name, _rms(results - ours) / size, EXPERTS_LIMIT)


def probe_kv(
    graph: Graph, layer: AttentionShape, stock: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
) -> float:
    """`stock` stores a token's keys and values, and returns them as its cache has them."""
    scales = torch.stack([graph.weights[x.name] for x in graph.kv_scales[layer.layer]])[..., None]
    # FP8's values are densest just below a power of two, so another scale soon rounds to another.
    stored = 30 * _signs(graph, (2, layer.kv_heads, layer.head_size))
    found = stock(*(stored * scales).to(graph.dtype)).float()
    return _require(f"the KV cache of {layer.layer}", (found / stored - 1).abs(), EXACT_LIMIT)


def nan_cause(graph: Graph) -> str | None:
    """Names an FP8 weight with a NaN, which some kernels would read as 480.

    It takes no memory, so it can follow an update of the weights in a full server.
    """
    for name, x in graph.weights.items():
        if x.dtype == torch.float8_e4m3fn:
            # Each of the two NaNs is the largest integer of one signedness.
            as_integers = (x.view(dtype) for dtype in (torch.int8, torch.uint8))
            if any(y.amax() == torch.iinfo(y.dtype).max for y in as_integers):
                return f"the FP8 tensor {name.partition(':')[0]} has a NaN"
    return None


def module_of(weight: Weight) -> str:
    """Returns the name that the engine's adapter gave to a quantised weight."""
    return weight.name.partition(":")[0]


def _signs(graph: Graph, shape: tuple[int, ...]) -> torch.Tensor:
    bits = torch.randint(2, shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return (2 * bits - 1).to(graph.device, torch.float32)


def _probe(graph: Graph, shape: tuple[int, ...], scale: Scale) -> torch.Tensor:
    """The magnitude is FP8's largest over a power of two, so a scale that is one too is exact."""
    unit = 1 / 32 if scale is None else scale.abs().max()
    return (_signs(graph, shape) * (unit * FP8_MAX / 16)).to(graph.dtype).float()


def _terms(
    graph: Graph, weight: Weight, inputs: int, x: torch.Tensor
) -> Iterator[tuple[slice, torch.Tensor]]:
    """Yields slabs of outputs, with their weights times the probe, as [outputs, blocks, 128]."""
    parts = graph.parts_of(weight)
    for (outputs,) in slabs((weight.size, inputs)):
        slab = weight.format.read(parts, range(outputs.start, outputs.stop), inputs)
        yield outputs, pad(slab, (0, -inputs % _BLOCK)).view(-1, *x.shape).mul_(x)


def _by_expert(
    graph: Graph, weight: Weight, size: int, x: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns each expert's projection of its own row, and the norms of its outputs' weights."""
    products, norms = x.new_empty(2, len(x), size)
    for experts, outputs in slabs((len(x), size, x.shape[1])):
        parts = {name: y[experts].flatten(1, -2) for name, y in graph.parts_of(weight).items()}
        slab = weight.format.read(parts, range(outputs.start, outputs.stop), x.shape[1])
        norms[experts, outputs] = slab.norm(dim=-1)
        products[experts, outputs] = slab.mul_(x[experts, None]).sum(-1)
    return products, norms


def _bias(graph: Graph, bias: Weight | None) -> torch.Tensor | float:
    return graph.weights[bias.name] if bias else 0.0


def _rms(x: torch.Tensor) -> torch.Tensor:
    return x.square().mean(-1).sqrt()


def _require(name: str, errors: torch.Tensor, limit: float) -> float:
    # Every weight is read here, so the kernels that cannot tell an FP8 NaN apart never meet one.
    if math.isnan(error := errors.max().item()):
        raise UnsupportedError(
            f"the start-up check failed: on a probe, {name} gives NaN (look for one among the "
            "checkpoint's weights and scales)"
        )
    if error > limit:
        raise UnsupportedError(
            f"the start-up check failed: on a probe, {name} differs from stock by {error:.1%}, "
            f"and the limit is {limit:.0%}"
        )
    return error
