"""The residual stream between two projections of a wide step, which the `widening` pass adds."""

from dataclasses import dataclass

from vllm_mpk import _C
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ops.body import (
    RESIDUAL_OPERANDS,
    Body,
    Regions,
    Row,
    Tensors,
    Tile,
    residual_regions,
    store_with_residual,
)
from vllm_mpk.ops.norm import rms_norm

MAX_WIDTH = 16384  # The workers' registers hold a row.


@dataclass(frozen=True)
class AddNorm(Body):
    """Adds a projection's splits to the residual, and also writes any norm of that sum.

    Without splits there is no sum, and the norm is that of the residual. After experts, a split is
    one of the row's choices. An idle row has none, and there may be a shared expert to add.
    """

    width: int
    splits: int = 0
    offset: float = 0.0
    epsilon: float = 0.0
    is_routed: bool = False

    operands = (
        "partials",
        *RESIDUAL_OPERANDS,
        "output",
        "weight",
        "normed",
        "shared",
        "shared_gate",
    )
    has_parts = takes_all_sms = takes_wide_steps = True

    def __post_init__(self) -> None:
        if self.width % 8 or self.width > MAX_WIDTH:
            raise UnsupportedError(f"a wide step takes no residual stream of {self.width} columns")

    def tiles(self, sms: int) -> list[Tile]:
        parts = min(sms, _C.MAX_WIDE_ROWS)
        return [Tile(0, self.width, part, parts) for part in range(parts)]

    def reads(self, tile: Tile) -> Regions:
        shared = {"shared": range(self.width), "shared_gate": range(1)}
        return {"partials": range(self.splits * self.width), **shared, **residual_regions(tile)}

    def run(self, tile: Tile, rows: list[Row], tensors: Tensors) -> None:
        own = {name: x[tile.part :: tile.parts] for name, x in tensors.items() if name != "weight"}
        if self.splits:
            sums = own["partials"].unflatten(1, (self.splits, -1)).sum(1)
            if self.is_routed:
                sums[[row.slot < 0 for row in rows[tile.part :: tile.parts]]] = 0
            if "shared" in own:
                share = own["shared_gate"].float().sigmoid() if "shared_gate" in own else 1
                sums += share * own["shared"]
            store_with_residual(own, slice(None), sums)
        if "normed" in own:
            stream = own["output" if self.splits else "residual"]
            own["normed"][:] = rms_norm(stream, tensors["weight"], self.offset, self.epsilon)
