"""Runs a step that an engine has just run itself, on every kernel, and compares the results."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ops.body import ceil_div
from vllm_mpk.ops.sampling import Sampling
from vllm_mpk.runtime.decoder import Decoder, LayerCache
from vllm_mpk.runtime.executor import Executor, StepInputs

# These limit a row's RMS error over its RMS value, for the median row and for any row. In
# SmolLM2-135M, bf16 rounding gives 3% and 6%.
TYPICAL_LIMIT, WORST_LIMIT = 0.15, 0.4


class CheckBatch(NamedTuple):
    """The checked step's rows share one prompt, each up to a block of its own."""

    rows: int
    shared_blocks: int  # The prompt fills this many.

    @staticmethod
    def plan(
        decoder: Decoder, max_rows: int, max_past: int, block_size: int, free_blocks: int
    ) -> "CheckBatch":
        """Comes as near to `full_coverage` as the engine's limits allow."""
        rows, past = full_coverage(decoder)
        rows = min(rows, max_rows, max(1, free_blocks // 2))
        shared = min(ceil_div(past, block_size), max_past // block_size, free_blocks - rows)
        return CheckBatch(rows, shared)

    @property
    def past_blocks(self) -> list[int]:
        """Each row has so many of the prompt's blocks. Every kernel runs the first row."""
        shared = self.shared_blocks
        return [shared - shared * row // self.rows for row in range(self.rows)]


def full_coverage(decoder: Decoder) -> tuple[int, int]:
    """Returns a number of rows and a past length that together reach all of the kernels' code."""
    tuning = decoder.tuning
    return max(decoder.executors[0].row_limits), max(tuning.split_from, 2 * tuning.min_span)


@torch.inference_mode()
def run_check(
    decoder: Decoder, caches: Mapping[str, LayerCache], inputs: StepInputs, stock: torch.Tensor
) -> dict[str, float]:
    """The decoder is bound to the step's inputs, and the caches hold the KV that it wrote.

    `stock` has the step's logits. If the kernel ends before those, it has the sum of its results.
    Returns the worst errors, or raises UnsupportedError with them.
    """
    written = _NewEntries(caches, inputs, len(stock))
    name = "logits" if decoder.graph.logits.size else "hidden"
    kv, runs = written.read(), []
    for executor in decoder.executors:  # All runs come first, since peers wait for each.
        for rows in sorted({min(limit, len(stock)) for limit in executor.row_limits}):
            written.clear()
            ours, is_greedy = _decode(executor, rows)
            errors = {
                name: _errors(_centred(ours), _centred(stock[:rows]), stock.dtype),
                "kv": _errors(written.read()[:, :rows], kv[:, :rows], stock.dtype),
            }
            runs.append((rows, errors, is_greedy))
        executor.forget()

    if not (stock.isfinite().all() and kv.isfinite().all()):
        raise UnsupportedError("the start-up check has no reference: stock gave NaN or infinity")
    for rows, errors, is_greedy in runs:
        _require_close(decoder, errors, rows)
        if not is_greedy:
            raise UnsupportedError("the start-up check failed: greedy tokens are not the best")
    return {x: round(max(run[1][x].max().item() for run in runs), 4) for x in (name, "kv")}


def require_same_result(decoder: Decoder, ours: torch.Tensor | None, stock: torch.Tensor) -> None:
    """`ours` is what the engine got when it ran the same step on the megakernel itself."""
    if ours is None:
        raise UnsupportedError("the start-up check failed: the engine did not launch the kernel")
    errors = {"the engine's result": _errors(_centred(ours), _centred(stock), stock.dtype)}
    _require_close(decoder, errors, len(stock))


def _decode(executor: Executor, rows: int) -> tuple[torch.Tensor, bool]:
    """Returns what to compare with stock, and whether any tokens are the best of the logits."""
    if not executor.program.logits.size:
        _, hidden, residual = executor.step(rows)
        return hidden.float() + residual if residual.numel() else hidden, True
    tokens, _, (logits, *_) = executor.burst([Sampling()] * rows)
    return logits, torch.equal(tokens[:, 0], logits.argmax(-1))


class _NewEntries:
    """The step's own keys and values, in every layer."""

    def __init__(self, caches: Mapping[str, LayerCache], inputs: StepInputs, rows: int) -> None:
        self._caches, self._inputs = caches, inputs
        self._past = inputs.lengths[:rows].long() - 1

    def read(self) -> torch.Tensor:
        """The result has the shape [2 * layers, rows, the widest layer's columns]."""
        entries = [half[block, :, offset].flatten(1).T for half, block, offset in self._places()]
        return torch.nn.utils.rnn.pad_sequence(entries, batch_first=True).transpose(1, 2).float()

    def clear(self) -> None:
        for half, block, offset in self._places():
            half[block, :, offset] = 0

    def _places(self) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        for cache in self._caches.values():
            page, offset = self._past // cache.keys.shape[2], self._past % cache.keys.shape[2]
            block = cache.blocks_in(self._inputs).gather(1, page[:, None])[:, 0].long()
            yield from ((half, block, offset) for half in (cache.keys, cache.values))


def _centred(logits: torch.Tensor) -> torch.Tensor:
    """A shift of all logits changes nothing, and would hide an error."""
    return logits.float() - logits.float().mean(-1, keepdim=True)


def _errors(ours: torch.Tensor, stock: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Returns each row's relative error. Values too small for the dtype count as equal."""
    error, size = (x.square().mean(-1).sqrt() for x in (ours - stock, stock))
    return (error / (size + torch.finfo(dtype).tiny)).nan_to_num(torch.inf, torch.inf)


def _require_close(decoder: Decoder, errors: dict[str, torch.Tensor], rows: int) -> None:
    # Rounding can give a row another expert, so a mixture's worst quarter need only be finite.
    spared = rows // 4 if decoder.graph.mixtures else 0
    figures = {}
    for name, x in errors.items():
        worst = x.kthvalue(rows - spared).values if x.isfinite().all() else x
        figures[name] = x.median(-1).values.max().item(), worst.max().item()
    if any(typical > TYPICAL_LIMIT or worst > WORST_LIMIT for typical, worst in figures.values()):
        found = " and ".join(
            f"{name} by {a:.1%} ({b:.1%} at worst)" for name, (a, b) in figures.items()
        )
        raise UnsupportedError(
            f"the start-up check failed: over {rows} rows it differs from stock in {found}, "
            f"and the limit is {TYPICAL_LIMIT:.0%} ({WORST_LIMIT:.0%} at worst)"
        )
