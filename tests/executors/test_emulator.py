"""The emulator shows each kind of fault that it is meant to, in kernels made to have them."""

import pytest
import torch
from emulator import EmulatedExecutor, EmulatedKernel, EmulatorError
from models import make_model

from vllm_mpk.compiler import compile_program
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.runtime.build import kernel_source

pytestmark = [pytest.mark.slow, pytest.mark.cpu]

# Two warps run one of the cases. `data` is in global memory, and starts as 0, 1, 2 and so on.
KERNEL = """
namespace mpk {{
extern "C" void run_case(const Launch& launch) {{
  extern __shared__ Shared shared_memory[];
  u32* stage = reinterpret_cast<u32*>(shared_memory[0].stages);
  u32* data = launch.counters;
  ptx::Barrier& full = shared_memory[0].rows_ready;
  const u32 thread = threadIdx.x;
  if (thread == 0) full.init(1);
  __syncthreads();
  const auto wait = [&] {{ await_barrier<kRingWait>(launch, full, 0); }};
  const auto load = [&](u32* from, u32 bytes) {{
    if (thread == 0) ptx::tma_load(stage, from, bytes, full), full.arrive_expect_tx(bytes);
  }};
  switch (launch.step.rows) {{ {cases} }}
}}
}}
"""
GATHER = "ptx::cp_async<4>(stage + thread, data + 63 - thread); full.track_cp_async();"
GATHER += "__syncthreads(); if (thread == 0) full.arrive();"
# Each reverses `data`, unless the middle part is left out.
RACES = {
    "TMA": ("load(data, 256);", "wait();", "u32 x = stage[63 - thread]; wait(); data[thread] = x;"),
    "cp.async": (GATHER, "wait();", "u32 x = stage[thread]; wait(); data[thread] = x;"),
    "lanes": (
        "stage[thread] = 63 - (thread ^ 1);",
        "__syncwarp();",
        "data[thread] = stage[thread ^ 1];",
    ),
    "warps": ("stage[thread] = thread;", "__syncthreads();", "data[thread] = stage[63 - thread];"),
}
FAULTS = {
    "load(data + 1, 16);": "misaligned",
    "load(data, 24);": "not a multiple of 16",
    "load(data, 16);": "exited during a copy",
    "ptx::cp_async<4>(data, data);": "outside shared memory",
    "shared_memory[0].full_barriers[0].arrive();": "not initialised",
    "if (thread != 5) __syncwarp();": "diverged",
    "if (thread % 2) __syncwarp();\nelse __syncwarp();": "diverged",
    "ptx::store(data + (1ull << 50), 1u);": r"fault\nSM 0 warp \d:\n +kernel.cu:\d+",
    "while (*static_cast<volatile u32*>(data) == 0);": "never lets another warp run",
    "wait();": r"deadlocked\nSM 0 warp 0,1:\n +runtime/wait.cuh:\d+",
    "await_event(launch, 0, 1, kNone);": "deadlocked\n.*SM 0 waited for event 0",
    "give_up<kRingWait>(launch.faults);": "trapped\n.*SM 0 waited for its ring",
    # Another SM gave up on a peer first, but its trap has not stopped this one.
    "launch.faults[kPeerWait] = {kPeerWait, 7, kNone, 1}; give_up<kEventWait>(launch.faults);": (
        "trapped\n.*SM 7 waited for rank 1 to start"
    ),
}
CASES = [*FAULTS, *("".join(parts[::step]) for parts in RACES.values() for step in (1, 2))]


@pytest.fixture(scope="module")
def run():
    graph = trace_causal_lm(make_model(dtype=torch.bfloat16, num_hidden_layers=1))
    executor = EmulatedExecutor(compile_program(graph, 1, False, Tuning()))
    cases = "".join(f"\ncase {i}: {{ {code} }} break;" for i, code in enumerate(CASES))
    source = kernel_source(executor.program, 8) + KERNEL.format(cases=cases)
    kernel = EmulatedKernel(source, "mpk::run_case", executor)

    def run_case(code):
        data = torch.arange(64, dtype=torch.int32)
        executor.memory["faults"].zero_()
        executor._launch["counters"] = data.data_ptr()
        executor._launch["step"]["rows"] = CASES.index(code)
        kernel.launch(1, 64)
        return data.tolist()

    return run_case


@pytest.mark.parametrize("parts", RACES.values(), ids=RACES)
def test_a_missing_wait_gives_wrong_data(run, parts):
    before, wait, after = parts
    expected = list(reversed(range(64)))
    assert all(run(before + wait + after) == expected for _ in range(20))
    assert sum(run(before + after) != expected for _ in range(20)) >= 10


@pytest.mark.parametrize(("code", "cause"), FAULTS.items(), ids=range(len(FAULTS)))
def test_a_fault_is_an_error_that_names_its_cause(run, code, cause):
    with pytest.raises(EmulatorError, match=cause):
        run(code)
