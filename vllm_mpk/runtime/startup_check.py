"""Runs a step that an engine has just run itself, on every kernel, and compares the results."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from itertools import product
from typing import NamedTuple

import torch

from vllm_mpk.compiler.passes.splitting import spans_of
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.formats import FP8, to_fp8
from vllm_mpk.ops.body import ceil_div
from vllm_mpk.ops.sampling import Adjustment, AdjustmentTables, Sampling
from vllm_mpk.runtime.decoder import Decoder, LayerCache
from vllm_mpk.runtime.executor import Executor, StepInputs
from vllm_mpk.runtime.state import LayerState

# These limit a row's RMS error over its RMS value, for the median row and for any row. In
# SmolLM2-135M, bf16 rounding gives 3% and 6%.
TYPICAL_LIMIT, WORST_LIMIT = 0.15, 0.4
JITTER = 1 / 32  # Rounding to FP8 moves a value by about this share.
NOISE_ROWS, MAX_REPEATS = 64, 16  # Stock repeats its step until so many rows show its noise.
STATE_SAMPLE = 4096  # About so many elements of a layer's recurrent state are compared, for a row.


# A step's results, by name: "logits", or "hidden" if the kernel ends before those. A drafter's
# inputs are there too, which are "hidden" and the graph's named outputs.
Results = Mapping[str, torch.Tensor]


class Spread(NamedTuple):
    """The errors of a typical row and of the worst one. For KV there is one for each cache half."""

    typical: torch.Tensor
    worst: torch.Tensor


# Stock differs from itself by this much, in each result and in all that the step wrote, when it
# rounds differently. The limits add it.
Noise = Mapping[str, Spread]


class CheckedState(NamedTuple):
    """The checked step's recurrent state. Each request has blocks of its own."""

    layers: Mapping[str, LayerState]
    restore: Callable[[], None]  # It puts back what those blocks held before stock's step.


class CheckBatch(NamedTuple):
    """The checked step's requests share one prompt, each up to blocks of its own."""

    requests: int
    shared_blocks: int  # The prompt fills this many.

    @staticmethod
    def plan(
        decoder: Decoder,
        max_requests: int,
        max_past: int,
        block_size: int,
        free_blocks: int,
        own_blocks: int = 1,
    ) -> "CheckBatch":
        """Comes as near to `full_coverage` as the engine's limits allow."""
        rows, past = full_coverage(decoder)
        requests = min(rows, max_requests, max(1, free_blocks // (2 * own_blocks)))
        left = free_blocks - requests * own_blocks
        return CheckBatch(requests, min(ceil_div(past, block_size), max_past // block_size, left))

    @property
    def past_blocks(self) -> list[int]:
        """Each request has so many of the prompt's blocks. Every kernel runs the first request."""
        shared = self.shared_blocks
        return [shared - shared * index // self.requests for index in range(self.requests)]


def full_coverage(decoder: Decoder) -> tuple[int, int]:
    """Returns a number of rows and a past length that together reach all of the kernels' code."""
    spans = spans_of(decoder.tuning, decoder.executors[-1].program.is_wide)
    return max(decoder.row_limits), max(spans.split_from, 2 * spans.min_span)


@torch.inference_mode()
def measure_noise(
    caches: Mapping[str, LayerCache],
    inputs: StepInputs,
    stock: Results,
    repeat: Callable[[], Results],
    state: CheckedState | None = None,
) -> tuple[Results, Noise]:
    """Has stock repeat its step, each time on a slightly different past. Returns the last results.

    Where stock rounds activations to FP8, a small change makes it round all later ones afresh. The
    megakernel has no part in this, so none of its faults can widen the limits. `repeat` restores
    any state itself.
    """
    written = NewEntries(caches, inputs, rows := _rows_of(stock))
    kv, repeats, generator = written.read(), [], torch.Generator().manual_seed(0)
    left = state_left(state, written)
    for _ in range(min(ceil_div(NOISE_ROWS, rows), MAX_REPEATS)):
        for cache in caches.values():
            _jitter(cache, inputs, written, generator)
        earlier, earlier_kv, stock = stock, kv, repeat()
        earlier_left, kv, left = left, written.read(), state_left(state, written)
        errors = result_errors(earlier, stock) | state_errors(earlier_left, left, rows)
        repeats.append({**errors, "kv": written.errors(earlier_kv, kv)})

    def spread(name: str) -> Spread:
        """In a mixture, about half of the rows may get another expert, so a median would jump."""
        errors = torch.stack([x[name] for x in repeats]).nan_to_num(posinf=0)
        return Spread(errors.quantile(0.75, -1).amax(0), errors.amax(-1).amax(0))

    return stock, {name: spread(name) for name in repeats[0]}


@torch.inference_mode()
def run_check(
    decoder: Decoder,
    caches: Mapping[str, LayerCache],
    inputs: StepInputs,
    stock: Results,
    noise: Noise | None = None,
    state: CheckedState | None = None,
) -> dict[str, float]:
    """The decoder is bound to the step's inputs, and the caches and state hold what stock wrote.

    Returns the worst errors, or raises UnsupportedError with them.
    """
    written = NewEntries(caches, inputs, total := _rows_of(stock))
    if decoder.graph.states and not state:
        raise ValueError("a check cannot repeat a step without restoring its recurrent state")
    kv, left, runs = written.read(), state_left(state, written), []
    for executor in decoder.executors:  # All runs come first, since peers wait for each.
        sizes = sorted({min(limit, total) for limit in executor.row_limits})
        for rows, adjusts in product(sizes, executor.adjusting if decoder.tables else [False]):
            written.clear()
            if state:
                state.restore()
            requests = bisect_right(written.ends, rows)  # A request that does not fit is left out.
            ours, is_greedy = _decode(decoder, executor, rows, requests, adjusts)
            live = written.ends[requests - 1]
            errors = result_errors(ours, {name: x[:live] for name, x in stock.items()})
            errors["kv"] = written.errors(written.read()[:, :live], kv[:, :live])
            errors |= state_errors(state_left(state, written), left, live)
            runs.append((errors, is_greedy))
        executor.forget()

    if not all(x.isfinite().all() for x in (*stock.values(), kv, *left.values())):
        raise UnsupportedError("the start-up check has no reference: stock gave NaN or infinity")
    for errors, is_greedy in runs:
        require_close(decoder, errors, noise)
        if not is_greedy:
            raise UnsupportedError("the start-up check failed: greedy tokens are not the best")
    return worst_of([errors for errors, _ in runs])


def require_same_result(
    decoder: Decoder, ours: Results | None, stock: Results, noise: Noise | None = None
) -> None:
    """`ours` is what the engine got when it ran the same step on the megakernel itself."""
    if ours is None:
        raise UnsupportedError("the start-up check failed: the engine did not launch the kernel")
    require_close(decoder, result_errors(ours, stock), noise, "the engine's ")


def worst_of(runs: list[dict[str, torch.Tensor]]) -> dict[str, float]:
    return {name: round(max(run[name].max().item() for run in runs), 4) for name in runs[0]}


def _rows_of(results: Results) -> int:
    return len(next(iter(results.values())))


def _decode(
    decoder: Decoder, executor: Executor, rows: int, requests: int, adjusts: bool
) -> tuple[Results, bool]:
    """Returns what to compare with stock, and whether any tokens are the best of the logits."""
    if decoder.graph.max_queries > 1:
        outputs = executor.step(rows, requests)
        return {"logits": outputs.logits, "hidden": outputs.hidden, **outputs.named}, True
    if not executor.program.logits.size:
        outputs = executor.step(rows)
        hidden, residual = outputs.hidden, outputs.residual
        return {"hidden": hidden.float() + residual if residual.numel() else hidden}, True
    tables, samplings = decoder.tables if adjusts else None, [Sampling()] * rows
    if tables:
        samplings[-1] = Sampling(adjustment=(adjustment := _made_up_adjustment(tables)))
    tokens, _, last, kept = executor.burst(samplings, keeps_logits=bool(tables))
    best = last.logits.argmax(-1)
    if tables:
        scores = adjustment.scores(last.logits[-1], tables, [], length=1)
        is_near = scores[tokens[-1, 0]].isclose(scores.max())  # The kernel rounds differently.
        best[-1] = tokens[-1, 0] if is_near else scores.argmax()
    return {"logits": last.logits if kept is None else kept[:, 0]}, torch.equal(tokens[:, 0], best)


def _made_up_adjustment(tables: AdjustmentTables) -> Adjustment:
    """Fills the tables' first row, which an engine fills again for any request that needs it."""
    counts, mask, bias_tokens, biases, stops = (x[0] for x in tables)
    counts.copy_(torch.arange(len(counts)) % 7)
    mask.fill_(0x33333333)
    bias_tokens[0], biases[0], stops[0] = 1, 1e4, 1  # The mask must undo this bias.
    return Adjustment(0, 1.5, 2.0, 0.5, biases=1, stops=1, min_length=2**31)


class NewEntries:
    """The step's own keys and values, in every layer, as the caches store them."""

    def __init__(self, caches: Mapping[str, LayerCache], inputs: StepInputs, rows: int) -> None:
        self._caches, self._inputs = caches, inputs
        row = torch.arange(rows, device=inputs.lengths.device)
        ends = row + 1 if inputs.query_starts is None else inputs.query_starts[1:].long()
        self.requests = (ends <= row[:, None]).sum(-1)  # This is each row's request.
        self.ends: list[int] = ends[: int(self.requests[-1]) + 1].tolist()
        self.earlier = row - torch.searchsorted(self.requests, self.requests)  # These are siblings.
        self.pasts = inputs.lengths[self.requests] - (ends[self.requests] - row)
        smallest = [[torch.finfo(half.dtype).tiny] for half, _, _ in self._places()]
        self._tiny = torch.tensor(smallest, dtype=torch.float32, device=row.device)

    def errors(self, ours: torch.Tensor, stock: torch.Tensor) -> torch.Tensor:
        """Compares what two reads gave."""
        return _errors(ours, stock, self._tiny)

    def read(self) -> torch.Tensor:
        """The result has the shape [2 * layers, rows, the widest layer's columns]."""
        entries = [
            _bits(half)[block, :, offset].view(half.dtype).flatten(1)
            for half, block, offset in self._places()
        ]
        return _side_by_side(entries)

    def clear(self) -> None:
        for half, block, offset in self._places():
            _bits(half)[block, :, offset] = 0

    def _places(self) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        for cache in self._caches.values():
            page, offset = self.pasts // cache.keys.shape[2], self.pasts % cache.keys.shape[2]
            block = cache.blocks_in(self._inputs)[self.requests, page].long()
            yield from ((half, block, offset) for half in (cache.keys, cache.values))


def state_left(state: CheckedState | None, step: NewEntries) -> dict[str, torch.Tensor]:
    """Returns what each row leaves for a later step, as [layers, rows, elements].

    Whole recurrent states would take gigabytes. An odd stride samples all their rows and columns.
    """
    found: dict[str, list[torch.Tensor]] = {"conv": [], "state": []}
    most_drafts = int(step.earlier.max())
    for conv, recurrent, indices, _ in state.layers.values() if state else ():
        history = torch.arange(conv.shape[2] - most_drafts, device=conv.device)
        blocks = indices[step.requests, 0].long()
        found["conv"].append(conv[blocks[:, None], :, step.earlier[:, None] + history].flatten(1))
        if recurrent is not None:
            elements = recurrent.flatten(1)
            sample = elements[:, :: elements.shape[1] // STATE_SAMPLE | 1]
            found["state"].append(sample[indices[step.requests, step.earlier].long()])
    return {name: _side_by_side(layers) for name, layers in found.items() if layers}


def state_errors(ours: Results, stock: Results, rows: int) -> dict[str, torch.Tensor]:
    tiny = torch.finfo(torch.float16).tiny
    return {name: _errors(ours[name][:, :rows], x[:, :rows], tiny) for name, x in stock.items()}


def _side_by_side(layers: list[torch.Tensor]) -> torch.Tensor:
    """Stacks [rows, columns] of each layer, padded to the widest."""
    columns = [x.float().T for x in layers]
    return torch.nn.utils.rnn.pad_sequence(columns, batch_first=True).transpose(1, 2)


def _jitter(
    cache: LayerCache, inputs: StepInputs, step: NewEntries, generator: torch.Generator
) -> None:
    """Scales each channel of the step's past a little. The first request has all shared blocks.

    In the values, that acts as rounding attention's output does. In the keys it acts as rounding
    the queries, which stock does only for an FP8 cache.
    """
    _, heads, block_size, head_size = cache.keys.shape
    table, shared = cache.blocks_in(inputs), int(step.pasts[0]) // block_size
    blocks = (table[0, :shared] if shared else table[: len(step.ends), 0]).long()
    is_fp8 = cache.keys.dtype == FP8
    for half in (cache.keys, cache.values) if is_fp8 else (cache.values,):
        factors = 1 + JITTER * torch.randn(heads, 1, head_size, generator=generator, device="cpu")
        past = _bits(half)[blocks].view(half.dtype).float() * factors.to(half.device)
        _bits(half)[blocks] = _bits(to_fp8(past) if is_fp8 else past.to(half.dtype))


def _bits(x: torch.Tensor) -> torch.Tensor:
    """torch cannot index FP8 tensors in every way."""
    return x.view(torch.uint8) if x.dtype == FP8 else x


def result_errors(ours: Results, stock: Results) -> dict[str, torch.Tensor]:
    """Compares the results and rows that stock has."""

    def centred(x: torch.Tensor) -> torch.Tensor:
        """A shift of all logits changes nothing, and would hide an error."""
        return x.float() - x.float().mean(-1, keepdim=True)

    return {
        name: _errors(centred(ours[name][: len(x)]), centred(x), torch.finfo(x.dtype).tiny)
        for name, x in stock.items()
    }


def _errors(ours: torch.Tensor, stock: torch.Tensor, tiny: torch.Tensor | float) -> torch.Tensor:
    """Returns each row's relative error. Values too small for their dtype count as equal."""
    error, size = (x.square().mean(-1).sqrt() for x in (ours - stock, stock))
    return (error / (size + tiny)).nan_to_num(torch.inf, torch.inf)


def require_close(
    decoder: Decoder, errors: dict[str, torch.Tensor], noise: Noise | None, whose: str = ""
) -> None:
    is_close, figures = True, []
    for name, x in errors.items():
        # Rounding can give a row another expert, so a mixture's worst quarter need only be finite.
        spared = x.shape[-1] // 4 if decoder.graph.mixtures else 0
        worst = x.kthvalue(x.shape[-1] - spared).values if x.isfinite().all() else x.amax(-1)
        own = noise[name] if noise else None
        typical, typical_noise = _furthest(x.median(-1).values, own and own.typical)
        worst_row, worst_noise = _furthest(worst, own and own.worst)
        is_close &= typical <= TYPICAL_LIMIT + typical_noise
        is_close &= worst_row <= WORST_LIMIT + worst_noise
        figure = f"{name} by {typical:.1%} ({worst_row:.1%} at worst)"
        beside = f" where stock's noise is {typical_noise:.1%} ({worst_noise:.1%} at worst)"
        figures.append(figure + beside if noise else figure)
    if not is_close:
        raise UnsupportedError(
            f"the start-up check failed: over {_rows_of(errors)} rows it differs from stock in "
            f"{whose}{' and '.join(figures)}, and the limit is {TYPICAL_LIMIT:.0%} "
            f"({WORST_LIMIT:.0%} at worst){' beyond that noise' if noise else ''}"
        )


def _furthest(errors: torch.Tensor, noise: torch.Tensor | None) -> tuple[float, float]:
    """Returns the error that is furthest beyond its own noise, and that noise."""
    noise = torch.zeros_like(errors) if noise is None else noise.expand_as(errors)
    index = (errors - noise).argmax()
    return errors.flatten()[index].item(), noise.flatten()[index].item()
