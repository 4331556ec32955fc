"""The first half of sampling, which the `sampler` pass adds, and of drafting."""

from dataclasses import dataclass

import torch

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ops.body import Body, Regions, Row, Tensors, Tile, ceil_div
from vllm_mpk.ops.sampling import AdjustmentTables, perturb

MAX_VOCABULARY = 1 << 20  # A token shares one integer with its logit.
ARGMAX_WIDTH = 2  # A partial result has two float32 columns: a value and its token.


@dataclass(frozen=True)
class PartialArgmax(Body):
    """Finds the best token of each slice of the vocabulary, with noise unless a filter is set.

    Given an engine's tables, it writes the `scores` of the rows that have adjustments. Nothing
    polls those, so it may write one several times.
    """

    vocabulary: int
    span: int  # A slice has this many tokens.
    is_greedy: bool = False  # It is a drafter's, and ignores the rows' settings.

    for_adjustments = ("scores", *AdjustmentTables._fields)
    operands = ("logits", "output", *for_adjustments)
    takes_wide_steps = True
    strided = AdjustmentTables._fields

    def __post_init__(self) -> None:
        if self.vocabulary > MAX_VOCABULARY:
            raise UnsupportedError(f"{self.vocabulary} tokens are more than {MAX_VOCABULARY}")

    @property
    def slices(self) -> int:
        return ceil_div(self.vocabulary, self.span)

    def tiles(self, sms: int) -> list[Tile]:
        return [Tile(index, index + 1) for index in range(self.slices)]

    def reads(self, tile: Tile) -> Regions:
        return {"logits": self._tokens(tile)}

    def writes(self, tile: Tile) -> Regions:
        partial = range(tile.begin * ARGMAX_WIDTH, tile.end * ARGMAX_WIDTH)
        return {"output": partial, "scores": self._tokens(tile)}

    def _tokens(self, tile: Tile) -> range:
        return range(self.vocabulary)[tile.begin * self.span : tile.end * self.span]

    def run(self, tile: Tile, rows: list[Row], tensors: Tensors) -> None:
        span = self._tokens(tile)
        tokens = torch.arange(span.start, span.stop)
        for index, row in enumerate(rows):
            logits, output = tensors["logits"][index], tensors["output"][index]
            if (sampling := row.sampling) is None:
                continue
            scores = logits[tokens].float()
            if sampling.adjustment:
                tables = AdjustmentTables(*(tensors[name] for name in AdjustmentTables._fields))
                scores = sampling.adjustment.scores(logits, tables, row.sampled, row.past + 1)[
                    tokens
                ]
                tensors["scores"][index, tokens] = scores
            if sampling.temperature > 0 and not (sampling.is_filtered or self.is_greedy):
                scores = perturb(scores, tokens, sampling, row.position)
            value, best = scores.max(0)
            output.view(-1, ARGMAX_WIDTH)[tile.begin] = torch.stack([value, tokens[best]])
