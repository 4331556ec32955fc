"""A request's sampling settings, and its noise. The twin of csrc/ops/logits.cuh."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

Words = NDArray[np.uint32]


class Sampling(NamedTuple):
    budget: int = 1  # the most tokens to decode; the block table must cover them
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    stops: tuple[int, ...] = ()  # the row stops after one of these

    @property
    def is_filtered(self) -> bool:
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)


def perturb(
    logits: torch.Tensor, tokens: torch.Tensor, sampling: Sampling, position: int
) -> torch.Tensor:
    """Temperature, and Gumbel noise from a murmur3 hash, as vLLM draws it. The highest wins."""
    state = np.zeros(1, np.uint32)
    for word in (sampling.seed, sampling.seed >> 32, position):
        state = _mix(state, np.array([word & 0xFFFFFFFF], np.uint32))
    bits = _mix(state, tokens.numpy().astype(np.uint32)) ^ np.uint32(16)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        bits = (bits ^ bits >> np.uint32(shift)) * np.uint32(factor)
    uniform = torch.from_numpy((bits + 0.5) / 2**32).float().clamp(max=1 - 2**-24)
    return logits / sampling.temperature - (-(-uniform).log1p()).log()


def _mix(state: Words, word: Words) -> Words:
    def rotate(bits: Words, by: int) -> Words:
        return bits << np.uint32(by) | bits >> np.uint32(32 - by)

    word = rotate(word * np.uint32(0xCC9E2D51), 15) * np.uint32(0x1B873593)
    return rotate(state ^ word, 13) * np.uint32(5) + np.uint32(0xE6546B64)
