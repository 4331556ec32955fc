"""Specialises the megakernel to a program's bodies, and compiles it with NVRTC into a cache."""

import hashlib
import io
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from cuda import core
from cuda.bindings import nvrtc

from vllm_mpk.compiler.program import Variant
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.runtime.cache import cache_folder, write_atomically

SOURCES = Path(__file__).parents[1] / "csrc"
ENTRY = "megakernel"

_ENTRY_POINT = """
extern "C" __global__ void __launch_bounds__(mpk::kBlockThreads, 1)
{entry}(const __grid_constant__ mpk::Launch launch) {{
  mpk::run_megakernel<{bodies}>(launch);
}}
"""


class LocalMemoryError(RuntimeError):
    """So little L1 is left beside the ring that local memory would stall every task."""


def kernel_source(variants: Sequence[Variant], tuning: Tuning, traced: bool = False) -> str:
    """Only constants are generated: the runtime's, a struct for each variant, and their list."""
    names = [type(variant.body).__name__ for variant in variants]
    lines = ["#define MPK_TRACE"] * traced + [
        f"#define MPK_RING_STAGES {tuning.ring_stages}",
        f"#define MPK_POLL_PAUSE_NS {tuning.poll_pause_ns}",
        '#include "runtime/megakernel.cuh"',
    ]
    lines += sorted({f'#include "tasks/{name.lower()}.cuh"' for name in names})
    for index, (body, present) in enumerate(variants):
        constants = {
            f"k{field.title().replace('_', '')}": _literal(value)
            for field, value in asdict(body).items()
        }
        for slot, operand in enumerate(body.operands):
            constants[operand] = str(slot) if operand in present else "mpk::kAbsent"
        lines.append(f"struct Op{index} {{")
        lines += [f"  static constexpr auto {name} = {value};" for name, value in constants.items()]
        lines.append("};")
    bodies = ", ".join(f"mpk::{name}<Op{index}>" for index, name in enumerate(names))
    return "\n".join(lines) + _ENTRY_POINT.format(entry=ENTRY, bodies=bodies)


def _literal(value: float) -> str:
    return f"{value}f" if isinstance(value, float) else str(int(value))


def compile_kernel(source: str) -> tuple[bytes, str]:
    """The sm_90 cubin and the compiler's resource report. No GPU is needed."""
    options = core.ProgramOptions(
        arch="sm_90a",
        std="c++17",
        include_path=str(SOURCES),
        device_as_default_execution_space=True,
        ptxas_options="-v",
        no_cache=True,  # the driver's cache would swallow the report
    )
    log = io.StringIO()
    cubin = core.Program(source, "c++", options).compile("cubin", logs=log)
    report = log.getvalue()
    if set(re.findall(r"(\d+) bytes (?:stack frame|spill)", report)) != {"0"}:
        raise LocalMemoryError(f"the megakernel uses local memory:\n{report}")
    return bytes(cubin.code), report


def build(variants: Sequence[Variant], tuning: Tuning, traced: bool = False) -> bytes:
    """The cubin, from the cache if this source, these headers and this NVRTC made it before."""
    source = kernel_source(variants, tuning, traced)
    digest = hashlib.sha256(f"{nvrtc.nvrtcVersion()[1:]}{source}".encode())
    for path in [Path(__file__), SOURCES / "program.h", *sorted(SOURCES.rglob("*.cuh"))]:
        digest.update(path.read_bytes())
    cached = cache_folder() / f"{digest.hexdigest()[:32]}.cubin"
    if cached.exists():
        return cached.read_bytes()
    cubin, _ = compile_kernel(source)
    write_atomically(cached, cubin)
    return cubin
