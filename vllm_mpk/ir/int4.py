"""W4A16: a weight is `(code - zero) * scale`, with a scale for each group of an output's inputs.

Without zero points, the zero is 8. Codes come two to a byte, with the earlier input in the low
nibble. The twins are in csrc/gemm/int4.cuh.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

from vllm_mpk.ir.formats import Parts, WeightFormat
from vllm_mpk.ir.tiled import (
    TILE,
    UNIT,
    Encoded,
    Tiled,
    by_block,
    by_unit,
    from_lanes,
    from_units,
    padded,
    reinterpret,
    to_lanes,
)
from vllm_mpk.targets.target import BLOCK_K, STAGE_DATA_BYTES

CODE_BYTES = TILE * UNIT // 2  # A unit starts with its codes.
SYMMETRIC_ZERO = 8


def to_nibbles(codes: torch.Tensor) -> torch.Tensor:
    """Puts the last axis's codes two to a byte."""
    return codes[..., ::2] | codes[..., 1::2] << 4


def from_nibbles(pairs: torch.Tensor) -> torch.Tensor:
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def _reverse_order(vectors: torch.Tensor) -> torch.Tensor:
    """Reverses the three bits of each code's index, in [..., 4 pairs, 2]."""
    return vectors.unflatten(-2, (2, 2)).transpose(-3, -1).flatten(-3, -2)


def _name(layout: str, group: int | None, has_zeros: bool) -> str:
    return f"{layout}{f'Groups{group}' if group else 'Rows'}{'Zeros' * has_zeros}"


@dataclass(frozen=True)
class Int4(Tiled):
    """This is our own copy. A unit has a word for each lane and vector, and then the scales:

    word      its nibbles hold the vector's codes 0, 4, 2, 6, 1, 5, 3, 7
    scales    [4 pairs of outputs][groups][the scale, and any zero point][2 outputs]
    """

    group: int  # It is 32, 64 or 128. The copy repeats the scales of a longer group.
    has_zeros: bool
    scale_dtype: torch.dtype

    @staticmethod
    def takes(group: int) -> bool:
        return group in (32, 64) or (group > 0 and group % UNIT == 0)

    @classmethod
    def of(cls, group: int | None, has_zeros: bool, dtype: torch.dtype = torch.bfloat16) -> Self:
        """Returns the format that holds a checkpoint's groups, or with None its whole rows."""
        stored = group if group in (32, 64) else UNIT
        return cls(_name("Int4", stored, has_zeros), stored, has_zeros, dtype)

    @property
    def twin(self) -> str:
        return f"Int4<{self.group}, {int(self.has_zeros)}>"

    @property
    def unit_bytes(self) -> int:
        scales = TILE * UNIT // self.group * (1 + self.has_zeros)
        return CODE_BYTES + scales * self.scale_dtype.itemsize

    def suits(self, model_dtype: torch.dtype) -> bool:
        return model_dtype in (self.scale_dtype, torch.float32)

    def encode(self, codes: torch.Tensor, *scales_and_zeros: torch.Tensor) -> Encoded:
        words = to_nibbles(_reverse_order(to_lanes(from_nibbles(codes))).flatten(-4))
        groups = UNIT // self.group
        sides = [by_unit(padded(x, -1, groups), groups) for x in scales_and_zeros]
        stacked = torch.stack([x.to(self.scale_dtype) for x in sides], -1)
        scales = stacked.unflatten(-3, (4, 2)).movedim(-3, -1).flatten(-4)
        units = torch.cat([words, reinterpret(scales, torch.uint8)], -1)
        return by_block(units[..., :1])[..., 0, :0], units

    def decode(self, headers: torch.Tensor, units: torch.Tensor) -> torch.Tensor:
        nibbles = from_nibbles(units[..., :CODE_BYTES]).unflatten(-1, (32, 4, 4, 2))
        codes = from_lanes(_reverse_order(nibbles)).unflatten(-1, (-1, self.group))
        stored = reinterpret(units[..., CODE_BYTES:], self.scale_dtype).float()
        sides = stored.unflatten(-1, (4, -1, 1 + self.has_zeros, 2)).movedim(-1, -3).flatten(-4, -3)
        scales, *zeros = (from_units(x)[..., None] for x in sides.unbind(-1))
        return ((codes.float() - (zeros[0] if zeros else SYMMETRIC_ZERO)) * scales).flatten(-2)

    def quantize(self, weight: torch.Tensor) -> dict[str, torch.Tensor]:
        def encode(slab: torch.Tensor) -> Encoded:
            return self.encode(*round_to_int4(slab, self.group, self.has_zeros, self.scale_dtype))

        return {"weight": self.fill(self.empty(weight.shape, weight.device), encode, weight)}


@dataclass(frozen=True)
class Machete(WeightFormat):
    """This is the layout of vLLM's Machete kernel, which is read in place.

    Its codes are [inputs / 64][outputs / 16][32 lanes][4 words]. A word is a lane's part of 16
    outputs by 16 inputs, as wgmma wants it. For lane 4 g + t, its nibbles hold:

        nibble      0      1      2        3        4        5        6        7
        output      g    g + 8    g      g + 8      g      g + 8      g      g + 8
        input      2 t    2 t   2 t + 8  2 t + 8  2 t + 1  2 t + 1  2 t + 9  2 t + 9

    Its scales are [groups, outputs], and so are its zeros, which hold `-zero * scale`. The parts
    are views with the outputs first, and with a column for every 128 inputs of a whole row's scale.
    """

    group: int | None  # It is 64 or 128, or None for a whole row.
    has_zeros: bool

    dtype = torch.uint8
    granule = 16
    slab_inputs = 64

    @classmethod
    def takes(cls, shape: Sequence[int], group: int | None) -> bool:
        """These are the weights that vLLM gives to Machete."""
        *experts, outputs, inputs = shape
        is_whole = outputs % 128 == 0 and inputs % (group or cls.slab_inputs) == 0
        return not experts and is_whole and group in (64, 128, None)

    @classmethod
    def of(cls, group: int | None, has_zeros: bool) -> Self:
        return cls(_name("Machete", group, has_zeros), group, has_zeros)

    @property
    def twin(self) -> str:
        return f"Machete<{self.group or UNIT}, {int(self.has_zeros)}>"

    @property
    def stage_bytes(self) -> int:
        return STAGE_DATA_BYTES + self._scale_bytes(32, BLOCK_K // (self.group or UNIT))

    def rows(self, outputs: range) -> dict[str, range]:
        tiles = range(outputs.start // self.granule, -(-outputs.stop // self.granule))
        return {"weight": tiles, "scales": outputs} | ({"zeros": outputs} if self.has_zeros else {})

    def bytes(self, outputs: int, inputs: int, model_dtype: torch.dtype = torch.bfloat16) -> int:
        groups = -(-inputs // (self.group or inputs))
        return outputs * inputs // 2 + self._scale_bytes(outputs, groups)

    def read(self, parts: Parts, outputs: range, inputs: int) -> torch.Tensor:
        tiles, span = self.rows(outputs)["weight"], slice(outputs.start, outputs.stop)
        nibbles = from_nibbles(parts["weight"][tiles.start : tiles.stop])
        fields = nibbles.unflatten(-1, (8, 4, 4, 2, 2, 2)).permute(_BY_OUTPUT)
        codes = fields.reshape(-1, inputs)[outputs.start % self.granule :][: len(outputs)].float()

        def spread(part: str) -> torch.Tensor:
            return parts[part][span].float().repeat_interleave(self.group or UNIT, 1)[:, :inputs]

        if self.has_zeros:
            return codes * spread("scales") + spread("zeros")
        return (codes - SYMMETRIC_ZERO) * spread("scales")

    def quantize(self, weight: torch.Tensor) -> dict[str, torch.Tensor]:
        group = self.group or weight.shape[1]
        codes, scales, *zeros = round_to_int4(weight, group, self.has_zeros, weight.dtype)
        sides = [x.T.contiguous() for x in (scales, *(-scales * x for x in zeros))]
        return self.view(self.prepack(codes), *sides)

    @classmethod
    def prepack(cls, codes: torch.Tensor) -> torch.Tensor:
        """Makes [outputs, inputs / 2] bytes into what vLLM's `machete_prepack_B` would hold."""
        fields = from_nibbles(codes).view(len(codes) // cls.granule, 2, 8, -1, 4, 2, 4, 2)
        stored = fields.permute([_BY_OUTPUT.index(axis) for axis in range(8)]).transpose(0, 1)
        return to_nibbles(stored.flatten())

    def view(self, codes: torch.Tensor, *sides: torch.Tensor) -> dict[str, torch.Tensor]:
        """Takes the codes' bytes, and then the scales and any zeros as [groups, outputs]."""
        tiles = codes.view(-1, sides[0].shape[1] // self.granule, 512).transpose(0, 1)
        groups = -(-tiles.shape[1] * self.slab_inputs // (self.group or UNIT))
        views = [tiles, *(x.T.expand(-1, groups) for x in sides)]
        return dict(zip(self.parts, views, strict=True))

    def _scale_bytes(self, outputs: int, groups: int) -> int:
        return 2 * outputs * groups * (1 + self.has_zeros)


# Machete's codes are [tile, slab, g, t, word, input % 2, input / 8 % 2, output / 8 % 2]. This order
# of those axes is [outputs, inputs].
_BY_OUTPUT = (0, 7, 2, 1, 4, 6, 3, 5)


def round_to_int4(
    weight: torch.Tensor, group: int, has_zeros: bool, dtype: torch.dtype
) -> tuple[torch.Tensor, ...]:
    """Rounds to the nearest code. Returns the codes, the scales and any zero points."""
    groups = padded(weight.float(), -1, group).unflatten(-1, (-1, group))
    low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    span = high - low if has_zeros else 2 * torch.maximum(high, -low)
    scales = (span / 15).clamp(min=torch.finfo(dtype).tiny).to(dtype)
    zeros = (-low / scales).round() if has_zeros else torch.full_like(low, SYMMETRIC_ZERO)
    rounded = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, 15)
    codes = to_nibbles(rounded.flatten(-2)[..., : weight.shape[-1]].to(torch.uint8))
    return (codes, scales, zeros.to(torch.uint8)) if has_zeros else (codes, scales)
