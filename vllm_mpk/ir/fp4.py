"""MXFP4 and NVFP4: a weight is an e2m1 value times the scale of its group of inputs.

Both are our own copy (see tiled.py), which splits that scale in two. A byte for each group gives a
16-bit factor, whose product with the value is exact. A float32 for each output, in each k-block's
header, multiplies the partial sums. The twins are in csrc/gemm/fp4.cuh.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch

from vllm_mpk.ir.formats import FP8_MAX, to_fp8
from vllm_mpk.ir.int4 import CODE_BYTES, from_nibbles, to_nibbles
from vllm_mpk.ir.tiled import (
    BLOCK_UNITS,
    TILE,
    UNIT,
    Encoded,
    Tiled,
    by_unit,
    from_lanes,
    from_units,
    padded,
    reinterpret,
    to_lanes,
)

MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # A code's fourth bit is its sign.

# Each half of a word holds a code of each pair. These are the bits at which its magnitude starts,
# and its sign. The kernel needs fewest shifts to move them to their places in a bfloat16.
_MAGNITUDE_BITS = (6, 3, 0, 9)
_SIGN_BITS = (15, 12, 14, 13)


@dataclass(frozen=True)
class Fp4(Tiled):
    """A unit has a word for each lane and vector, then bytes [outputs][group of a vector][4]."""

    group: ClassVar[int]
    header_bytes = 4 * TILE

    @property
    def unit_bytes(self) -> int:
        return CODE_BYTES + TILE * UNIT // self.group

    @abstractmethod
    def _factors(self, stored: torch.Tensor) -> torch.Tensor:
        """Returns what the groups' bytes stand for."""

    def _encode(self, codes: torch.Tensor, groups: torch.Tensor, rows: torch.Tensor) -> Encoded:
        lanes = to_lanes(codes).transpose(-2, -1).int()
        magnitude_bits, sign_bits = map(lanes.new_tensor, (_MAGNITUDE_BITS, _SIGN_BITS))
        fields = (lanes & 7) << magnitude_bits | (lanes >> 3) << sign_bits
        words = reinterpret(fields.sum(-1, dtype=torch.int32).short().flatten(-3), torch.uint8)
        count = UNIT // self.group
        by_vector = by_unit(padded(groups, -1, count), count).unflatten(-1, (4, -1))
        units = torch.cat([words, by_vector.transpose(-2, -1).flatten(-3)], -1)
        headers = reinterpret(rows.float().reshape(*units.shape[:-2], 1, TILE), torch.uint8)
        return headers.expand(*units.shape[:-2], -(-units.shape[-2] // BLOCK_UNITS), -1), units

    def decode(self, headers: torch.Tensor, units: torch.Tensor) -> torch.Tensor:
        halves = reinterpret(units[..., :CODE_BYTES], torch.int16).unflatten(-1, (32, 4, 1, 2))
        magnitude_bits, sign_bits = (
            halves.new_tensor(x)[:, None] for x in (_MAGNITUDE_BITS, _SIGN_BITS)
        )
        codes = from_lanes(halves >> magnitude_bits & 7 | (halves >> sign_bits & 1) << 3)
        stored = units[..., CODE_BYTES:].unflatten(-1, (TILE, -1, 4)).transpose(-2, -1)
        rows = reinterpret(headers[..., 0, :], torch.float32).flatten(-2)[..., None, None]
        factors = self._factors(from_units(stored.flatten(-2)))[..., None]
        return (widen_e2m1(codes).unflatten(-1, (-1, self.group)) * factors * rows).flatten(-2)


@dataclass(frozen=True)
class Mxfp4(Fp4):
    """A scale is 2^(byte - 127). The output's float32 is its largest, and the rest are relative."""

    group = 32
    _ONE = 253  # This byte stands for a factor of 1.

    def suits(self, model_dtype: torch.dtype) -> bool:
        return model_dtype != torch.float16  # Its range is too small for the factors.

    def encode(self, codes: torch.Tensor, scales: torch.Tensor) -> Encoded:
        largest = scales.amax(-1, keepdim=True)
        relative = (scales.int() - largest + self._ONE).clamp(min=0).to(torch.uint8)
        return self._encode(from_nibbles(codes), relative, largest.view(torch.float8_e8m0fnu))

    def quantize(self, weight: torch.Tensor) -> dict[str, torch.Tensor]:
        values = self.empty(weight.shape, weight.device)
        return {"weight": self.fill(values, lambda x: self.encode(*round_to_mxfp4(x)), weight)}

    def _factors(self, stored: torch.Tensor) -> torch.Tensor:
        return torch.exp2(stored.float() - self._ONE)


@dataclass(frozen=True)
class Nvfp4(Fp4):
    """A scale is an e4m3 times a global float32. Our byte is an e5m3, which needs no subnormals."""

    group = 16
    _BIAS = 22  # It puts the largest e4m3 at the top of float16's range.
    _SHARE = 2.0**7  # The kernel's factors are so much too small, and the float32 makes up for it.

    def encode(self, codes: torch.Tensor, scales: torch.Tensor, rows: torch.Tensor) -> Encoded:
        factors = scales.view(torch.float8_e4m3fn).float()
        # The byte has no sign, no zero and no NaN, so the codes and the float32 take those over.
        spread = factors.repeat_interleave(self.group, -1)[..., : 2 * codes.shape[-1]]
        signed = torch.where(spread == 0, 0, from_nibbles(codes) ^ (spread < 0).byte() << 3)
        stored = (factors.abs().view(torch.int32) >> 20) - ((127 - self._BIAS) << 3)
        rows = self._SHARE * rows + 0 * factors.sum(-1, keepdim=True)
        return self._encode(signed, stored.clamp(8, 247).to(torch.uint8), rows)

    def quantize(self, weight: torch.Tensor) -> dict[str, torch.Tensor]:
        values = self.empty(weight.shape, weight.device)
        return {"weight": self.fill(values, lambda x: self.encode(*round_to_nvfp4(x)), weight)}

    def _factors(self, stored: torch.Tensor) -> torch.Tensor:
        return (stored.int() + ((127 - self._BIAS) << 3) << 20).view(torch.float32) / self._SHARE


MXFP4 = Mxfp4("Mxfp4")
NVFP4 = Nvfp4("Nvfp4")


def widen_e2m1(codes: torch.Tensor) -> torch.Tensor:
    table = torch.tensor([*MAGNITUDES, *(-x for x in MAGNITUDES)], device=codes.device)
    return table.float()[codes.int()]


def round_to_mxfp4(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the codes, two to a byte, and the scales' bytes."""
    exponents = _least_scales(weight, Mxfp4.group).log2().ceil().clamp(-127, 127)
    return _round_to_e2m1(weight, exponents.exp2(), Mxfp4.group), (exponents + 127).byte()


def round_to_nvfp4(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns the codes, two to a byte, the scales' bytes, and a global scale for each output."""
    wanted = _least_scales(weight, Nvfp4.group)
    rows = (wanted.amax(-1, keepdim=True) / FP8_MAX).clamp(min=torch.finfo(torch.float32).tiny)
    scales = to_fp8(wanted / rows)
    codes = _round_to_e2m1(weight, scales.float() * rows, Nvfp4.group)
    return codes, scales.view(torch.uint8), rows


def _least_scales(weight: torch.Tensor, group: int) -> torch.Tensor:
    groups = padded(weight.float().abs(), -1, group).unflatten(-1, (-1, group))
    return groups.amax(-1) / MAGNITUDES[-1]


def _round_to_e2m1(weight: torch.Tensor, scales: torch.Tensor, group: int) -> torch.Tensor:
    x = (weight / scales.repeat_interleave(group, -1)[..., : weight.shape[-1]]).nan_to_num()
    steps = x.new_tensor(MAGNITUDES)
    magnitudes = torch.bucketize(x.abs(), (steps[1:] + steps[:-1]) / 2, out_int32=True)
    return to_nibbles(magnitudes.byte() | (x < 0).byte() << 3)
