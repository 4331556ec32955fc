"""Memory that the other ranks of a node can map: by CUDA IPC, or as a file without a name."""

import os
import uuid
import weakref
from typing import NamedTuple

import torch
from cuda.bindings import driver

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.runtime.driver import checked

_MODULE = uuid.uuid4()  # Containers may repeat a process id, and a fork repeats this.


class DeviceHandle(NamedTuple):
    process: tuple[uuid.UUID, int]
    gpu: str  # This is its UUID, since each process may number the GPUs differently.
    address: int
    ipc: bytes


class DeviceMemory:
    """It comes from the driver, since CUDA IPC cannot export all that torch's allocator gives."""

    def __init__(self, size: int, device: torch.device) -> None:
        torch.cuda.synchronize(device)  # The allocation needs torch's context to exist.
        with torch.cuda.device(device):
            address = int(checked(driver.cuMemAlloc(size)))
        weakref.finalize(self, driver.cuMemFree, address).atexit = False
        ipc = checked(driver.cuIpcGetMemHandle(address)).reserved
        gpu = str(torch.cuda.get_device_properties(device).uuid)
        self.handle = DeviceHandle((_MODULE, os.getpid()), gpu, address, bytes(ipc))
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }

    def tensor(self) -> torch.Tensor:
        return torch.as_tensor(self)  # The tensor keeps this object alive.

    def open(self, peer: DeviceHandle) -> int:
        """Returns the address of a peer's memory, which stays mapped as long as this lives."""
        require_native_atomics(self.handle.gpu, peer.gpu)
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


def require_native_atomics(own_gpu: str, peer_gpu: str) -> None:
    """Without them, CUDA does not promise that system-scope accesses to a peer are atomic."""
    if own_gpu == peer_gpu:
        return
    visible = _visible_gpus()
    if peer_gpu not in visible:
        raise UnsupportedError(
            f"peer access to GPU-{peer_gpu} cannot be checked: it is not visible"
        )
    own, peer = visible.index(own_gpu), visible.index(peer_gpu)
    attribute = driver.CUdevice_P2PAttribute.CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED
    if not checked(driver.cuDeviceGetP2PAttribute(attribute, own, peer)):
        raise UnsupportedError(
            f"the link from GPU {own} to GPU {peer} has no native atomics "
            "(cudaDevP2PAttrNativeAtomicSupported), which usually means that it is not NVLink"
        )


def _visible_gpus() -> list[str]:
    return [str(torch.cuda.get_device_properties(i).uuid) for i in range(torch.cuda.device_count())]


class HostMemory:
    """The reference executor's ranks share this in place of device memory."""

    def __init__(self, size: int) -> None:
        descriptor = os.memfd_create("vllm-mpk")
        weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, size)
        self.handle = f"/proc/{os.getpid()}/fd/{descriptor}", size

    def tensor(self) -> torch.Tensor:
        return self.open(self.handle)

    def open(self, peer: tuple[str, int]) -> torch.Tensor:
        path, size = peer
        try:
            return torch.from_file(path, shared=True, size=size, dtype=torch.uint8)
        except RuntimeError as error:
            raise UnsupportedError(f"the ranks cannot share memory: {error}") from error
