"""The second half of sampling, which the `sampler` pass adds."""

import math
from dataclasses import dataclass

import torch

from vllm_mpk import _C
from vllm_mpk.ops.body import Body, Regions, Row, Tensors, Tile, ceil_div
from vllm_mpk.ops.partial_argmax import ARGMAX_WIDTH
from vllm_mpk.ops.sampling import Sampling, perturb


@dataclass(frozen=True)
class Sample(Body):
    """Draws each live row's token. It goes to the caller, not to a buffer."""

    vocabulary: int
    span: int

    for_adjustments = ("adjusted",)
    operands = ("logits", "partials", *for_adjustments)
    has_parts = precedes_rest = takes_wide_steps = True

    def tiles(self, sms: int) -> list[Tile]:
        parts = min(sms, _C.MAX_ROWS)
        return [Tile(0, 1, part, parts) for part in range(parts)]

    def reads(self, tile: Tile) -> Regions:
        slices = ceil_div(self.vocabulary, self.span)
        by_token = dict.fromkeys(("logits", "adjusted"), range(self.vocabulary))
        return {**by_token, "partials": range(slices * ARGMAX_WIDTH)}

    def writes(self, tile: Tile) -> Regions:
        return {}

    def run(self, tile: Tile, rows: list[Row], tensors: Tensors) -> None:
        for index in range(tile.part, len(rows), tile.parts):
            row = rows[index]
            if row.sampling is None or row.slot < 0:
                continue
            if row.sampling.is_filtered:
                logits = tensors["adjusted" if row.sampling.adjustment else "logits"][index].float()
                tokens = _kept_tokens(logits, row.sampling)
                scores = perturb(logits[tokens], tokens, row.sampling, row.position)
            else:
                scores, tokens = tensors["partials"][index].view(-1, ARGMAX_WIDTH).T
            row.sampled.append(int(tokens[scores.argmax()].nan_to_num(0)))


def _kept_tokens(logits: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """Applies min-p, then top-k, then top-p. Among equal logits, lower tokens are kept first."""
    ordered, tokens = logits.sort(descending=True, stable=True)
    log_mass = (ordered - ordered[0]).double() / sampling.temperature
    # The comparisons are negated so that NaN logits are kept.
    log_min_p = math.log(sampling.min_p) if sampling.min_p > 0 else -math.inf
    mass = log_mass[~(log_mass < log_min_p)][: sampling.top_k or None].exp()
    if sampling.top_p < 1:
        mass = mass[~(mass.cumsum(0) - mass >= sampling.top_p * mass.sum())]
    return tokens[: max(len(mass), 1)]  # Even a top-p of 0 keeps the best token.
