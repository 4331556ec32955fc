import math
from collections.abc import Hashable, Iterator
from dataclasses import asdict, dataclass
from typing import NamedTuple

import torch
from torch.nn.functional import silu

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.graph import Router, run_length
from vllm_mpk.ops.body import Body, Regions, Row, Tensors, Tile, ceil_div, cut, rms_norm
from vllm_mpk.ops.linear import CHUNK_COLUMNS

MAX_EXPERTS, MAX_TOP_K = 256, 12  # what the dispatcher's registers hold
STRIP_ROWS, PASS_ROWS = 8, 64


class Choice(NamedTuple):
    row: int
    rank: int
    weight: float


@dataclass(frozen=True)
class Experts(Body):
    """Half of a mixture of experts, over those that the rows choose by the router's logits.

    The gated half may start with a norm, and writes `inner` columns for each of a row's choices.
    The other projects and mixes those, and may add a shared expert's output and a residual.
    A guess at the logits only tells the kernel what to prefetch.
    """

    router: Router
    width: int
    inner: int
    gated: bool
    norm_offset: float | None = None  # None without a norm
    epsilon: float = 0.0
    scale: float = 1.0

    operands = (
        *("input", "norm", "logits", "weight", "up_weight"),
        *("shared", "shared_gate", "residual", "output", "guess"),
    )
    polls = generic = has_parts = takes_all_sms = can_push = True
    awaits_all_rows, reads_early = ("logits",), ("logits", "guess")
    reads_late = ("input", "guess")  # or never: for an idle row, and in a large batch

    def __post_init__(self) -> None:
        experts, top_k = self.router.experts, self.router.top_k
        if experts > MAX_EXPERTS or top_k > MAX_TOP_K:
            raise UnsupportedError(
                f"a router picks {top_k} of {experts} experts, "
                f"and the limit is {MAX_TOP_K} of {MAX_EXPERTS}"
            )
        if self.width % STRIP_ROWS or self.inner % STRIP_ROWS:
            raise UnsupportedError(
                f"the experts' sizes, {self.width} and {self.inner}, are not multiples of 8"
            )

    @property
    def k(self) -> int:
        return self.width if self.gated else self.inner

    def code_key(self) -> Hashable:
        return self.router, self.inner

    def constants(self) -> dict[str, float]:
        whole_chunks = self.k % CHUNK_COLUMNS == 0
        return {**asdict(self.router), "inner": self.inner, "whole_chunks": whole_chunks}

    def options(self) -> dict[str, float | None]:
        return {
            "norm_offset": self.norm_offset,
            "is_gelu": False,
            "scale": None if self.gated else self.scale,
            "pushes": None if self.gated else self.pushes,
            "run_bits": int(math.log2(run_length(self.inner if self.gated else self.width))),
        }

    def arguments(self) -> tuple[int, float]:
        return self.k, self.epsilon

    def cost(self) -> int:
        """For one row."""
        return self.router.top_k * self.width * self.inner * (1 + self.gated)

    def tiles(self, sms: int) -> list[Tile]:
        if self.gated:
            return [Tile(0, self.router.top_k * self.inner, part, sms) for part in range(sms)]
        return cut(self.width, STRIP_ROWS, max(sms, ceil_div(self.width, PASS_ROWS)))

    def reads(self, tile: Tile) -> Regions:
        own = range(tile.begin, tile.end)
        return {
            "input": range(self.width if self.gated else self.router.top_k * self.inner),
            "logits": range(self.router.experts),
            "guess": range(self.router.experts),
            "shared": own,
            "shared_gate": range(1),
            "residual": own,
        }

    def experts_counted(self, tile: Tile, rows: list[Row], tensors: Tensors) -> int:
        return len(self._route(rows, tensors["logits"])) if self.gated and not tile.part else 0

    def run(self, tile: Tile, rows: list[Row], tensors: Tensors) -> None:
        chosen = self._route(rows, tensors["logits"])
        (self._gate if self.gated else self._mix)(tile, chosen, tensors)

    def _route(self, rows: list[Row], logits: torch.Tensor) -> dict[int, list[Choice]]:
        """By expert, in ascending order. Of equal logits, the lower expert wins."""
        logits, router = logits.float(), self.router
        picks = logits.argsort(dim=-1, descending=True, stable=True)[:, : router.top_k]
        weights = (logits.sigmoid() if router.sigmoid else logits.softmax(-1)).gather(-1, picks)
        if router.renormalized:
            weights /= weights.sum(-1, keepdim=True)
        chosen: dict[int, list[Choice]] = {}
        for index, row in enumerate(rows):
            for rank, expert in enumerate(picks[index].tolist() if row.slot >= 0 else []):
                chosen.setdefault(expert, []).append(
                    Choice(index, rank, weights[index, rank].item())
                )
        return dict(sorted(chosen.items()))

    def _strips(self, tile: Tile, experts: list[int]) -> Iterator[tuple[int, slice]]:
        """This part's even share of the experts' outputs."""
        strips = len(experts) * self.inner // STRIP_ROWS
        begin, end = (strips * (tile.part + i) // tile.parts * STRIP_ROWS for i in (0, 1))
        for nth in range(begin // self.inner, ceil_div(end, self.inner)):
            start = nth * self.inner
            yield experts[nth], slice(max(begin - start, 0), min(end - start, self.inner))

    def _gate(self, tile: Tile, chosen: dict[int, list[Choice]], tensors: Tensors) -> None:
        x, output = tensors["input"].float(), tensors["output"].unflatten(1, (-1, self.inner))
        if self.norm_offset is not None:
            x = rms_norm(x, tensors["norm"], self.norm_offset, self.epsilon)
        # Other rows' choices move the spans, and in float32 a span's length changes the last bits.
        x = x.double()
        for expert, span in self._strips(tile, list(chosen)):
            gate, up = (_rows(tensors[n][expert], span).double() for n in ("weight", "up_weight"))
            for row, rank, _ in chosen[expert]:
                output[row, rank, span] = silu(gate @ x[row]) * (up @ x[row])

    def _mix(self, tile: Tile, chosen: dict[int, list[Choice]], tensors: Tensors) -> None:
        span, x = slice(tile.begin, tile.end), tensors["input"].unflatten(1, (-1, self.inner))
        total = torch.zeros(len(x), tile.end - tile.begin)
        if "shared" in tensors:
            share = tensors["shared_gate"].float().sigmoid() if "shared_gate" in tensors else 1
            total += share * tensors["shared"][:, span]
        if "residual" in tensors:
            total += tensors["residual"][:, span]
        for expert, choices in chosen.items():
            matrix = _rows(tensors["weight"][expert], span)
            for row, rank, weight in choices:
                total[row] += self.scale * weight * (matrix @ x[row, rank].float())
        tensors["output"][:, span] = total


def _rows(runs: torch.Tensor, span: slice) -> torch.Tensor:
    rows = torch.arange(span.start, span.stop)
    return runs[rows // runs.shape[1], rows % runs.shape[1]].float()
