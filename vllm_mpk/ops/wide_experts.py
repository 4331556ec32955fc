"""Half of a mixture of experts in a wide step, which the `widening` pass makes."""

from collections.abc import Iterator
from dataclasses import dataclass

from vllm_mpk.ops.body import Regions, Row, Tensors, Tile, ceil_div
from vllm_mpk.ops.experts import Experts
from vllm_mpk.ops.gemm import PREFIXES
from vllm_mpk.ops.route import ENTRY_WIDTH, routed_to
from vllm_mpk.ops.router import Choice
from vllm_mpk.ops.wide_linear import MOST_BLOCK_ROWS


@dataclass(frozen=True)
class WideExperts(Experts):
    """Takes its choices from `Route`, and has no norm, shared expert or residual.

    Both halves write their outputs for each of a row's choices. The down projection's are weighted,
    in float32, for `AddNorm` to sum. Nothing is written for an idle row.
    """

    polls = can_push = False
    takes_wide_steps = True
    reads_early = ("routes",)

    @property
    def operands(self) -> tuple[str, ...]:
        biases = ("bias", "up_bias") if self.has_biases else ()
        factors = ("factors",) if self.has_factors else ()
        return "input", "routes", *self.matrix_operands, "output", *biases, *factors

    @property
    def outputs(self) -> int:
        return self.inner if self.gated else self.width

    def boxes(self) -> dict[str, int]:
        return {f"{prefix}weight": MOST_BLOCK_ROWS for prefix in PREFIXES}

    def options(self) -> dict[str, float | None]:
        return {**super().options(), "outputs": self.outputs}

    def generated_code(self) -> list[str]:
        return [*super().generated_code(), "using WideFormat = mpk::Wide<Format>;"]

    def tiles(self, sms: int) -> list[Tile]:
        return [Tile(0, self.router.top_k * self.outputs, part, sms) for part in range(sms)]

    def reads(self, tile: Tile) -> Regions:
        routes = range(ENTRY_WIDTH * self.router.experts)
        return {"input": super().reads(tile)["input"], "routes": routes}

    def experts_counted(self, tile: Tile, rows: list[Row], tensors: Tensors) -> int:
        return sum(self.gated and not span.start for _, span, _ in self._blocks(tile, tensors))

    def run(self, tile: Tile, rows: list[Row], tensors: Tensors) -> None:
        inputs, output = (
            tensors[x].unflatten(1, (-1, size))
            for x, size in (("input", self.k), ("output", self.outputs))
        )
        for expert, span, choices in self._blocks(tile, tensors):
            chosen, places, weights = map(list, zip(*choices, strict=True))
            x = inputs[chosen, 0 if self.gated else places].float()
            y, *up = (
                x @ self._rows(prefix, expert, span, tensors).T
                + self._bias(prefix, expert, span, tensors)
                for prefix in PREFIXES[: 1 + self.gated]
            )
            if self.gated:
                y = self.swiglu(y, *up)
            else:
                factor = float(tensors["factors"][expert]) if self.has_factors else 1
                y *= self.scale * factor * y.new_tensor(weights)[:, None]
            output[chosen, places, span] = y.to(output.dtype)

    def _blocks(self, tile: Tile, tensors: Tensors) -> Iterator[tuple[int, slice, list[Choice]]]:
        """Yields the part's blocks that some row needs: their experts, outputs and choices."""
        blocks = ceil_div(self.outputs, MOST_BLOCK_ROWS)
        for index in range(tile.part, self.router.experts * blocks, tile.parts):
            expert, first = index // blocks, index % blocks * MOST_BLOCK_ROWS
            if choices := routed_to(expert, tensors["routes"]):
                yield expert, slice(first, min(first + MOST_BLOCK_ROWS, self.outputs)), choices
