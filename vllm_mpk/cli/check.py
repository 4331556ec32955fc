"""`vllm-mpk check` and `vllm-mpk build`: what can be done for a server before it has a GPU."""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from vllm_mpk.cli.common import describe_speculation, print_rows
from vllm_mpk.engines.vllm.environment import use_cpu, use_quiet_loopback
from vllm_mpk.errors import UnsupportedError, describe_bytes
from vllm_mpk.runtime.cache import cache_folder
from vllm_mpk.targets.gpus import KNOWN, Gpu, find_gpu

if TYPE_CHECKING:
    from vllm_mpk.engines.vllm.offline.dry_run import DryRun

DECLINED, FAILED = 1, 2  # These are exit statuses.
USUAL_GPU = "h100"


def check(arguments: Sequence[str], gpu_name: str | None, as_json: bool) -> int:
    gpu = KNOWN[gpu_name] if gpu_name else find_gpu()
    try:
        report = _report(_dry_run(arguments, gpu or KNOWN[USUAL_GPU]), gpu is None)
    except Exception as error:  # vLLM raises many kinds for a model or flag that it rejects.
        if as_json:
            print(json.dumps({"supported": None, "error": str(error)}, indent=2))
        return _fail(FAILED, f"could not check this: {error}")
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print_rows(_rows(report))
    return 0 if report["supported"] else DECLINED


def build(arguments: Sequence[str], gpu_name: str | None) -> int:
    from vllm_mpk.runtime.build import ROW_LIMITS, build_all, count_kernels, kernel_source

    if not (gpu := KNOWN[gpu_name] if gpu_name else find_gpu()):
        return _fail(FAILED, f"no GPU was found, so name one, as in --gpu {USUAL_GPU}")
    try:
        result = _dry_run(arguments, gpu)
        if result.causes:
            raise UnsupportedError("; ".join(result.causes))
        # The ranks of one model may share their kernels.
        distinct = {kernel_source(x, ROW_LIMITS[0]): x for x in result.programs}
        counts = count_kernels(build_all([*distinct.values()], must_store=True))
    except UnsupportedError as cause:
        return _fail(DECLINED, f"the megakernel cannot run this: {cause}")
    except Exception as error:
        return _fail(FAILED, f"could not build this: {error}")
    print(
        f"{cache_folder()} holds the kernels of {result.model} for the {gpu.name}: "
        f"{counts['compiled']} compiled, {counts['cached']} already there."
    )
    return 0


def _fail(status: int, message: str) -> int:
    print(f"vllm-mpk: {message}", file=sys.stderr)
    return status


def _dry_run(arguments: Sequence[str], gpu: Gpu) -> "DryRun":
    use_quiet_loopback()
    use_cpu()
    with _stdout_to_stderr():
        from vllm_mpk.engines.vllm.offline.dry_run import dry_run

        return dry_run(arguments, gpu)


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """This redirects the file descriptor, since native libraries print too."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)


def _report(result: "DryRun", is_gpu_assumed: bool) -> dict[str, Any]:
    gpu, runs = result.gpu, not result.causes
    floors = {
        "floor_ms": result.weight_bytes,
        "floor_ms_per_1000_positions": 1000 * result.position_bytes,
    }
    return {
        "supported": runs,
        "causes": result.causes,
        "model": result.model,
        "vllm": result.vllm,
        "gpu": gpu.name,
        "gpu_assumed": is_gpu_assumed,
        **{key: round(gpu.floor_ms(size), 4) if runs else None for key, size in floors.items()},
        "program": result.programs[0].size if runs else None,
        "copied_bytes": result.copied_bytes if runs else None,
        "packing": result.packing
        and {
            "enabled": result.packing.is_on,
            "copied_bytes": result.packing.copied_bytes,
            "floor_ms_saved": round(gpu.floor_ms(result.packing.saved_bytes), 4),
        },
        "fallbacks": result.fallbacks,
        "vllm_samples": result.without_bursts,
        "speculation": result.speculation,
    }


def _describe_packing(enabled: bool, copied_bytes: int, floor_ms_saved: float) -> str:
    effect = f"{floor_ms_saved:.2f} ms off the floor, for {describe_bytes(copied_bytes)} on a GPU"
    return f"on: it takes {effect}" if enabled else f"off: --mpk-pack-weights would take {effect}"


def _rows(report: dict[str, Any]) -> dict[str, list[str]]:
    rows = {
        "Model": [report["model"] or "not read"],
        "vLLM": [report["vllm"]],
        "GPU": [report["gpu"] + report["gpu_assumed"] * " (assumed: none was found; see --gpu)"],
    }
    if report["supported"]:
        program = "{operators:,} operators in {tasks:,} tasks".format(**report["program"])
        rows["Megakernel"] = [f"runs it: {program}"]
        if speculation := report["speculation"]:
            rows["Speculation"] = [describe_speculation(speculation)]
        unit = "round" if speculation else "token"
        floor = "{floor_ms:.2f} ms per {unit}, and {floor_ms_per_1000_positions:.3f} more"
        floor = floor.format(unit=unit, **report)
        rows["Floor"] = [f"{floor} for each 1,000 tokens of context in the batch"]
        if size := report["copied_bytes"]:
            copy = f"{describe_bytes(size)} on a GPU, of 4-bit weights that cannot be read in place"
            rows["Copy"] = [copy]
        if packing := report["packing"]:
            rows["Packing"] = [_describe_packing(**packing)]
        rows |= {
            "Steps on stock": [f"{key}: {steps}" for key, steps in report["fallbacks"].items()],
            "Requests without bursts": report["vllm_samples"],
        }
    else:
        rows |= {"Megakernel": ["cannot run it"], "Because": report["causes"]}
    return rows
