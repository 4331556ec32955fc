"""Lossless packing of bfloat16 weights into 12 bits. The twin is in csrc/gemm/packed.cuh.

Nearly all of an output's weights have one of 16 neighbouring exponents, as megakernel-zoo observed.
So a weight keeps its sign, its mantissa, and 4 bits that count its exponent from a base. A patch
puts each other weight right. A stage with more of those than its header has room for is not
packed: the kernel reads it from the original tensor. So the size depends only on the shape.

    header    | 8 bases, a byte for each output | 14 patches, or zeros |
    unit      | 3 planes, each with a word for each lane and vector |

Plane i holds the vector's pair i. The 4 spare bits in each of its halves hold a third of pair 3.
"""

from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from vllm_mpk.ir.formats import Parts
from vllm_mpk.ir.tiled import (
    BLOCK_UNITS,
    TILE,
    UNIT,
    Encoded,
    Tiled,
    by_block,
    from_lanes,
    padded,
    reinterpret,
    slabs,
    to_lanes,
)
from vllm_mpk.targets.target import BLOCK_K

PATCHES = 14
UNPACKED = 0xFF  # Every base of a stage that is not packed is this.

_SPARE = 0x78007800  # These are the upper 4 bits of both exponents of a pair.
_ROTATIONS = (12, 8, 4)  # Each plane's spare bits turn right by this, to their place in pair 3.
_WINDOW = 16
_HEADROOM = 6  # The window ends at most this far above the mean, whatever a lone weight does.
_UNIT_PAIRS = TILE * UNIT // 2


@dataclass(frozen=True)
class Packed(Tiled):
    """A patch flips spare bits of one pair. Its bits 0-8 name that pair in its unit, and bit
    16 + i names unit i of the k-block."""

    header_bytes = TILE + 4 * PATCHES
    stage_tiles = 1

    @property
    def unit_bytes(self) -> int:
        return TILE * UNIT * 12 // 8

    def suits(self, model_dtype: torch.dtype) -> bool:
        return model_dtype == torch.bfloat16

    def rows(self, outputs: range) -> dict[str, range]:
        return {**super().rows(outputs), "original": outputs}

    def read(self, parts: Parts, outputs: range, inputs: int) -> torch.Tensor:
        return self.unpack(parts, outputs, inputs).float()

    def unpack(self, parts: Parts, outputs: range, inputs: int) -> torch.Tensor:
        """Returns these outputs in bfloat16, with the very bits that they had."""
        headers, units = self.split(parts, outputs, inputs)
        is_unpacked = (headers[..., :TILE] == UNPACKED).transpose(-2, -1).flatten(-3, -2)
        choices = self.crop(is_unpacked.repeat_interleave(BLOCK_K, -1), outputs, inputs)
        original = parts["original"][..., outputs.start : outputs.stop, :]
        decoded = self.crop(self.decode(headers, units), outputs, inputs)
        bits = torch.where(choices, original.view(torch.int16), decoded.view(torch.int16))
        return bits.view(torch.bfloat16)

    def unpacked_share(self, weight: torch.Tensor) -> float:
        """Returns the share of the stages that would have too many patches."""
        if weight.is_meta:
            return 0.0
        flags = [_analyze(padded(weight[x], -2, TILE))[2].flatten() for x in slabs(weight.shape)]
        return torch.cat(flags).float().mean().item()

    def encode(self, weight: torch.Tensor) -> Encoded:
        bases, offsets, is_unpacked = _analyze(weight)
        count, halves = offsets.shape[-5], to_lanes(weight.view(torch.int16))
        kept = offsets & _WINDOW - 1
        stored = _as_pairs(halves & ~0x7F80 | kept << 7)
        flips = _as_pairs((halves & 0x7F80) ^ (_by_lane(bases, count)[..., None] + kept << 7))

        spare = [_rotate(stored[..., 3], 32 - turn) & _SPARE for turn in _ROTATIONS]
        planes = torch.stack([stored[..., i] | spare[i] for i in range(3)], -3)
        by_stage = by_block(flips.flatten(-3)).flatten(-2).masked_fill(is_unpacked[..., None], 0)
        headers = [bases.masked_fill(is_unpacked[..., None], UNPACKED).byte(), _patches(by_stage)]
        return torch.cat(headers, -1), reinterpret(planes.flatten(-3), torch.uint8)

    def decode(self, headers: torch.Tensor, units: torch.Tensor) -> torch.Tensor:
        planes = reinterpret(units, torch.int32).unflatten(-1, (3, 32, 4)).unbind(-3)
        a, b, c = (_rotate(x & _SPARE, turn) for x, turn in zip(planes, _ROTATIONS, strict=True))
        stored = torch.stack([*(x & ~_SPARE for x in planes), a | b | c], -1)
        bases = _by_lane(headers[..., :TILE].int(), units.shape[-2])

        patches = reinterpret(headers[..., TILE:], torch.int32)
        unit = (patches >> 16 & 0xFF).clamp(min=1).float().log2().round().long()
        flips = patches.new_zeros(*patches.shape[:-1], BLOCK_UNITS * _UNIT_PAIRS)
        flips.scatter_add_(-1, unit * _UNIT_PAIRS + patches % _UNIT_PAIRS, patches & _SPARE)
        own = flips.flatten(-2)[..., : units.shape[-2] * _UNIT_PAIRS].reshape(stored.shape)
        pairs = stored + bases * 0x00800080 ^ own
        return from_lanes(reinterpret(pairs[..., None], torch.bfloat16))


PACKED = Packed("Packed")


def _analyze(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns each stage's bases, each exponent less its base, and which stages stay unpacked."""
    exponents = to_lanes(weight.view(torch.int16)) >> 7 & 0xFF
    by_output = exponents.flatten(-4).unflatten(-1, (TILE, -1))
    largest = by_block(by_output.amax(-1)).amax(-2)
    sums, counts = (by_block(x.sum(-1)).sum(-2) for x in (by_output, by_output > 0))
    mean = sums // counts.clamp(min=1)  # It leaves zeros out.
    bases = (torch.minimum(largest, mean + _HEADROOM) - (_WINDOW - 1)).clamp(min=0).short()
    offsets = exponents - _by_lane(bases, exponents.shape[-5])[..., None]
    outside = (offsets & -_WINDOW).bool().any(-1).flatten(-3).sum(-1, keepdim=True)
    return bases, offsets, by_block(outside).sum((-2, -1)) > PATCHES


def _by_lane(bases: torch.Tensor, units: int) -> torch.Tensor:
    """Spreads [..., k-blocks, 8 outputs] to [..., units, 32 lanes, 1, 1]."""
    spread = bases.repeat_interleave(BLOCK_UNITS, -2)[..., :units, :].repeat_interleave(4, -1)
    return spread[..., None, None]


def _patches(flips: torch.Tensor) -> torch.Tensor:
    """Lists the pairs of each stage that have flips, in their order, as bytes of its header."""
    stages, places = (by_stage := flips.flatten(0, -2)).nonzero().T.contiguous()
    ranks = torch.arange(len(stages), device=flips.device) - torch.searchsorted(stages, stages)
    names = 1 << 16 + places // _UNIT_PAIRS | places % _UNIT_PAIRS
    patches = pad(by_stage[:, :0], (0, PATCHES))
    patches[stages, ranks] = by_stage[stages, places] | names.int()
    return patches.view(*flips.shape[:-1], PATCHES).view(torch.uint8)


def _as_pairs(halves: torch.Tensor) -> torch.Tensor:
    return reinterpret(halves, torch.int32)[..., 0]


def _rotate(words: torch.Tensor, right: int) -> torch.Tensor:
    return words >> right & (1 << 32 - right) - 1 | words << 32 - right
