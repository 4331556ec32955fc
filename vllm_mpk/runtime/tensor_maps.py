"""Encodes the tensor maps by which TMA reads boxes of a matrix. See csrc/ptx/wgmma.cuh."""

import ctypes

import torch
from cuda.bindings import driver

from vllm_mpk import _C
from vllm_mpk.runtime.driver import checked

BOX_ROW_BYTES = 128
L2_PROMOTION = driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B


def encode_tensor_map(matrix: torch.Tensor, box_rows: int) -> bytes:
    """The map counts columns in bytes. The matrix has contiguous rows that start on 16 bytes."""
    rows, columns = matrix.shape
    with torch.cuda.device(matrix.device):
        encoded = checked(
            driver.cuTensorMapEncodeTiled(
                driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
                2,
                matrix.data_ptr(),
                [driver.cuuint64_t(columns * matrix.itemsize), driver.cuuint64_t(rows)],
                [driver.cuuint64_t(matrix.stride(0) * matrix.itemsize)],
                [driver.cuuint32_t(BOX_ROW_BYTES), driver.cuuint32_t(box_rows)],
                [driver.cuuint32_t(1), driver.cuuint32_t(1)],
                driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
                L2_PROMOTION,
                driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        )
    return ctypes.string_at(encoded.getPtr(), _C.TENSOR_MAP_BYTES)
