"""How an engine describes a layer that a trace does not enter, in words that all engines share.

An adapter fills in what its engine's layer does, and judges nothing. The operator decides what it
supports, and refuses the rest by name (`require_supported` in its file of `ops`).
Each default is the plain form.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.nn.functional import gelu, silu


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    name: str  # A refusal calls the layer this.
    layer: str  # The engine binds the layer's KV cache by this name. Several may share one.
    scale: float  # It multiplies each product of a query and a key.
    window: int = 0  # A token sees this many positions, its own among them, or all if this is 0.
    soft_cap: float = 0.0  # Unless this is 0, a score becomes cap * tanh(score / cap).
    soft_cap_function: str = "tanh"
    is_causal: bool = True
    sees_later_queries: bool = False  # A token also sees its request's later tokens in the step.
    is_cross_attention: bool = False
    is_chunked: bool = False  # A token sees only its own chunk of the positions.
    has_anchored_window: bool = False  # The window keeps the first positions too.
    has_mask: bool = False  # The mask is more than causality and the window.
    has_alibi: bool = False
    # Each query head has a logit here, which joins only the denominator of its softmax.
    sinks: torch.Tensor | None = None
    has_temperature: bool = False  # Queries are scaled by their position.
    has_dropout: bool = False
    shares_kv: bool = False  # It reads a KV cache whose new keys and values it is not given.
    # These are options that only this engine has, by name. The layer uses those that are true.
    engine_options: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class ShortConvSpec:
    name: str  # A refusal calls the layer this.
    layer: str  # The engine binds the layer's state by this name.
    conv_dtype: torch.dtype | None = None  # The last inputs are kept in this, or in the model's.
    # These are options that only this engine has, by name. The layer uses those that are true.
    engine_options: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec(ShortConvSpec):
    """A gated delta net starts with a short convolution."""

    epsilon: float  # This is the gated norm's.
    state_dtype: torch.dtype | None = None  # The recurrent state has this, or the model's.
    activation: str = "silu"  # It follows the convolution.
    gate_activation: str = "silu"
    has_conv_bias: bool = False


class GateOrder(NamedTuple):
    """How one tensor interleaves an expert's rows of gates and of ups."""

    up_first: bool = False
    block: int = 0  # This many gates or ups lie together. All of them do if this is 0.

    def split(self, both: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns views of the gates and the ups, as [experts, blocks, block rows, columns]."""
        blocks = both.unflatten(1, (-1, 2, self.block or both.shape[1] // 2))
        return blocks[:, :, int(self.up_first)], blocks[:, :, int(not self.up_first)]


class SwiGlu(NamedTuple):
    """Joins an expert's gate and up projections: gate * sigmoid(alpha * gate) * (up + beta)."""

    alpha: float = 1.0
    beta: float = 0.0
    limit: float = 0.0  # Unless this is 0, it first caps the gate, and clamps up on both sides.
    is_gelu: bool = False  # It is a GeGLU instead: up * the gate's GELU, in its tanh approximation.

    def __call__(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        if self.is_gelu:
            return gelu(gate, approximate="tanh") * up
        if self.limit:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return silu(self.alpha * gate) / self.alpha * (up + self.beta)


@dataclass(frozen=True, kw_only=True)
class MoESpec:
    """Where the router and the experts are separate modules, each fills in only its own half."""

    name: str  # A refusal calls the layer this.

    # These describe the router.
    top_k: int = 1
    scoring: str = "softmax"
    renormalize: bool = False  # A token's weights sum to 1.
    score_factor: float = 1.0  # The adapter multiplies the experts' sum by it.
    score_bias: torch.Tensor | None = None  # It counts in the choice, but not in the weights.
    expert_factors: torch.Tensor | None = None  # Last, each weight is multiplied by its expert's.
    groups: int = 1  # The experts form this many groups, of which a token first picks `top_groups`.
    top_groups: int = 1
    has_custom_routing: bool = False
    routes_shared_expert: bool = False  # The shared expert is stored among the routed ones.

    # These describe the experts.
    gate_order: GateOrder = GateOrder()  # noqa: RUF009 (it is immutable)
    activation: str = "silu"  # An adapter leaves this as it is if `swiglu` describes the gate.
    swiglu: SwiGlu = SwiGlu()  # noqa: RUF009 (it is immutable)
    is_gated: bool = True
    is_transposed: bool = False  # The weights are [experts, inputs, outputs].
    has_modified_gate: bool = False  # It computes something other than `swiglu`.
    has_output_norm: bool = False
    weighs_inputs: bool = False  # The scores multiply the experts' inputs, not their outputs.

    # These are options that only this engine has, by name. The layer uses those that are true.
    engine_options: Mapping[str, object] = field(default_factory=dict)
