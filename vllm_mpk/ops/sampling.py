"""A request's sampling settings, and its noise. csrc/sampling/logits.cuh draws the same noise."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from vllm_mpk import _C
from vllm_mpk.errors import UnsupportedError

Words = NDArray[np.uint32]

# Within this range, a logit divided by the temperature is finite in float32. Beyond either end,
# the distribution no longer changes: it is greedy, or uniform.
MIN_TEMPERATURE, MAX_TEMPERATURE = 2.0**-64, 2.0**64
TABLE_DTYPES = (torch.int32, torch.int32, torch.int32, torch.float32, torch.int32)


class AdjustmentTables(NamedTuple):
    """An engine keeps these up to date between launches. Each has a row for each request."""

    output_counts: torch.Tensor  # int32, by token: how often the request has made it
    prompt_mask: torch.Tensor  # int32, a bit for each token: whether the prompt has it
    bias_tokens: torch.Tensor  # int32, a list without repeats
    biases: torch.Tensor  # float32, for those tokens
    stop_tokens: torch.Tensor  # int32, a list

    @staticmethod
    def empty(rows: int, vocabulary: int, entries: int, device: torch.device) -> "AdjustmentTables":
        widths = vocabulary, -(-vocabulary // 32), entries, entries, entries
        pairs = zip(widths, TABLE_DTYPES, strict=True)
        return AdjustmentTables(*(torch.zeros(rows, n, dtype=x, device=device) for n, x in pairs))

    def require_fitting(self, vocabulary: int, device: torch.device) -> None:
        widths = vocabulary, -(-vocabulary // 32), 0, self.bias_tokens.shape[-1], 0
        for name, x, width, dtype in zip(self._fields, self, widths, TABLE_DTYPES, strict=True):
            form = x.dim(), len(x), x.stride(-1), x.dtype, x.device
            if form != (2, len(self.output_counts), 1, dtype, device) or x.shape[1] < width:
                raise UnsupportedError(
                    f"the sampler's {name} are not rows of at least {width} {dtype} on {device}"
                )


class Adjustment(NamedTuple):
    """A request's penalties, logit_bias and min_tokens. csrc/sampling/adjust.cuh is its twin."""

    table_row: int
    repetition: float = 1.0
    frequency: float = 0.0
    presence: float = 0.0
    biases: int = 0  # Its lists in the tables are this long.
    stops: int = 0
    min_length: int = 0  # The stop tokens are masked while it has fewer tokens, with its prompt.

    def fits(self, tables: AdjustmentTables) -> bool:
        (rows, biases), stops = tables.bias_tokens.shape, tables.stop_tokens.shape[1]
        return (
            0 <= self.table_row < rows and 0 <= self.biases <= biases and 0 <= self.stops <= stops
        )

    def scores(
        self, logits: torch.Tensor, tables: AdjustmentTables, made: Sequence[int], length: int
    ) -> torch.Tensor:
        """The request has `length` tokens. The tables lack those that it has `made` in a burst."""
        counts, mask, bias_tokens, biases, stops = (x[self.table_row] for x in tables)
        tokens = torch.arange(len(logits), device=logits.device)
        counts = counts[tokens] + (tokens[:, None] == tokens.new_tensor(made)).sum(1)
        x = logits.float().index_add(0, bias_tokens[: self.biases], biases[: self.biases])
        if length < self.min_length:
            x[stops[: self.stops]] = -torch.inf
        is_seen = (counts > 0) | (mask[tokens // 32] >> tokens % 32 & 1).bool()
        factor = torch.where(is_seen, x.new_tensor(self.repetition), 1.0)
        x = x * torch.where(x > 0, 1 / factor, factor)
        return x - self.frequency * counts - self.presence * (counts > 0)


class Sampling(NamedTuple):
    budget: int = 1  # It decodes this many tokens at most. The block table must cover them.
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    stops: tuple[int, ...] = ()  # The row stops after one of these.
    adjustment: Adjustment | None = None

    @property
    def is_filtered(self) -> bool:
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)

    def normalized(self, vocabulary: int) -> "Sampling":
        """Returns the same settings, in the ranges and precision of the kernel's fields.

        Both executors take only these, so neither meets an overflow, and both round alike.
        """
        is_greedy = not self.temperature >= MIN_TEMPERATURE
        stops = [token for token in self.stops if 0 <= token < vocabulary]
        return Sampling(
            budget=self.budget,
            temperature=0.0 if is_greedy else _float32(min(self.temperature, MAX_TEMPERATURE)),
            top_k=self.top_k if 0 < self.top_k < vocabulary else 0,
            top_p=_float32(self.top_p),
            min_p=_float32(self.min_p),
            seed=as_int64(self.seed),
            stops=tuple(stops[: _C.MAX_STOPS]),  # The caller cuts off what follows any other.
            adjustment=self.adjustment,
        )


def as_int64(seed: int) -> int:
    """Keeps the low 64 bits, which are all that the noise depends on."""
    return (seed + 2**63) % 2**64 - 2**63


def _float32(value: float) -> float:
    return float(np.float32(value))


def perturb(
    logits: torch.Tensor, tokens: torch.Tensor, sampling: Sampling, position: int
) -> torch.Tensor:
    """Applies the temperature, and adds vLLM's Gumbel noise. The highest score is the sample."""
    noise = -(-(-uniform(tokens, sampling.seed, position)).log1p()).log()
    return logits / sampling.temperature + noise


def uniform(tokens: torch.Tensor, seed: int, position: int) -> torch.Tensor:
    """Hashes each token to a number strictly between 0 and 1."""
    state = np.zeros(1, np.uint32)
    for word in (seed, seed >> 32, position):
        state = _mix(state, np.array([word & 0xFFFFFFFF], np.uint32))
    bits = _mix(state, tokens.numpy().astype(np.uint32)) ^ np.uint32(16)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        bits = (bits ^ bits >> np.uint32(shift)) * np.uint32(factor)
    return torch.from_numpy((bits + 0.5) / 2**32).float().clamp(max=1 - 2**-24)


def _mix(state: Words, word: Words) -> Words:
    def rotate(bits: Words, by: int) -> Words:
        return bits << np.uint32(by) | bits >> np.uint32(32 - by)

    word = rotate(word * np.uint32(0xCC9E2D51), 15) * np.uint32(0x1B873593)
    return rotate(state ^ word, 13) * np.uint32(5) + np.uint32(0xE6546B64)
