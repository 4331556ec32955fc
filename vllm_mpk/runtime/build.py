"""Specialises the megakernel to a program's bodies, and compiles it with NVRTC into a cache."""

import hashlib
import logging
import re
import subprocess
import sys
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from cuda.bindings import nvrtc

from vllm_mpk import _C
from vllm_mpk.compiler.program import Program
from vllm_mpk.compiler.sections import Variant
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.runtime.cache import cache_folder, read_sealed, write_sealed
from vllm_mpk.targets import SM90
from vllm_mpk.targets.target import STAGE_BYTES, Target

SOURCES = Path(__file__).parents[1] / "csrc"
NVRTC_PROCESS = Path(__file__).with_name("nvrtc_process.py")
ENTRY = "megakernel"
ROW_LIMITS = (8, 16, _C.MAX_ROWS)  # Each has a kernel, as code for more rows slows fewer down.

_ENTRY_POINT = """
extern "C" __global__ void __launch_bounds__(mpk::kBlockThreads, 1)
{entry}(const __grid_constant__ mpk::Launch launch) {{
  mpk::run_megakernel<{bodies}>(launch);
}}
"""


logger = logging.getLogger(__name__)


class Cubin(NamedTuple):
    code: bytes
    was_cached: bool


class KernelKind(NamedTuple):
    row_limit: int
    adjusts: bool = False  # That code would disturb the rest, so only launches that need it get it.


class LocalMemoryError(UnsupportedError):
    """So little L1 is left beside the ring that local memory would stall every task."""


def row_limits(program: Program) -> tuple[int, ...]:
    """Leaves out the kernels that no step of the program can reach. A wide program has one."""
    if program.is_wide:
        return (program.count("rows"),)
    limits = ROW_LIMITS[: 1 + bisect_left(ROW_LIMITS, program.max_rows)]
    return limits[-1:] if program.prefills else limits  # Few prompts would fit a smaller one.


def kernel_kinds(program: Program) -> list[KernelKind]:
    may_adjust = any(x.operands.intersection(x.body.for_adjustments) for x in program.variants)
    choices = (False, True) if may_adjust else (False,)
    return [KernelKind(rows, adjusts) for adjusts in choices for rows in row_limits(program)]


def kernel_source(
    program: Program, row_limit: int, traced: bool = False, adjusts: bool = False
) -> str:
    """Generates the runtime's macros, a struct of constants for each body, and their list."""
    variants, tuning = program.variants, program.tuning
    stage_bytes = max(STAGE_BYTES, *(variant.body.stage_bytes() for variant in variants))
    has_few_rows = row_limit == ROW_LIMITS[0] and program.max_queries == 1
    spares_scratch = has_few_rows and all(x.body.fits_small_scratch() for x in variants)
    # Longer stages leave room for fewer.
    most_stages = program.target.max_ring_stages(stage_bytes, spares_scratch)
    ring_stages = min(tuning.ring_stages, most_stages)
    defines = {
        **program.target.defines(stage_bytes, spares_scratch),
        "MPK_FLOAT16": int(program.dtype == torch.float16),
        "MPK_RANKS": program.rank.count,
        "MPK_ROW_LIMIT": row_limit,
        "MPK_MAX_QUERIES": program.max_queries,
        "MPK_DRAFTS": program.drafts,
        "MPK_OPERAND_SLOTS": max(len(variant.body.operands) for variant in variants),
        "MPK_RING_STAGES": ring_stages,
        "MPK_LOOKAHEAD_STAGES": min(tuning.lookahead_stages, ring_stages),
        "MPK_POLL_PAUSE_NS": tuning.poll_pause_ns,
        **(program.target.wide_defines() if program.is_wide else {}),
    }
    lines = ["#define MPK_TRACE"] * traced
    lines += [f"#define {name} {value}" for name, value in defines.items()]
    lines.append('#include "runtime/megakernel.cuh"')
    bodies = []
    for indices in _sharing_code(variants):
        body, op = variants[indices[0]].body, f"Op{indices[0]}"
        present = {operand for index in indices for operand in variants[index].operands}
        present -= set() if adjusts else set(body.for_adjustments)
        fields = [variants[index].body.constants() for index in indices]
        constants = {
            f"k{name.title().replace('_', '')}": _literal(min(each[name] for each in fields))
            for name in fields[0]
        }
        for slot, operand in enumerate(body.operands):
            constants[operand] = str(slot) if operand in present else "mpk::kAbsent"
        name = type(body).__name__
        lines += [f'#include "ops/{body.stem()}.cuh"', f"struct {op} {{"]
        lines += [f"  static constexpr auto {key} = {value};" for key, value in constants.items()]
        for option in body.options():
            choice = _choice({index: variants[index].body.options()[option] for index in indices})
            lines.append(f"  static constexpr auto {option}(mpk::u32 body) {{ return {choice}; }}")
        lines += [*(f"  {line}" for line in body.generated_code()), "};"]
        bodies.append(f"mpk::Serving<mpk::{name}<{op}>, {', '.join(map(str, indices))}>")
    return "\n".join(lines) + _ENTRY_POINT.format(entry=ENTRY, bodies=", ".join(bodies))


def _sharing_code(variants: Sequence[Variant]) -> list[list[int]]:
    groups = defaultdict(list)
    for index, variant in enumerate(variants):
        body = variant.body
        groups[(type(body), body.code_key()) if body.generic else variant].append(index)
    return list(groups.values())


def _choice(by_body: dict[int, float | None]) -> str:
    values = {body: _literal(value) for body, value in by_body.items() if value is not None}
    usual = next(iter(values.values()), "0")
    return "".join(f"body == {body} ? {x} : " for body, x in values.items() if x != usual) + usual


def _literal(value: float) -> str:
    return f"{value}f" if isinstance(value, float) else str(int(value))


def compile_kernel(source: str, target: Target = SM90, spill_bytes: int = 0) -> tuple[bytes, str]:
    """Returns the cubin and the compiler's resource report. No GPU is needed."""
    _require_compiler(target)
    # Without -P, this folder's cuda.py would hide NVIDIA's package.
    command = [sys.executable, "-P", str(NVRTC_PROCESS), target.architecture, str(SOURCES)]
    process = subprocess.run(command, input=source.encode(), capture_output=True, check=False)
    if process.returncode:
        raise RuntimeError(f"NVRTC failed:\n{process.stderr.decode(errors='replace')}")
    log, _, cubin = process.stdout.partition(b"\0")
    report = log.decode()
    if local_bytes(report) > spill_bytes:
        raise LocalMemoryError(f"the megakernel uses local memory:\n{report}")
    if "wgmma.mma_async instructions are serialized" in report:
        logger.warning("The kernel for wide steps will be slow:\n%s", report)
    return cubin, report


def local_bytes(report: str) -> int:
    """Returns how much local memory a thread uses. Spills go to its stack frame."""
    return max(map(int, re.findall(r"(\d+) bytes stack frame", report)))


def _require_compiler(target: Target) -> None:
    number = int(target.architecture.removeprefix("sm_").removesuffix("a"))
    if number not in nvrtc.nvrtcGetSupportedArchs()[1]:
        version = "{}.{}".format(*nvrtc.nvrtcVersion()[1:])
        raise UnsupportedError(f"NVRTC {version} cannot compile for {target.architecture}")


def compile_to_fit(source: str, target: Target = SM90) -> tuple[bytes, str]:
    """A kernel that spills gets projections that give the same bits more slowly."""
    try:
        return compile_kernel(source, target)
    except LocalMemoryError:
        return compile_kernel(f"#define MPK_LEAN\n{source}", target, target.spill_bytes)


def included_headers(source: str) -> dict[str, str]:
    """Returns the text of each header that the source includes, directly or not, by its name."""
    headers: dict[str, str] = {}
    unread = [source]
    while unread:
        for name in re.findall(r'^#include "(.+)"', unread.pop(), re.MULTILINE):
            if name not in headers:
                headers[name] = (SOURCES / name).read_text()
                unread.append(headers[name])
    return headers


def build_key(source: str, target: Target) -> str:
    """Returns a digest of all that a build depends on. The source has the rest of the target."""
    tools = nvrtc.nvrtcVersion()[1:], Path(__file__).read_text(), NVRTC_PROCESS.read_text()
    inputs = tools, target.architecture, target.spill_bytes, source, included_headers(source)
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]


def build(
    program: Program,
    row_limit: int,
    traced: bool = False,
    must_store: bool = False,
    adjusts: bool = False,
) -> Cubin:
    source = kernel_source(program, row_limit, traced, adjusts)
    return build_source(source, program.target, must_store)


def build_source(source: str, target: Target, must_store: bool = False) -> Cubin:
    """Takes the cubin from the cache, if it was built before."""
    cached = cache_folder() / f"{build_key(source, target)}.cubin"
    if code := read_sealed(cached):
        return Cubin(code, was_cached=True)
    cubin, _ = compile_to_fit(source, target)
    try:
        write_sealed(cached, cubin)
    except OSError as error:
        if must_store:
            raise
        logger.warning("A kernel is not in the cache, and cannot be stored there: %s", error)
    return Cubin(cubin, was_cached=False)


def build_all(
    programs: Sequence[Program], must_store: bool = False
) -> list[dict[KernelKind, Cubin]]:
    """Returns each program's cubins. They compile side by side."""

    def one(program: Program, kind: KernelKind) -> Cubin | None:
        try:
            return build(program, kind.row_limit, must_store=must_store, adjusts=kind.adjusts)
        except LocalMemoryError:
            if not kind.adjusts:
                raise
            logger.warning("A kernel with penalties would spill, so the engine must sample those.")
            return None

    with ThreadPoolExecutor() as threads:
        builds = [
            {kind: threads.submit(one, x, kind) for kind in kernel_kinds(x)} for x in programs
        ]
    return [{kind: cubin for kind, x in own.items() if (cubin := x.result())} for own in builds]


def count_kernels(builds: Sequence[dict[KernelKind, Cubin]]) -> dict[str, int]:
    cached = [cubin.was_cached for cubins in builds for cubin in cubins.values()]
    return {"compiled": cached.count(False), "cached": cached.count(True)}
