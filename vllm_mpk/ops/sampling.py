"""A request's sampling settings, and its noise. csrc/sampling/logits.cuh draws the same noise."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from vllm_mpk import _C

Words = NDArray[np.uint32]

# Within this range, a logit divided by the temperature is finite in float32. Beyond either end,
# the distribution no longer changes: it is greedy, or uniform.
MIN_TEMPERATURE, MAX_TEMPERATURE = 2.0**-64, 2.0**64


class Sampling(NamedTuple):
    budget: int = 1  # It decodes this many tokens at most. The block table must cover them.
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    stops: tuple[int, ...] = ()  # The row stops after one of these.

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
