"""The layout of the weights that we copy, in which a ring stage takes few and large TMA copies.

The copy is bytes, [..., MMA tiles, bytes of a tile]. A tile has 8 outputs, and is cut along K:

    | header | unit | unit | ... | unit | header | unit | ... | unit |
    <------ a k-block, with 8 units ---->   The last k-block may have fewer units.

A unit is one worker warp's 128 inputs, in the order of its lanes (see csrc/gemm/fragments.cuh),
with their scales. The last tile and the last unit are padded. See csrc/gemm/tiled.cuh.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch.nn.functional import pad

from vllm_mpk.ir.formats import Parts, WeightFormat
from vllm_mpk.targets.target import BLOCK_K

TILE = 8  # A tile has so many outputs.
UNIT = 128  # A unit has so many inputs.
BLOCK_UNITS = BLOCK_K // UNIT
SLAB_WEIGHTS = 1 << 23  # So many are converted at once, which bounds the temporary memory.

Encoded = tuple[torch.Tensor, torch.Tensor]  # They are [..., tiles, k-blocks or units, bytes].


@dataclass(frozen=True)
class Tiled(WeightFormat):
    dtype = torch.uint8
    granule = TILE
    header_bytes: ClassVar[int] = 0
    stage_tiles: ClassVar[int] = 4  # A stage holds a k-block of so many tiles.

    @property
    @abstractmethod
    def unit_bytes(self) -> int: ...

    @abstractmethod
    def decode(self, headers: torch.Tensor, units: torch.Tensor) -> torch.Tensor:
        """Returns the padded weights, as [..., outputs, inputs]."""

    @property
    def stage_bytes(self) -> int:
        return self.stage_tiles * self.tile_bytes(BLOCK_K)

    def tile_bytes(self, inputs: int) -> int:
        return -(-inputs // BLOCK_K) * self.header_bytes + -(-inputs // UNIT) * self.unit_bytes

    def rows(self, outputs: range) -> dict[str, range]:
        return {"weight": range(outputs.start // TILE, -(-outputs.stop // TILE))}

    def bytes(self, outputs: int, inputs: int, model_dtype: torch.dtype = torch.bfloat16) -> int:
        return -(-outputs // TILE) * self.tile_bytes(inputs)

    def read(self, parts: Parts, outputs: range, inputs: int) -> torch.Tensor:
        return self.crop(self.decode(*self.split(parts, outputs, inputs)), outputs, inputs).float()

    def empty(self, shape: Sequence[int], device: torch.device) -> torch.Tensor:
        *experts, outputs, inputs = shape
        size = *experts, -(-outputs // TILE), self.tile_bytes(inputs)
        return torch.empty(size, dtype=self.dtype, device=device)

    def fill(
        self, values: torch.Tensor, encode: Callable[..., Encoded], *sources: torch.Tensor
    ) -> torch.Tensor:
        """Each source is [..., outputs, columns]. `encode` takes whole tiles of them."""
        for *experts, outputs in slabs(sources[0].shape) if not values.is_meta else ():
            headers, units = encode(*(padded(x[*experts, outputs], -2, TILE) for x in sources))
            rows = torch.cat([headers, by_block(units).flatten(-2)], -1).flatten(-2)
            first = outputs.start // TILE
            values[*experts, first : first + rows.shape[-2]] = rows[..., : values.shape[-1]]
        return values

    def split(self, parts: Parts, outputs: range, inputs: int) -> Encoded:
        """Returns the headers and the units of the tiles that hold these outputs."""
        tiles, size = self.rows(outputs)["weight"], self.tile_bytes(BLOCK_K)
        rows = parts["weight"][..., tiles.start : tiles.stop, :]
        blocks = pad(rows, (0, -rows.shape[-1] % size)).unflatten(-1, (-1, size))
        units = blocks[..., self.header_bytes :].reshape(*rows.shape[:-1], -1, self.unit_bytes)
        return blocks[..., : self.header_bytes], units[..., : -(-inputs // UNIT), :]

    @staticmethod
    def crop(tiles: torch.Tensor, outputs: range, inputs: int) -> torch.Tensor:
        return tiles[..., outputs.start % TILE :, :inputs][..., : len(outputs), :]


def slabs(shape: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    """Cuts [..., outputs, columns] between tiles, and yields a slice of each axis but the last."""
    size, *inner = shape
    step = SLAB_WEIGHTS // math.prod(inner)
    if len(inner) == 1:
        step = max(step - step % TILE, TILE)
        yield from ((slice(i, min(i + step, size)),) for i in range(0, size, step))
        return
    step = max(step, 1)
    for first in range(0, size, step):
        yield from ((slice(first, first + step), *rest) for rest in slabs(inner))


def padded(x: torch.Tensor, axis: int, multiple: int) -> torch.Tensor:
    """Repeats the last entry of the axis, so the padding is as harmless as the weights are."""
    size = x.shape[axis]
    if size % multiple == 0:
        return x
    indices = torch.arange(size + -size % multiple, device=x.device)
    return x.index_select(axis, indices.clamp_(max=size - 1))


def by_block(units: torch.Tensor) -> torch.Tensor:
    """Views [..., units, columns] as [..., k-blocks, 8, columns]. Absent units are zeros."""
    return pad(units, (0, 0, 0, -units.shape[-2] % BLOCK_UNITS)).unflatten(-2, (-1, BLOCK_UNITS))


def by_unit(x: torch.Tensor, columns: int) -> torch.Tensor:
    """Views [..., outputs, units * columns] as [..., tiles, units, 8 outputs, columns]."""
    return x.unflatten(-1, (-1, columns)).unflatten(-3, (-1, TILE)).transpose(-3, -2)


def from_units(x: torch.Tensor) -> torch.Tensor:
    """This undoes `by_unit`."""
    return x.transpose(-3, -2).flatten(-2).flatten(-3, -2)


def to_lanes(x: torch.Tensor) -> torch.Tensor:
    """Makes [..., outputs, inputs] into [..., tiles, units, 32 lanes, 4 vectors, 4 pairs, 2]."""
    vectors = by_unit(padded(x, -1, UNIT), UNIT).unflatten(-1, (4, 4, 8))
    return vectors.transpose(-3, -2).flatten(-4, -3).unflatten(-1, (4, 2))


def from_lanes(x: torch.Tensor) -> torch.Tensor:
    """This undoes `to_lanes`, but for its padding."""
    return from_units(x.flatten(-2).unflatten(-3, (TILE, 4)).transpose(-3, -2).flatten(-3))


def reinterpret(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Reads the bytes of the last axis as another dtype, whatever the strides are."""
    return x.clone(memory_format=torch.contiguous_format).view(dtype)
