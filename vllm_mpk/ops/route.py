"""The choice of each row's experts in a wide step, which the `widening` pass adds."""

from dataclasses import asdict, dataclass

import torch

from vllm_mpk import _C
from vllm_mpk.ops.body import Body, Regions, Row, Tensors, Tile
from vllm_mpk.ops.router import Choice, Router, choices_by_expert

ENTRY_WIDTH = 2  # A row's entry for an expert is its place, or -1, and then its weight.


@dataclass(frozen=True)
class Route(Body):
    """A task takes a row for each of its warps at a time. An idle row chooses no expert."""

    router: Router

    operands = ("logits", "output")
    has_parts = takes_all_sms = takes_wide_steps = True

    def constants(self) -> dict[str, float]:
        return asdict(self.router)

    def tiles(self, sms: int) -> list[Tile]:
        parts = min(sms, _C.MAX_WIDE_ROWS // _C.WORKER_WARPS)
        return [Tile(0, ENTRY_WIDTH * self.router.experts, part, parts) for part in range(parts)]

    def reads(self, tile: Tile) -> Regions:
        return {"logits": range(self.router.experts)}

    def run(self, tile: Tile, rows: list[Row], tensors: Tensors) -> None:
        entries = torch.full((len(rows), self.router.experts, ENTRY_WIDTH), -1.0)
        for expert, choices in choices_by_expert(self.router, rows, tensors["logits"]).items():
            for row, place, weight in choices:
                entries[row, expert] = torch.tensor([place, weight])
        is_own = torch.arange(len(rows)) // _C.WORKER_WARPS % tile.parts == tile.part
        tensors["output"][is_own] = entries[is_own].flatten(1)


def routed_to(expert: int, routes: torch.Tensor) -> list[Choice]:
    """Reads the choices of one expert back from the output."""
    entries = routes.unflatten(1, (-1, ENTRY_WIDTH))[:, expert].tolist()
    return [Choice(row, int(x), weight) for row, (x, weight) in enumerate(entries) if x >= 0]
