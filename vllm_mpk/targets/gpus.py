"""What the compiler needs to know of a card, whether or not one is here."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

STREAMED_SHARE = 3.23 / 3.352  # An H100 was measured to stream this share of its peak rate.


class Gpu(NamedTuple):
    name: str  # It is spelled as the driver gives it.
    capability: tuple[int, int]
    sms: int
    peak_bytes_per_second: float
    memory_bytes: int

    @staticmethod
    def of(properties: Any) -> "Gpu":
        """Takes torch's device properties."""
        peak = 2e3 * properties.memory_clock_rate * properties.memory_bus_width / 8
        capability = properties.major, properties.minor
        sms = properties.multi_processor_count
        return Gpu(properties.name, capability, sms, peak, properties.total_memory)

    @staticmethod
    def at(device: Any) -> "Gpu | None":
        """Describes one of torch's devices, unless it is no GPU."""
        import torch

        return Gpu.of(torch.cuda.get_device_properties(device)) if device.type == "cuda" else None

    def floor_ms(self, bytes_read: int) -> float:
        return 1e3 * bytes_read / (STREAMED_SHARE * self.peak_bytes_per_second)


KNOWN = {  # The figures are from NVIDIA's data sheets. A driver offers a little less memory.
    "h100": Gpu("NVIDIA H100 80GB HBM3", (9, 0), 132, 3.352e12, 80 << 30),
    "h100-pcie": Gpu("NVIDIA H100 PCIe", (9, 0), 114, 2.0e12, 80 << 30),
    "h100-nvl": Gpu("NVIDIA H100 NVL", (9, 0), 132, 3.9e12, 94 << 30),
    "h200": Gpu("NVIDIA H200", (9, 0), 132, 4.8e12, 141 << 30),
    "a100": Gpu("NVIDIA A100-SXM4-80GB", (8, 0), 108, 2.039e12, 80 << 30),
    "l40s": Gpu("NVIDIA L40S", (8, 9), 142, 0.864e12, 48 << 30),
    "b200": Gpu("NVIDIA B200", (10, 0), 148, 8.0e12, 180 << 30),
}


def find_gpu() -> Gpu | None:
    """Finds the first visible GPU in another process, so this one can still hide it from vLLM."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_first_gpu).result()


def _first_gpu() -> Gpu | None:
    import torch

    return Gpu.of(torch.cuda.get_device_properties(0)) if torch.cuda.is_available() else None
