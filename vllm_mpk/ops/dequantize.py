"""Quantised weights. An adapter spells a layer over `Quantized.dequantized`, as if it were plain.

Nothing is dequantised in a trace. The operator makes no node, only a weight that has a format, and
the projection or the experts that take it read its parts in place.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.builder import Builder
from vllm_mpk.ir.formats import FP8, FP8_BLOCKS, FP8_ROWS, Parts, WeightFormat
from vllm_mpk.ir.fp4 import MXFP4, NVFP4
from vllm_mpk.ir.graph import Weight
from vllm_mpk.ir.int4 import Int4, Machete
from vllm_mpk.ir.tiled import Encoded
from vllm_mpk.ir.values import Matrix, matrix
from vllm_mpk.ops.registry import rule

_FORMATS: dict[str, WeightFormat] = {}  # A traced call names its format by the repr.


@dataclass(frozen=True, eq=False)
class Quantized:
    """Views of an engine's live tensors, or our own copy. It must be made before a trace begins.

    4-bit codes come as [..., outputs, inputs / 2] bytes, with the earlier input in the low nibble.
    """

    name: str
    format: WeightFormat
    shape: tuple[int, ...]  # [outputs, inputs], or [experts, outputs, inputs]
    parts: Parts

    def __post_init__(self) -> None:
        _FORMATS[repr(self.format)] = self.format

    @property
    def values(self) -> torch.Tensor:
        return self.parts["weight"]

    @property
    def scales(self) -> torch.Tensor:
        return self.parts["scales"]

    @classmethod
    def recognize(
        cls,
        name: str,
        values: torch.Tensor,
        scales: torch.Tensor,
        block: tuple[int, ...] | None = None,
    ) -> Self:
        """Finds the format, or declines the tensors by name.

        Without a `block`, the scales must broadcast to one for each output.
        """
        if values.dtype != FP8:
            raise UnsupportedError(f"{name} is quantized to {values.dtype}, not to {FP8}")
        if scales.dtype != torch.float32:
            raise UnsupportedError(f"{name} has scales of {scales.dtype}, not of torch.float32")
        if values.dim() not in (2, 3) or values.stride(-1) != 1:
            raise UnsupportedError(
                f"{name} has shape {list(values.shape)} and strides {list(values.stride())}, "
                "which are not contiguous rows"
            )
        if block and tuple(block) != (FP8_BLOCKS.block_outputs, FP8_BLOCKS.block_inputs):
            size = " x ".join(map(str, block))
            raise UnsupportedError(f"{name} has scales for blocks of {size}, not of 128 x 128")
        format = FP8_BLOCKS if block else FP8_ROWS
        shape = (*values.shape[:-2], *format.scales_shape(*values.shape[-2:]))
        if not (scales.shape == shape or (not block and _broadcasts(scales, shape))):
            raise UnsupportedError(
                f"{name} has scales of shape {list(scales.shape)}, not {list(shape)}"
            )
        parts = {"weight": _plain_view(values), "scales": _plain_view(scales).expand(shape)}
        return cls(name, format, tuple(values.shape), parts)

    @classmethod
    def machete(
        cls,
        name: str,
        prepacked: torch.Tensor,
        scales: torch.Tensor,
        zeros: torch.Tensor | None = None,
    ) -> Self:
        """Views Machete's live tensors. The scales and zeros are [groups, outputs]."""
        sides = [_plain_view(x) for x in (scales, zeros) if x is not None]
        for x in sides:
            is_plain = x.dim() == 2 and x.is_contiguous() and x.is_floating_point()
            if not is_plain or (x.shape, x.dtype) != (scales.shape, scales.dtype):
                raise UnsupportedError(f"{name} has {_describe(x)} for Machete's scales or zeros")
            if not x.is_meta and x.data_ptr() % 16:
                raise UnsupportedError(f"{name} has scales or zeros that do not start on 16 bytes")
        groups, outputs = scales.shape
        inputs, rest = divmod(2 * prepacked.nbytes, outputs)
        is_dense = prepacked.is_contiguous() or prepacked.mT.is_contiguous()
        if not is_dense or rest or not Machete.takes((outputs, inputs), None):
            raise UnsupportedError(
                f"{name} has {_describe(prepacked)}, which is not Machete's for {outputs} outputs"
            )
        if groups > 1 and inputs not in (64 * groups, 128 * groups):
            raise UnsupportedError(f"{name} has {groups} groups of scales for {inputs} inputs")
        format = Machete.of(inputs // groups if groups > 1 else None, zeros is not None)
        codes = _plain_view(prepacked).as_strided([prepacked.numel()], [1]).view(torch.uint8)
        return cls(name, format, (outputs, inputs), format.view(codes, *sides))

    @classmethod
    def int4(
        cls,
        name: str,
        codes: torch.Tensor,
        scales: torch.Tensor,
        zeros: torch.Tensor | None,
        group: int,
    ) -> Self:
        """Copies W4A16. Scales and integer zero points are [..., outputs, groups]."""
        shape = _shape_of_codes(name, codes)
        if not Int4.takes(group) and group < shape[-1]:
            raise UnsupportedError(
                f"{name} has groups of {group} inputs, not of 32, 64, a multiple of 128 or a row"
            )
        sides = [_plain_view(x) for x in (scales, zeros) if x is not None]
        _require_scales(name, sides, shape, group)
        if scales.dtype not in (torch.bfloat16, torch.float16, torch.float32):
            raise UnsupportedError(f"{name} has scales of {scales.dtype}")
        format = Int4.of(group, zeros is not None, scales.dtype)
        columns = torch.arange(0, shape[-1], format.group, device=codes.device) // group

        def encode(codes: torch.Tensor, *sides: torch.Tensor) -> Encoded:
            return format.encode(codes, *(x[..., columns] for x in sides))

        values = format.fill(format.empty(shape, codes.device), encode, _plain_view(codes), *sides)
        return cls(name, format, shape, {"weight": values})

    @classmethod
    def mxfp4(cls, name: str, codes: torch.Tensor, scales: torch.Tensor) -> Self:
        """Copies MXFP4. The scales are e8m0, or their bytes, as [..., outputs, inputs / 32]."""
        shape = _shape_of_codes(name, codes)
        _require_scales(name, [scales], shape, MXFP4.group)
        sources = _plain_view(codes), _bytes_of(name, scales, torch.float8_e8m0fnu)
        values = MXFP4.fill(MXFP4.empty(shape, codes.device), MXFP4.encode, *sources)
        return cls(name, MXFP4, shape, {"weight": values})

    @classmethod
    def nvfp4(
        cls, name: str, codes: torch.Tensor, scales: torch.Tensor, global_scales: torch.Tensor
    ) -> Self:
        """Copies NVFP4. The scales are e4m3, or their bytes, as [..., outputs, inputs / 16].

        The global scales multiply those, and broadcast to [..., outputs, 1].
        """
        shape = _shape_of_codes(name, codes)
        _require_scales(name, [scales], shape, NVFP4.group)
        if not _broadcasts(global_scales, by_output := (*shape[:-1], 1)):
            raise UnsupportedError(f"{name} has {_describe(global_scales)} for its global scales")
        rows = _plain_view(global_scales).float().expand(by_output)
        sources = _plain_view(codes), _bytes_of(name, scales, FP8), rows
        values = NVFP4.fill(NVFP4.empty(shape, codes.device), NVFP4.encode, *sources)
        return cls(name, NVFP4, shape, {"weight": values})

    @classmethod
    def of(cls, name: str, weight: torch.Tensor, format: WeightFormat) -> Self:
        """Quantises a weight."""
        return cls(name, format, tuple(weight.shape), format.quantize(weight.detach()))

    def read(self, outputs: range, expert: int | None = None) -> torch.Tensor:
        """Returns these outputs in float32, of one expert or of all."""
        parts = self.parts if expert is None else {k: x[expert] for k, x in self.parts.items()}
        return self.format.read(parts, outputs, self.shape[-1])

    def dequantized(self, dtype: torch.dtype) -> torch.Tensor:
        parts = [self.parts[part] for part in self.format.parts]
        return _dequantize(parts, self.name, repr(self.format), self.shape, dtype)


def _describe(x: torch.Tensor) -> str:
    return f"{x.dtype} of shape {list(x.shape)} and strides {list(x.stride())}"


def _shape_of_codes(name: str, codes: torch.Tensor) -> tuple[int, ...]:
    if codes.dtype != torch.uint8 or codes.dim() not in (2, 3):
        raise UnsupportedError(f"{name} has {_describe(codes)}, not bytes with two codes each")
    return *codes.shape[:-1], 2 * codes.shape[-1]


def _require_scales(
    name: str, sides: list[torch.Tensor], shape: tuple[int, ...], group: int
) -> None:
    wanted = [*shape[:-1], -(-shape[-1] // group)]
    for x in sides:
        if list(x.shape) != wanted:
            raise UnsupportedError(
                f"{name} has scales or zero points of shape {list(x.shape)}, not {wanted}"
            )


def _bytes_of(name: str, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if scales.dtype not in (dtype, torch.uint8):
        raise UnsupportedError(f"{name} has scales of {scales.dtype}, not of {dtype}")
    return _plain_view(scales).view(torch.uint8)


def _broadcasts(x: torch.Tensor, shape: tuple[int, ...]) -> bool:
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    return x.dim() <= len(shape) and all(size in (1, wanted) for size, wanted in pairs)


def _plain_view(x: torch.Tensor) -> torch.Tensor:
    """Engines subclass their parameters, and a trace must not run those classes' code."""
    return x.detach().as_subclass(torch.Tensor)


@torch.library.custom_op("vllm_mpk::dequantize", mutates_args=())
def _dequantize(
    parts: list[torch.Tensor], name: str, format: str, shape: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    by_name = dict(zip(_FORMATS[format].parts, parts, strict=True))
    return _FORMATS[format].read(by_name, range(shape[-2]), shape[-1]).to(dtype).contiguous()


@_dequantize.register_fake
def _shape_only(
    parts: list[torch.Tensor], name: str, format: str, shape: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    return parts[0].new_empty(shape, dtype=dtype)


@rule("vllm_mpk.dequantize")
def _with_format(
    builder: Builder, parts: Any, name: str, key: str, shape: Sequence[int], dtype: torch.dtype
) -> Matrix:
    format = _FORMATS[key]
    if not format.suits(dtype):
        raise UnsupportedError(f"{name} is stored as {format.name}, which does not suit {dtype}")
    weight = Weight(f"{name}:{format.name}", 0, shape[0], format)
    for part, value in zip(format.parts, parts, strict=True):
        tensor = builder.weights[matrix(value, transposed=False).name]
        if builder.weights.setdefault(weight.part_name(part), tensor) is not tensor:
            raise UnsupportedError(f"two quantized weights are named {name}")
    builder.shapes[weight.name] = tuple(shape)
    return Matrix(weight)
