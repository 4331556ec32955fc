"""Memory that the other ranks of a node can map: by CUDA IPC, or as a file without a name."""

import os
import uuid
import weakref
from typing import NamedTuple

import torch
from cuda.bindings import driver

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.runtime.driver import checked

_MODULE = uuid.uuid4()  # containers may repeat a process id, and a fork repeats this


class DeviceHandle(NamedTuple):
    process: tuple[uuid.UUID, int]
    address: int
    ipc: bytes


class DeviceMemory:
    """torch's allocator may give memory that CUDA IPC cannot export, so the driver is asked."""

    def __init__(self, size: int, device: torch.device) -> None:
        torch.cuda.synchronize(device)  # it needs torch's context to exist
        with torch.cuda.device(device):
            address = int(checked(driver.cuMemAlloc(size)))
        weakref.finalize(self, driver.cuMemFree, address).atexit = False
        ipc = checked(driver.cuIpcGetMemHandle(address)).reserved
        self.handle = DeviceHandle((_MODULE, os.getpid()), address, bytes(ipc))
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }

    def tensor(self) -> torch.Tensor:
        return torch.as_tensor(self)  # which keeps this alive

    def open(self, peer: DeviceHandle) -> int:
        """The address of a peer's memory, for as long as this lives."""
        if peer.process == self.handle.process:
            return peer.address
        handle = driver.CUipcMemHandle()
        handle.reserved = peer.ipc
        flag = driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
        result, address = driver.cuIpcOpenMemHandle(handle, flag)
        if result != driver.CUresult.CUDA_SUCCESS:
            raise UnsupportedError(f"the GPUs have no peer access: CUDA IPC gave {result.name}")
        weakref.finalize(self, driver.cuIpcCloseMemHandle, address).atexit = False
        return int(address)


class HostMemory:
    def __init__(self, size: int) -> None:
        descriptor = os.memfd_create("vllm-mpk")
        weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, size)
        self.handle = f"/proc/{os.getpid()}/fd/{descriptor}", size

    def tensor(self) -> torch.Tensor:
        return self.open(self.handle)

    def open(self, peer: tuple[str, int]) -> torch.Tensor:
        path, size = peer
        return torch.from_file(path, shared=True, size=size, dtype=torch.uint8)
