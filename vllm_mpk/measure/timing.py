"""This module times launches, and measures the memory bandwidth that sets a step's floor."""

import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from vllm_mpk.runtime.build import SOURCES, compile_kernel
from vllm_mpk.runtime.driver import Kernel
from vllm_mpk.targets import target_for
from vllm_mpk.targets.target import Target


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


def stream_source(target: Target) -> str:
    macros = "".join(f"#define {name} {value}\n" for name, value in target.defines().items())
    return macros + (SOURCES / "stream.cu").read_text()


def bandwidth_bytes_per_ms(size: int = 8 << 30) -> float:
    """Time a kernel that does nothing but read a buffer which is far larger than L2.

    The floor belongs to the real GPU, whichever card that pretends to be.
    """
    memory = torch.randn(size // 4, device="cuda")
    gpu = torch.cuda.get_device_properties(memory.device)
    target = target_for(gpu.name, (gpu.major, gpu.minor))
    cubin, _ = compile_kernel(stream_source(target), target)
    span = np.array([memory.data_ptr(), memory.nbytes], np.uint64)
    kernel = Kernel(cubin, "stream", span, memory.device, target.shared_bytes)
    threads = 1 if target.has_tma else 1024
    return memory.nbytes / median_ms(lambda: kernel.launch(gpu.multi_processor_count, threads))
