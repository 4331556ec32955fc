"""A loaded kernel that takes one struct and fills the GPU."""

from typing import Any

import numpy as np
import torch
from cuda.bindings import driver
from numpy.typing import NDArray

from vllm_mpk import _C
from vllm_mpk.errors import UnsupportedError


def checked(result: tuple[Any, ...]) -> Any:
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"CUDA driver error {result[0].name}")
    return result[-1]


class Kernel:
    def __init__(self, cubin: bytes, entry: str, argument: NDArray[Any], device: torch.device):
        """Each launch passes `argument` as it is by then."""
        torch.cuda.synchronize(device)  # the module needs torch's context to exist
        with torch.cuda.device(device):
            module = checked(driver.cuModuleLoadData(cubin))
        self._function = checked(driver.cuModuleGetFunction(module, entry.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(self._function, limit, _C.SHARED_BYTES))
        self._device, self._argument = device, argument
        self._pointers = np.array([argument.ctypes.data], np.uint64)

    def launch(self, blocks: int, threads: int) -> None:
        """On torch's current stream. It is cooperative, so the driver first checks that all blocks
        fit the SMs that this process may use."""
        stream = torch.cuda.current_stream(self._device).cuda_stream
        shape = (blocks, 1, 1, threads, 1, 1)
        result = driver.cuLaunchCooperativeKernel(
            self._function, *shape, _C.SHARED_BYTES, stream, self._pointers.ctypes.data
        )
        if result[0] == driver.CUresult.CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE:
            raise UnsupportedError(f"{blocks} blocks cannot all be resident on this process's SMs")
        checked(result)
