"""What the compiler needs to know of a card, whether or not one is here."""

import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from logging import Logger
from typing import Any, NamedTuple

from vllm_mpk.errors import UnsupportedError

PRETEND = "MPK_PRETEND_GPU"  # It names the known card whose code Hopper or the emulator runs.
STREAMED_SHARE = 3.23 / 3.352  # An H100 was measured to stream this share of its peak rate.


class Gpu(NamedTuple):
    name: str  # It is spelled as the driver gives it.
    capability: tuple[int, int]
    sms: int
    peak_bytes_per_second: float
    memory_bytes: int
    is_pretended: bool = False  # It is a Hopper GPU that runs the code for this capability.

    @staticmethod
    def of(properties: Any) -> "Gpu":
        """Takes torch's device properties."""
        peak = 2e3 * properties.memory_clock_rate * properties.memory_bus_width / 8
        capability = properties.major, properties.minor
        sms = properties.multi_processor_count
        gpu = Gpu(properties.name, capability, sms, peak, properties.total_memory)
        return gpu.pretending(card) if (card := pretended_gpu()) else gpu

    @staticmethod
    def at(device: Any) -> "Gpu | None":
        """Describes one of torch's devices, unless it is no GPU."""
        import torch

        return Gpu.of(torch.cuda.get_device_properties(device)) if device.type == "cuda" else None

    def pretending(self, card: "Gpu") -> "Gpu":
        """The result has a name of its own, so it shares no tuning or timing with either GPU."""
        if self.capability != (9, 0):
            raise UnsupportedError(f"{PRETEND} needs an sm_90 GPU, which the {self.name} is not")
        name, sms = f"{self.name} as {card.name}", min(self.sms, card.sms)
        return self._replace(name=name, capability=card.capability, sms=sms, is_pretended=True)

    @property
    def is_tested(self) -> bool:
        """The megakernel has run on such a card. docs/gpus.md lists the same ones."""
        return self.name in (KNOWN["h100"].name, KNOWN["h200"].name)

    def floor_ms(self, bytes_read: int) -> float:
        return 1e3 * bytes_read / (STREAMED_SHARE * self.peak_bytes_per_second)


# These are the cards' nominal figures, and a driver offers about 1% less memory. On the A10, the L4
# and the L40S, ECC takes a sixteenth of it, which is left out here.
KNOWN = {
    "h100": Gpu("NVIDIA H100 80GB HBM3", (9, 0), 132, 3.352e12, 80 << 30),
    "h100-pcie": Gpu("NVIDIA H100 PCIe", (9, 0), 114, 2.0e12, 80 << 30),
    "h100-nvl": Gpu("NVIDIA H100 NVL", (9, 0), 132, 3.9e12, 94 << 30),
    "h200": Gpu("NVIDIA H200", (9, 0), 132, 4.8e12, 141 << 30),
    "a100": Gpu("NVIDIA A100-SXM4-80GB", (8, 0), 108, 2.039e12, 80 << 30),
    "a100-40gb": Gpu("NVIDIA A100-SXM4-40GB", (8, 0), 108, 1.555e12, 40 << 30),
    "a10": Gpu("NVIDIA A10", (8, 6), 72, 0.6e12, 45 << 29),
    "l4": Gpu("NVIDIA L4", (8, 9), 58, 0.3e12, 45 << 29),
    "l40s": Gpu("NVIDIA L40S", (8, 9), 142, 0.864e12, 45 << 30),
    "rtx-4090": Gpu("NVIDIA GeForce RTX 4090", (8, 9), 128, 1.008e12, 24 << 30),
    "b200": Gpu("NVIDIA B200", (10, 0), 148, 7.7e12, 180 << 30),
    "b300": Gpu("NVIDIA B300 SXM6 AC", (10, 3), 148, 7.7e12, 270 << 30),
    "rtx-5090": Gpu("NVIDIA GeForce RTX 5090", (12, 0), 170, 1.792e12, 32 << 30),
    "rtx-pro-6000": Gpu(
        "NVIDIA RTX PRO 6000 Blackwell Workstation Edition", (12, 0), 188, 1.792e12, 96 << 30
    ),
}


@functools.cache
def warn_once_if_untested(gpu: Gpu | None, logger: Logger) -> None:
    if gpu and not gpu.is_tested:
        logger.warning(
            "The megakernel is untested on the %s. `vllm-mpk selftest` tries it, and prints "
            "a report that its maintainers would like to see.",
            gpu.name,
        )


def pretended_gpu() -> Gpu | None:
    if not (name := os.environ.get(PRETEND)):
        return None
    if name.lower() not in KNOWN:
        raise ValueError(f"{PRETEND} is {name!r}, not one of {', '.join(KNOWN)}")
    return KNOWN[name.lower()]


def find_gpu() -> Gpu | None:
    """Finds the first visible GPU in another process, so this one can still hide it from vLLM."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_first_gpu).result()


def _first_gpu() -> Gpu | None:
    import torch

    return Gpu.of(torch.cuda.get_device_properties(0)) if torch.cuda.is_available() else None
