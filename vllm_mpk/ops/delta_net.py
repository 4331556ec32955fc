"""The gated delta net of Qwen3.5 and Qwen3-Next: all that lies between its projections.

For each token, and each value head with its state S:

    q, k, v = silu(conv(q, k, v))        q and k are then L2-normalised, and q scaled
    S       = S * exp(-exp(decay_log) * softplus(decay + decay_bias))
    S       = S + sigmoid(beta) * (v - S k) k^T
    output  = rms_norm(S q) * silu(gate)
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import silu, softplus

from vllm_mpk import _C
from vllm_mpk.errors import UnsupportedError, refuse_used
from vllm_mpk.ir.builder import Builder
from vllm_mpk.ir.graph import StateShape, Weight
from vllm_mpk.ir.specs import DeltaNetSpec
from vllm_mpk.ir.values import TOKENS, Elements, Runs, describe, locate_runs, shape_of, vector
from vllm_mpk.ops.body import EngineTensor, Operator, Regions, Tensors, Tile
from vllm_mpk.ops.norm import rms_norm
from vllm_mpk.ops.registry import Context, lowering, rule
from vllm_mpk.ops.state import (
    NULL_BLOCK,
    Request,
    StateBody,
    Stateful,
    conv_fields,
    require_readable,
    state_operands,
)

HEAD_SIZES = (32, 64, 96, 128)  # The workers' registers hold one head's state.
L2_EPSILON = 1e-6
_INPUTS = ("query", "key", "value", "gate", "beta", "decay")
_VECTORS = ("decay_log", "decay_bias", "norm")


class DeltaRule(Stateful):
    """Each input has a run of columns for each key head, which its value heads share out."""

    query: Runs
    key: Runs
    value: Runs
    gate: Runs
    beta: Runs
    decay: Runs
    decay_log: Weight
    decay_bias: Weight
    norm: Weight
    epsilon: float
    is_sigmoid_gated: bool
    state_dtype: torch.dtype

    @property
    def state(self) -> StateShape:
        conv = self.layer, self.conv_weight.size, self.conv_width, self.conv_dtype
        sizes = self.decay_log.size, self.norm.size, self.key.size
        return StateShape(*conv, *sizes, self.state_dtype)


def require_supported(spec: DeltaNetSpec) -> None:
    """This is the one list of the forms of a gated delta net that are refused, for every engine."""
    gate = spec.gate_activation
    features = {
        f"the activation {spec.activation}": spec.activation not in ("silu", "swish"),
        f"a gate by {gate}": gate not in ("silu", "swish", "sigmoid"),
        "a bias in its convolution": spec.has_conv_bias,
    }
    refuse_used(spec.name, {**features, **spec.engine_options})


def delta_net(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    gate: torch.Tensor,
    beta: torch.Tensor,
    decay: torch.Tensor,
    conv_weight: torch.Tensor,
    decay_log: torch.Tensor,
    decay_bias: torch.Tensor,
    norm: torch.Tensor,
    spec: DeltaNetSpec,
) -> torch.Tensor:
    """A trace calls this on views of the projections' outputs, before the convolution.

    The first four are [..., heads, head size], and `beta` and `decay` are [..., value heads].
    """
    require_supported(spec)
    inputs, vectors = [query, key, value, gate, beta, decay], [decay_log, decay_bias, norm]
    dtypes = (dtype or value.dtype for dtype in (spec.conv_dtype, spec.state_dtype))
    forms = spec.epsilon, spec.gate_activation == "sigmoid", *dtypes
    return _opaque(inputs, conv_weight, vectors, spec.name, spec.layer, *forms)


@torch.library.custom_op("vllm_mpk::delta_net", mutates_args=())
def _opaque(
    inputs: list[torch.Tensor],
    conv_weight: torch.Tensor,
    vectors: list[torch.Tensor],
    name: str,
    layer: str,
    epsilon: float,
    is_sigmoid_gated: bool,
    conv_dtype: torch.dtype,
    state_dtype: torch.dtype,
) -> torch.Tensor:
    raise RuntimeError("vllm_mpk::delta_net exists only in traces")


_opaque.register_fake(lambda inputs, *_: inputs[2].new_empty(inputs[2].shape))


@rule("vllm_mpk.delta_net")
def _delta_net(
    builder: Builder,
    inputs: list[Any],
    conv_weight: Any,
    vectors: list[Any],
    name: str,
    layer: str,
    epsilon: float,
    is_sigmoid_gated: bool,
    conv_dtype: torch.dtype,
    state_dtype: torch.dtype,
) -> Elements:
    (key_heads, key_size), (heads, value_size) = (shape_of(x)[-2:] for x in inputs[1:3])
    if key_size not in HEAD_SIZES or value_size not in HEAD_SIZES:
        raise UnsupportedError(
            f"{name} has heads of sizes {key_size} and {value_size}, not among {HEAD_SIZES}"
        )
    keys, values = key_heads * key_size, heads * value_size
    weights = list(map(vector, vectors))
    sizes = [shape_of(x).numel() // TOKENS for x in inputs] + [x.size for x in weights]
    if heads % key_heads or sizes != [keys, keys, values, values, *[heads] * 4, value_size]:
        raise UnsupportedError(f"{name} has sizes {sizes}, which do not suit {key_heads} key heads")

    def runs_of(x: Any) -> Runs:
        if runs := locate_runs(x, key_heads):
            return runs
        raise UnsupportedError(f"unknown operator: {name} takes a permutation of {describe(x)}")

    conv = *conv_fields(builder, name, conv_weight, 2 * keys + values), conv_dtype
    operands: list[Any] = [*map(runs_of, inputs), *weights, epsilon, is_sigmoid_gated, state_dtype]
    node = builder.add(DeltaRule(values, layer, *conv, *operands))
    return Elements.of(node, shape_of(inputs[2]))


@lowering(DeltaRule)
def _lower(node: DeltaRule, context: Context) -> Operator:
    inputs: dict[str, Runs] = {name: getattr(node, name) for name in _INPUTS}
    vectors: dict[str, Weight] = {name: getattr(node, name) for name in _VECTORS}
    forms: dict[str, Any] = {f"{name}_pitch": x.pitch for name, x in inputs.items()}
    for name, x in vectors.items():
        dtype = context.graph.weights[x.name].dtype
        forms[f"{name}_dtype"] = require_readable(x.name, dtype, context)
    for name in ("conv_dtype", "state_dtype"):
        forms[name] = require_readable(f"the state of {node.layer}", getattr(node, name), context)
    body = DeltaNet(
        key_heads=node.key.count,
        group_size=node.beta.size,
        key_size=node.key.size,
        value_size=node.norm.size,
        epsilon=node.epsilon,
        is_sigmoid_gated=node.is_sigmoid_gated,
        conv_width=node.conv_width,
        **forms,
    )
    return body.on(
        **{name: x.columns for name, x in inputs.items()},
        **vectors,
        **state_operands(node, context),
        state=EngineTensor(node.layer, "recurrent"),
    )


@dataclass(frozen=True, kw_only=True)
class DeltaNet(StateBody):
    """A tile is one key head. The twin's parts also share out a request's value heads."""

    key_heads: int
    group_size: int  # This many value heads share a key head.
    key_size: int
    value_size: int
    epsilon: float
    is_sigmoid_gated: bool
    state_dtype: torch.dtype
    # The key heads' columns of each input are this far apart.
    query_pitch: int
    key_pitch: int
    value_pitch: int
    gate_pitch: int
    beta_pitch: int
    decay_pitch: int
    decay_log_dtype: torch.dtype
    decay_bias_dtype: torch.dtype
    norm_dtype: torch.dtype

    operands = (
        *(*_INPUTS, *_VECTORS, "conv_weight"),
        *("conv_state", "state", "indices", "accepted", "output"),
    )
    strided = tuple(x for x in operands if x != "state")
    pooled = by_columns = True

    @property
    def weight_dtypes(self) -> dict[str, torch.dtype]:
        return {name: getattr(self, f"{name}_dtype") for name in _VECTORS}

    def constants(self) -> dict[str, float]:
        return {**super().constants(), "l2_epsilon": L2_EPSILON, "scale": self.key_size**-0.5}

    def tiles(self, sms: int) -> list[Tile]:
        parts = max(1, min(sms // self.key_heads, self.group_size * _C.MAX_ROWS))
        heads = range(self.key_heads)
        return [Tile(head, head + 1, part, parts) for part in range(parts) for head in heads]

    def reads(self, tile: Tile) -> Regions:
        sizes = [self.key_size, self.group_size * self.value_size, self.group_size]
        starts = (tile.begin * getattr(self, f"{name}_pitch") for name in _INPUTS)
        return {_INPUTS[i]: range(start, start + sizes[i // 2]) for i, start in enumerate(starts)}

    def weight_rows(self, tile: Tile) -> dict[str, range]:
        heads = range(tile.begin * self.group_size, tile.end * self.group_size)
        channels = range(int(self._channels(tile)[-1]) + 1)
        norm = range(self.value_size)
        return {"conv_weight": channels, "decay_log": heads, "decay_bias": heads, "norm": norm}

    def writes(self, tile: Tile) -> Regions:
        size = self.group_size * self.value_size
        return {"output": range(tile.begin * size, tile.end * size)}

    def _channels(self, tile: Tile) -> torch.Tensor:
        """The convolution has all heads' queries, then their keys, and then their values."""
        keys = tile.begin * self.key_size + torch.arange(self.key_size)
        values = torch.tensor(self.writes(tile)["output"])
        size = self.key_heads * self.key_size
        return torch.cat([keys, size + keys, 2 * size + values])

    def advance(self, tile: Tile, request: Request, tensors: Tensors) -> torch.Tensor:
        heads = slice(tile.begin * self.group_size, tile.end * self.group_size)
        *raw, gate, beta, decay = (
            tensors[name][request.rows, x.start : x.stop].float()
            for name, x in self.reads(tile).items()
        )
        mixed = silu(self.convolve(request, torch.cat(raw, 1), self._channels(tile), tensors))
        query, key, value = mixed.split([x.shape[1] for x in raw], 1)
        query, key = (x * (x.square().sum(-1, True) + L2_EPSILON).rsqrt() for x in (query, key))
        rate = tensors["decay_log"][heads].float().exp()
        kept = (-rate * softplus(decay + tensors["decay_bias"][heads])).exp()
        gate = gate.sigmoid() if self.is_sigmoid_gated else silu(gate)

        pages, shape = tensors["state"], (self.group_size, self.value_size)
        state, outputs = pages[request.blocks[request.start], heads], []
        for j, block in enumerate(request.blocks[: len(key)]):
            state = state.float() * kept[j, :, None, None]
            change = beta[j, :, None].sigmoid() * (value[j].view(shape) - state @ key[j])
            state += change[..., None] * key[j]
            y = rms_norm(state @ query[j] * self.key_size**-0.5, tensors["norm"], 0, self.epsilon)
            outputs.append(y.flatten() * gate[j])
            state = state.to(pages.dtype)  # The next row finds what a later step would.
            if block > NULL_BLOCK:
                pages[block, heads] = state
        return torch.stack(outputs)
