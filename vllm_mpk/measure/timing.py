"""This module times launches, and measures the memory bandwidth that sets a step's floor."""

import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from vllm_mpk.runtime.build import SOURCES, compile_kernel
from vllm_mpk.runtime.driver import Kernel
from vllm_mpk.targets import target_for
from vllm_mpk.targets.gpus import Gpu


def median_ms(launch: Callable[[], Any], repeats: int = 50) -> float:
    """Launches are queued back to back, so the time does not include the host's."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for _ in range(5):
        launch()
    for event in events:
        launch()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))


def bandwidth_bytes_per_ms() -> float:
    """Time a kernel that does nothing but read a buffer which is far larger than L2."""
    memory = torch.randn(2**31, device="cuda")
    gpu = Gpu.of(torch.cuda.get_device_properties(memory.device))
    target = target_for(gpu.name, gpu.capability)
    cubin, _ = compile_kernel((SOURCES / "stream.cu").read_text(), target)
    span = np.array([memory.data_ptr(), memory.nbytes], np.uint64)
    kernel = Kernel(cubin, "stream", span, memory.device, target.shared_bytes)
    return memory.nbytes / median_ms(lambda: kernel.launch(gpu.sms, 1))
