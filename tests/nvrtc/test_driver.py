"""A kernel's module leaves the GPU when its `Kernel` is dropped."""

import numpy as np
import pytest
import torch

from vllm_mpk.runtime.build import compile_kernel
from vllm_mpk.runtime.driver import Kernel

GIB = 1 << 30
# The module holds a gibibyte. The kernel is slow, so that it is still running when it is dropped.
SOURCE = f"""
__device__ int ballast[{GIB // 4}];
extern "C" __global__ void count(int* launches) {{
  for (int i = 0; i < 100; ++i) __nanosleep(10000);
  *launches += ++ballast[*launches];
}}
"""


def load(cubin, launches):
    return Kernel(cubin, "count", np.array([launches.data_ptr()], np.uint64), launches.device, 0)


def test_the_kernel_with_ballast_compiles():
    assert f"{GIB} bytes gmem" in compile_kernel(SOURCE)[1]


@pytest.mark.gpu
def test_more_modules_than_fit_the_gpu_can_be_loaded_one_after_another():
    cubin, launches = compile_kernel(SOURCE)[0], torch.zeros(1, dtype=torch.int32, device="cuda")
    modules = torch.cuda.mem_get_info()[1] // GIB + 1
    for _ in range(modules):
        load(cubin, launches).launch(1, 1)
    assert launches.item() == modules


@pytest.mark.gpu
def test_dropping_a_kernel_does_not_spoil_a_capture():
    launches = torch.zeros(1, dtype=torch.int32, device="cuda")
    cubin, graph = compile_kernel(SOURCE)[0], torch.cuda.CUDAGraph()
    kernel = load(cubin, launches)
    with torch.cuda.graph(graph):
        del kernel
        launches += 1
    graph.replay()
    load(cubin, launches)  # Dropping this one unloads the other too.
    assert launches.item() == 1
