"""Encodes the tensor maps by which TMA reads boxes of a matrix. See csrc/ptx/wgmma.cuh."""

import ctypes
from typing import NamedTuple

import torch
from cuda.bindings import driver

from vllm_mpk import _C
from vllm_mpk.runtime.driver import checked

BOX_ROW_BYTES = 128
# Fetching 256 bytes at a time, as GEMM libraries do, costs an H200 7% of its bandwidth here.
L2_PROMOTION = driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B


class Layout(NamedTuple):
    """The axes are listed from the innermost, which counts bytes and has no stride."""

    sizes: list[int]
    strides: list[int]
    box: list[int]

    @staticmethod
    def of(matrix: torch.Tensor, box_rows: int) -> "Layout":
        """The matrix is [rows, columns], or [experts, runs, rows in a run, columns]."""
        columns, *outer = reversed(matrix.shape)
        strides = [stride * matrix.itemsize for stride in matrix.stride()[-2::-1]]
        rows = [box_rows] if len(outer) == 1 else [outer[0], box_rows // outer[0], 1]
        return Layout([columns * matrix.itemsize, *outer], strides, [BOX_ROW_BYTES, *rows])


def encode_tensor_map(matrix: torch.Tensor, box_rows: int) -> bytes:
    """The matrix has contiguous rows that start on 16 bytes."""
    sizes, strides, box = Layout.of(matrix, box_rows)
    with torch.cuda.device(matrix.device):
        encoded = checked(
            driver.cuTensorMapEncodeTiled(
                driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
                len(sizes),
                matrix.data_ptr(),
                list(map(driver.cuuint64_t, sizes)),
                list(map(driver.cuuint64_t, strides)),
                list(map(driver.cuuint32_t, box)),
                [driver.cuuint32_t(1)] * len(sizes),
                driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
                L2_PROMOTION,
                driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        )
    return ctypes.string_at(encoded.getPtr(), _C.TENSOR_MAP_BYTES)
