"""Runs a step that an engine has just run itself, on every kernel, and compares the results."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.formats import FP8, to_fp8
from vllm_mpk.ops.body import ceil_div
from vllm_mpk.ops.sampling import Sampling
from vllm_mpk.runtime.decoder import Decoder, LayerCache
from vllm_mpk.runtime.executor import Executor, StepInputs

# These limit a row's RMS error over its RMS value, for the median row and for any row. In
# SmolLM2-135M, bf16 rounding gives 3% and 6%.
TYPICAL_LIMIT, WORST_LIMIT = 0.15, 0.4
JITTER = 1 / 32  # Rounding to FP8 moves a value by about this share.
NOISE_ROWS, MAX_REPEATS = 64, 16  # Stock repeats its step until so many rows show its noise.


class Spread(NamedTuple):
    """The errors of a typical row and of the worst one. For KV there is one for each cache half."""

    typical: torch.Tensor
    worst: torch.Tensor


class Noise(NamedTuple):
    """Stock differs from itself by this much when it rounds differently. The limits add it."""

    result: Spread
    kv: Spread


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
def measure_noise(
    caches: Mapping[str, LayerCache],
    inputs: StepInputs,
    stock: torch.Tensor,
    repeat: Callable[[], torch.Tensor],
) -> tuple[torch.Tensor, Noise]:
    """Has stock repeat its step, each time on a slightly different past. Returns the last result.

    Where stock rounds activations to FP8, a small change makes it round all later ones afresh. The
    megakernel has no part in this, so none of its faults can widen the limits.
    """
    written, generator = _NewEntries(caches, inputs, len(stock)), torch.Generator().manual_seed(0)
    kv, result_errors, kv_errors = written.read(), [], []
    for _ in range(min(ceil_div(NOISE_ROWS, len(stock)), MAX_REPEATS)):
        for cache in caches.values():
            _jitter(cache, inputs, len(stock), generator)
        earlier, earlier_kv, stock = stock, kv, repeat()
        kv = written.read()
        result_errors.append(_result_errors(earlier, stock))
        kv_errors.append(_errors(earlier_kv, kv, written.tiny))

    def spread(by_repeat: list[torch.Tensor]) -> Spread:
        """In a mixture, about half of the rows may get another expert, so a median would jump."""
        errors = torch.stack(by_repeat).nan_to_num(posinf=0)
        return Spread(errors.quantile(0.75, -1).amax(0), errors.amax(-1).amax(0))

    return stock, Noise(spread(result_errors), spread(kv_errors))


@torch.inference_mode()
def run_check(
    decoder: Decoder,
    caches: Mapping[str, LayerCache],
    inputs: StepInputs,
    stock: torch.Tensor,
    noise: Noise | None = None,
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
                name: _result_errors(ours, stock[:rows]),
                "kv": _errors(written.read()[:, :rows], kv[:, :rows], written.tiny),
            }
            runs.append((rows, errors, is_greedy))
        executor.forget()

    if not (stock.isfinite().all() and kv.isfinite().all()):
        raise UnsupportedError("the start-up check has no reference: stock gave NaN or infinity")
    for rows, errors, is_greedy in runs:
        _require_close(decoder, errors, rows, noise)
        if not is_greedy:
            raise UnsupportedError("the start-up check failed: greedy tokens are not the best")
    return {x: round(max(run[1][x].max().item() for run in runs), 4) for x in (name, "kv")}


def require_same_result(
    decoder: Decoder, ours: torch.Tensor | None, stock: torch.Tensor, noise: Noise | None = None
) -> None:
    """`ours` is what the engine got when it ran the same step on the megakernel itself."""
    if ours is None:
        raise UnsupportedError("the start-up check failed: the engine did not launch the kernel")
    errors = {"the engine's result": _result_errors(ours, stock)}
    _require_close(decoder, errors, len(stock), noise)


def _decode(executor: Executor, rows: int) -> tuple[torch.Tensor, bool]:
    """Returns what to compare with stock, and whether any tokens are the best of the logits."""
    if not executor.program.logits.size:
        _, hidden, residual, _ = executor.step(rows)
        return hidden.float() + residual if residual.numel() else hidden, True
    tokens, _, (logits, *_) = executor.burst([Sampling()] * rows)
    return logits, torch.equal(tokens[:, 0], logits.argmax(-1))


class _NewEntries:
    """The step's own keys and values, in every layer, as the caches store them."""

    def __init__(self, caches: Mapping[str, LayerCache], inputs: StepInputs, rows: int) -> None:
        self._caches, self._inputs = caches, inputs
        self._past = inputs.lengths[:rows].long() - 1
        smallest = [[torch.finfo(half.dtype).tiny] for half, _, _ in self._places()]
        self.tiny = torch.tensor(smallest, dtype=torch.float32, device=self._past.device)

    def read(self) -> torch.Tensor:
        """The result has the shape [2 * layers, rows, the widest layer's columns]."""
        entries = [
            _bits(half)[block, :, offset].view(half.dtype).float().flatten(1).T
            for half, block, offset in self._places()
        ]
        return torch.nn.utils.rnn.pad_sequence(entries, batch_first=True).transpose(1, 2)

    def clear(self) -> None:
        for half, block, offset in self._places():
            _bits(half)[block, :, offset] = 0

    def _places(self) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        for cache in self._caches.values():
            page, offset = self._past // cache.keys.shape[2], self._past % cache.keys.shape[2]
            block = cache.blocks_in(self._inputs).gather(1, page[:, None])[:, 0].long()
            yield from ((half, block, offset) for half in (cache.keys, cache.values))


def _jitter(cache: LayerCache, inputs: StepInputs, rows: int, generator: torch.Generator) -> None:
    """Scales each channel of the rows' past a little. The first row has all the shared blocks.

    In the values, that acts as rounding attention's output does. In the keys it acts as rounding
    the queries, which stock does only for an FP8 cache.
    """
    _, heads, block_size, head_size = cache.keys.shape
    table, shared = cache.blocks_in(inputs), (int(inputs.lengths[0]) - 1) // block_size
    blocks = (table[0, :shared] if shared else table[:rows, 0]).long()
    is_fp8 = cache.keys.dtype == FP8
    for half in (cache.keys, cache.values) if is_fp8 else (cache.values,):
        factors = 1 + JITTER * torch.randn(heads, 1, head_size, generator=generator, device="cpu")
        past = _bits(half)[blocks].view(half.dtype).float() * factors.to(half.device)
        _bits(half)[blocks] = _bits(to_fp8(past) if is_fp8 else past.to(half.dtype))


def _bits(x: torch.Tensor) -> torch.Tensor:
    """torch cannot index FP8 tensors in every way."""
    return x.view(torch.uint8) if x.dtype == FP8 else x


def _result_errors(ours: torch.Tensor, stock: torch.Tensor) -> torch.Tensor:
    """A shift of all logits changes nothing, and would hide an error, so both are centred."""
    first, second = (x.float() - x.float().mean(-1, keepdim=True) for x in (ours, stock))
    return _errors(first, second, torch.finfo(stock.dtype).tiny)


def _errors(ours: torch.Tensor, stock: torch.Tensor, tiny: torch.Tensor | float) -> torch.Tensor:
    """Returns each row's relative error. Values too small for their dtype count as equal."""
    error, size = (x.square().mean(-1).sqrt() for x in (ours - stock, stock))
    return (error / (size + tiny)).nan_to_num(torch.inf, torch.inf)


def _require_close(
    decoder: Decoder, errors: dict[str, torch.Tensor], rows: int, noise: Noise | None
) -> None:
    # Rounding can give a row another expert, so a mixture's worst quarter need only be finite.
    spared = rows // 4 if decoder.graph.mixtures else 0
    is_close, figures = True, []
    for name, x in errors.items():
        worst = x.kthvalue(rows - spared).values if x.isfinite().all() else x.amax(-1)
        own = noise and (noise.kv if name == "kv" else noise.result)
        typical, typical_noise = _furthest(x.median(-1).values, own and own.typical)
        worst_row, worst_noise = _furthest(worst, own and own.worst)
        is_close &= typical <= TYPICAL_LIMIT + typical_noise
        is_close &= worst_row <= WORST_LIMIT + worst_noise
        figure = f"{name} by {typical:.1%} ({worst_row:.1%} at worst)"
        beside = f" where stock's noise is {typical_noise:.1%} ({worst_noise:.1%} at worst)"
        figures.append(figure + beside if noise else figure)
    if not is_close:
        raise UnsupportedError(
            f"the start-up check failed: over {rows} rows it differs from stock in "
            f"{' and '.join(figures)}, and the limit is {TYPICAL_LIMIT:.0%} "
            f"({WORST_LIMIT:.0%} at worst){' beyond that noise' if noise else ''}"
        )


def _furthest(errors: torch.Tensor, noise: torch.Tensor | None) -> tuple[float, float]:
    """Returns the error that is furthest beyond its own noise, and that noise."""
    noise = torch.zeros_like(errors) if noise is None else noise
    index = (errors - noise).argmax()
    return errors.flatten()[index].item(), noise.flatten()[index].item()
