"""Routing by biased sigmoid scores, among the best groups of experts, as in DeepSeek-V3.

The bias and the groups decide which experts a token takes, but not how it weighs them. So this
operator only sets the other experts' logits to minus infinity, and plain top-k routing follows.
"""

from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.builder import Builder
from vllm_mpk.ir.graph import Columns, Node, Weight
from vllm_mpk.ir.values import Elements, vector
from vllm_mpk.ops.body import Body, Operator, Regions, Row, Tensors, Tile
from vllm_mpk.ops.registry import Context, lowering, rule

MAX_GROUPS = 32  # A lane holds each group's score.


class Selection(NamedTuple):
    """A token takes `top_k` experts from the `top_groups` groups whose best two score highest."""

    top_k: int
    groups: int
    top_groups: int


@torch.library.custom_op("vllm_mpk::mask_unchosen", mutates_args=())
def mask_unchosen(
    logits: torch.Tensor, bias: torch.Tensor, top_k: int, groups: int, top_groups: int
) -> torch.Tensor:
    """Of equal scores, the lower group or expert wins."""

    def without_worst(values: torch.Tensor, scores: torch.Tensor, kept: int) -> torch.Tensor:
        ranks = scores.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
        return values.masked_fill(ranks >= kept, -torch.inf)

    scores = (logits.float().sigmoid() + bias).unflatten(1, (groups, -1))
    if top_groups < groups:
        scores = without_worst(scores, scores.topk(2).values.sum(-1, keepdim=True), top_groups)
    return without_worst(logits, scores.flatten(1), top_k)


mask_unchosen.register_fake(lambda logits, *_: logits.new_empty(logits.shape))


class MaskUnchosen(Node):
    logits: Columns
    bias: Weight
    selection: Selection


@rule("vllm_mpk.mask_unchosen")
def _trace(builder: Builder, logits: Any, bias: Any, *selection: int) -> Elements:
    source = builder.token_major(logits)
    node = MaskUnchosen(source.columns.size, source.columns, vector(bias), Selection(*selection))
    return builder.add_like(source, node)


@lowering(MaskUnchosen)
def _lower(node: MaskUnchosen, context: Context) -> Operator:
    return BiasedRouting(node.width, *node.selection).on(logits=node.logits, bias=node.bias)


@dataclass(frozen=True)
class BiasedRouting(Body):
    """One task takes all rows."""

    experts: int
    top_k: int
    groups: int
    top_groups: int

    operands = ("logits", "bias", "output")
    polls = takes_wide_steps = deals_rows = has_parts = True
    strided = ("bias",)
    weight_dtypes = MappingProxyType({"bias": torch.float32})

    def __post_init__(self) -> None:
        size, rest = divmod(self.experts, self.groups)
        if rest or size < 2 or self.groups > MAX_GROUPS or self.top_k > self.top_groups * size:
            raise UnsupportedError(
                f"a router picks {self.top_k} of {self.experts} experts "
                f"from {self.top_groups} of {self.groups} groups"
            )

    def tiles(self, sms: int) -> list[Tile]:
        return [Tile(0, self.experts)]

    def reads(self, tile: Tile) -> Regions:
        return {"logits": range(self.experts)}

    def run(self, tile: Tile, rows: list[Row], tensors: Tensors) -> None:
        selection = self.top_k, self.groups, self.top_groups
        tensors["output"][:] = mask_unchosen(tensors["logits"], tensors["bias"], *selection)
