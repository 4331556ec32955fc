"""Loads, launches and unloads a kernel that takes one struct and fills the GPU.

This calls the driver's module API itself. cuda-core can load a cubin too, but none of its releases
up to 1.3 ever unloads one.
"""

import weakref
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from cuda.bindings import driver
from numpy.typing import NDArray

from vllm_mpk.errors import UnsupportedError

_unused: deque[tuple[Any, Any]] = deque()  # These contexts and modules are waiting to be unloaded.


def checked(result: tuple[Any, ...]) -> Any:
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"CUDA driver error {result[0].name}")
    return result[-1]


class Kernel:
    """Its module stays on the GPU for as long as this object lives."""

    def __init__(
        self,
        cubin: bytes,
        entry: str,
        argument: NDArray[Any],
        device: torch.device,
        shared_bytes: int,
    ) -> None:
        """Each launch passes `argument` as it is by then."""
        torch.cuda.synchronize(device)  # The module needs torch's context to exist.
        with torch.cuda.device(device):
            module = checked(driver.cuModuleLoadData(cubin))
            context = checked(driver.cuCtxGetCurrent())
        weakref.finalize(self, _unload, context, module).atexit = False
        self._function = checked(driver.cuModuleGetFunction(module, entry.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(self._function, limit, shared_bytes))
        self._device, self._argument, self._shared_bytes = device, argument, shared_bytes
        self._pointers = np.array([argument.ctypes.data], np.uint64)

    def launch(self, blocks: int, threads: int) -> None:
        """Launches on torch's current stream.

        The launch is cooperative, so the driver first checks that all blocks fit the SMs that this
        process may use.
        """
        stream = torch.cuda.current_stream(self._device).cuda_stream
        shape = (blocks, 1, 1, threads, 1, 1)
        result = driver.cuLaunchCooperativeKernel(
            self._function, *shape, self._shared_bytes, stream, self._pointers.ctypes.data
        )
        if result[0] == driver.CUresult.CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE:
            raise UnsupportedError(
                f"{blocks} blocks cannot all be resident on this process's SMs, as when MPS or a "
                "green context holds some back"
            )
        checked(result)


def _unload(context: Any, module: Any) -> None:
    """Unloads a module once its launches have finished. The collector may call this at any time.

    Waiting would spoil a CUDA graph that is being captured, so the module then stays until the next
    call. Errors are ignored, since after a trap every call fails.
    """
    _unused.append((context, module))
    with suppress(RuntimeError, IndexError):  # Another thread may take the last module.
        while _unused and not torch.cuda.is_current_stream_capturing():
            context, module = _unused.pop()
            checked(driver.cuCtxPushCurrent(context))
            driver.cuCtxSynchronize()
            driver.cuModuleUnload(module)
            driver.cuCtxPopCurrent()
